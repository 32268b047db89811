"""A request's messages and tools, in the form in which SGLang hands them to the chat template.

Key order matters, because templates print these objects as JSON. Nothing is validated beyond what
counting needs: a malformed request may raise anything, and the caller reports it.
"""

import re
from typing import Any

from rollfit.core.errors import UncountableError
from rollfit.core.images import images_of, is_image
from rollfit.core.wire import Json, loads
from rollfit.engines.sglang.rules import Rules

_THINKING_PARTS = ("thinking", "reasoning")


def messages_for_template(body: Json, rules: Rules, *, keeps_parts: bool) -> list[Json]:
    """`keeps_parts` leaves a list of parts a list. Otherwise content is one string."""
    messages = body["messages"]
    if not isinstance(messages, list) or not messages:
        raise UncountableError("`messages` must be a list of at least one message")
    conversation = []
    for message in messages:
        role, content = message["role"].lower(), message.get("content")
        if type(content) is not str:
            is_joined = role == "tool" and not images_of(message)
            content = _content(content, keeps_parts and not is_joined)
        entry = {"role": role, "content": content}
        # This loop runs over every message of every turn, so plain text takes a short cut.
        if role != "user" and (len(message) > 2 or type(message.get("content")) is not str):
            entry |= _other_fields(message, rules)
            if keeps_parts and type(message.get("content")) is list:
                entry["content"] = entry.pop("content")  # SGLang writes it last
        conversation.append(entry)
    final = conversation[-1]
    if final["role"] == "assistant" and type(final["content"]) is str:
        if body.get("continue_final_message"):
            raise UncountableError("SGLang tokenises an open final message apart from the rest")
        if not (rules.keeps_final_reasoning and "reasoning_content" in final):
            conversation[-1] = {"role": "user", "content": final["content"]}
    return conversation


def _content(parts: list[Json] | None, keeps_parts: bool) -> str | list[Json]:
    if parts is None:
        return ""
    kept = []
    for part in parts:
        if part["type"] == "text":
            kept.append({"type": "text", "text": part["text"]})
        elif keeps_parts and is_image(part):
            kept.append({"type": "image"})
        elif part["type"] not in _THINKING_PARTS:
            raise UncountableError("a content part is not text, and only the server knows its size")
    return kept if keeps_parts else " ".join([part["text"] for part in kept])


def _other_fields(message: Json, rules: Rules) -> Json:
    if message.get("tools") is not None:
        raise UncountableError("a message has tools of its own")
    calls = message.get("tool_calls")
    fields = {
        "tool_call_id": message.get("tool_call_id"),
        "name": message.get("name"),
        "phase": message.get("phase") if rules.keeps_phase else None,
        "reasoning_content": _reasoning(message, rules),
        "tool_calls": calls and [_tool_call(call) for call in calls],
    }
    return {name: value for name, value in fields.items() if value is not None}


def _reasoning(message: Json, rules: Rules) -> Any:
    reasoning = message.get("reasoning_content")
    if reasoning is not None or message["role"].lower() != "assistant":
        return reasoning
    if rules.reads_reasoning and type(message.get("reasoning")) is str:
        return message["reasoning"]
    if rules.reads_thinking_parts and type(message.get("content")) is list:
        parts = [part for part in message["content"] if part["type"] in _THINKING_PARTS]
        if parts:
            return "".join([part.get("thinking") or part.get("text") or "" for part in parts])
    return None


def _tool_call(call: Json) -> Json:
    arguments = call["function"].get("arguments")
    if type(arguments) is str:
        arguments = loads(arguments)
    return {
        "id": call.get("id"),
        "index": call.get("index"),
        "type": "function",
        "function": {"name": call["function"]["name"], "arguments": arguments},
    }


# Tools

_KEYS = ("description", "name", "parameters", "strict", "defer_loading")
_OPTIONS = ("strict", "defer_loading")  # these go if they are null

# What SGLang takes for each type of JSON Schema. A size or an element type may follow some names.
_SIZED = r"([\d\[< \t].*)?"
_SPELLINGS = {
    "string": "str(ing)?|text|(var)?char|enum|uuid|date(time)?|time(stamp)?|(var)?binary|blob"
    "|byte[as]",
    "boolean": "bool(ean)?",
    "integer": f"integer|(big|small|tiny)int|(u?int|long|short|unsigned){_SIZED}",
    "number": f"number|numeric|double|decimal|real|(num|float){_SIZED}",
    "array": f"arr(ay)?|tuple|set|list{_SIZED}",
    "object": f"object|map|dict{_SIZED}",
    "null": "null",
}
_DEFINITIONS = frozenset({"$defs", "definitions"})
# The keywords whose values are schemas by name, and those with one schema or a list of them.
_NAMED_SCHEMAS = _DEFINITIONS | {"properties", "patternProperties", "dependentSchemas"}
_SCHEMAS = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
    | {"items", "prefixItems", "contains", "unevaluatedItems"}
    | {"additionalProperties", "propertyNames", "unevaluatedProperties"}
)


def tools_for_template(body: Json, rules: Rules) -> list[Json] | None:
    """The model is shown only the tools that it may call."""
    tools = body.get("tools") or []
    choice = body.get("tool_choice")
    if choice == "none":
        return None
    if isinstance(choice, dict):
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    return [_tool(tool, rules) for tool in tools] or None


def _tool(tool: Json, rules: Rules) -> Json:
    given = tool["function"]
    deferred = tool.get("defer_loading")
    function = dict.fromkeys(_KEYS)
    if rules.keeps_function_as_given:
        function = dict.fromkeys([key for key in given if key in _KEYS]) | function
    else:
        function["strict"] = False
    function |= {key: given[key] for key in _KEYS if key in given}
    if rules.corrects_schemas:
        function["parameters"] = _with_standard_types(function["parameters"], is_root=True)
    if function["defer_loading"] is None:
        function["defer_loading"] = deferred
    for key in _OPTIONS:
        if function[key] is None:
            del function[key]
    result = {"type": tool.get("type", "function"), "function": function}
    if deferred is not None or not rules.keeps_tool_as_given:
        result["defer_loading"] = deferred
    return result


def _with_standard_types(schema: Any, is_root: bool = False) -> Any:
    """SGLang corrects such types as `dict` and `varchar(20)`, and the model sees the correction."""
    if type(schema) is list:
        return [_with_standard_types(each) for each in schema]
    if type(schema) is not dict:
        return schema
    corrected = dict(schema)
    for key, value in schema.items():
        if key == "type":
            corrected[key] = _standard_types(value)
        elif key in _SCHEMAS:
            corrected[key] = _with_standard_types(value)
        elif key in _DEFINITIONS and not is_root:
            raise UncountableError("SGLang may copy a schema's inner definitions to its root")
        elif key in _NAMED_SCHEMAS and type(value) is dict:
            corrected[key] = {name: _with_standard_types(each) for name, each in value.items()}
    return corrected


def _standard_types(written: Any) -> Any:
    if type(written) is list:
        return list(dict.fromkeys(map(_standard_types, written)))
    if type(written) is not str or written in _SPELLINGS:
        return written
    name = written.partition("(")[0].strip().lower()
    matching = [each for each, pattern in _SPELLINGS.items() if re.fullmatch(pattern, name)]
    return matching[0] if matching else written
