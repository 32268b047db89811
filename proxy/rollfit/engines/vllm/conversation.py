"""A request's messages and tools, in the form in which vLLM hands them to the chat template.

Key order matters throughout, because templates print these objects as JSON. Nothing is validated
beyond what counting needs: a malformed request may raise anything, and the caller reports it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from rollfit.core.errors import UncountableError
from rollfit.core.images import is_image
from rollfit.core.messages import derived_once
from rollfit.core.wire import Json, loads
from rollfit.engines.vllm.rules import Rules

_BILLING_HEADER = "x-anthropic-billing-header"
# For each type of part that is text, the key that holds it.
_TEXT_KEY = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "thinking": "thinking",
    "refusal": "refusal",
}
_KNOWN_PART_KEYS = frozenset({"type", "text", "thinking", "refusal", "closed", "name", "uuid"})
_KNOWN_IMAGE_KEYS = _KNOWN_PART_KEYS | {"image_url", "detail"}


def message_for_template(message: Json, rules: Rules, *, as_parts: bool) -> Json:
    """`as_parts` is vLLM's "openai" content format; otherwise content is one string."""
    role, content = message["role"], message.get("content")
    wants_parts = as_parts and not (role == "tool" and rules.joins_tool_content)
    # Without a rollout id this runs on every message of every turn, so text takes a short cut.
    if type(content) is not str or not content or role == "system":
        content = _content(message, rules, as_parts, wants_parts)
    elif wants_parts:
        content = [{"type": "text", "text": content}]
    entry = {"role": role, "content": content}
    if len(message) > 2 or "content" not in message or role == "developer":
        return _with_other_fields(entry, message, rules)
    return entry


def _content(message: Json, rules: Rules, as_parts: bool, wants_parts: bool) -> str | list[Json]:
    content = message.get("content")
    if content is None and "refusal" not in message:  # as in most messages that call a tool
        return [] if wants_parts else ""
    if not content and message["role"] == "assistant" and rules.refusal_fills_content:
        content = message.get("refusal") or content
    if content is None:
        content = []
    elif type(content) is str:
        content = [content]
    elif type(content) is not list:
        raise UncountableError("a message's content must be text or a list of parts")
    if message["role"] == "system" and rules.strips_billing_header:
        content = [rest for part in content if (rest := _without_billing_header(part)) is not None]
    if any(map(is_image, content)):
        if not as_parts:
            raise UncountableError("an image is not text, and only vLLM knows its marks here")
        return [_image_part(p, rules) if is_image(p) else _text_part(p, rules) for p in content]
    parts = [_text_part(part, rules) for part in content]
    if wants_parts:
        return parts
    # Only the string format drops empty parts, which shows in a tool result joined from parts.
    return "\n".join([part["text"] for part in parts if as_parts or part["text"]])


def _without_billing_header(part: Any) -> Any:
    text = part if type(part) is str else part.get("type") == "text" and part["text"]
    if not text or not text.startswith(_BILLING_HEADER):
        return part
    if rest := text.partition("\n")[2]:
        return rest if type(part) is str else {**part, "text": rest}
    return None


def _text_part(part: Any, rules: Rules) -> Json:
    if type(part) is str:
        return {"type": "text", "text": part}
    key = _TEXT_KEY.get(part.get("type"))
    if key is None or type(part.get(key)) is not str:
        raise UncountableError("a content part is not text, and only the server knows its size")
    result = {"type": "text", "text": part[key]}
    if len(part) > 2 and rules.keeps_part_extras:
        result |= {name: value for name, value in part.items() if name not in _KNOWN_PART_KEYS}
    return result


def _image_part(part: Json, rules: Rules) -> Json:
    result = {"type": "image"}
    if rules.keeps_part_extras:
        result |= {name: value for name, value in part.items() if name not in _KNOWN_IMAGE_KEYS}
    return result


def _with_other_fields(entry: Json, message: Json, rules: Rules) -> Json:
    role = entry["role"]
    if role == "assistant":
        calls = message.get("tool_calls")
        if calls or (calls is not None and not rules.drops_empty_tool_calls):
            entry["tool_calls"] = [_tool_call(call, rules) for call in calls]
        if (reasoning := reasoning_of(message, rules)) is not None:
            if type(reasoning) is not str:
                raise UncountableError("an assistant's reasoning is not text")
            entry["reasoning"] = entry["reasoning_content"] = reasoning
            if rules.aliases_thinking:
                entry = {"thinking": reasoning, **entry}
    elif role == "tool":
        keeps_null = "tool_call_id" in message and not rules.drops_null_fields
        if keeps_null or message.get("tool_call_id") is not None:
            entry["tool_call_id"] = message["tool_call_id"]
    if "name" in message and type(message["name"]) is str:
        entry["name"] = message["name"]
    if "task" in message and type(message["task"]) is str and rules.keeps_task:
        entry["task"] = message["task"]
    if role == "developer":
        if message.get("tools") is not None:
            raise UncountableError("a developer message has tools of its own")
        if rules.keeps_task and not rules.drops_null_fields:
            entry["tools"] = None
    return entry


def reasoning_of(message: Json, rules: Rules) -> Any:
    reasoning = message.get("reasoning") if rules.reads_reasoning else None
    if reasoning is None and rules.reads_reasoning_content:
        return message.get("reasoning_content")
    return reasoning


def _tool_call(call: Json, rules: Rules) -> Json:
    given = call["function"]
    function = {"arguments": _arguments(given["arguments"], rules), "name": given["name"]}
    result = {"id": call["id"], "function": function, "type": call["type"]}
    if len(given) > 2 or len(call) > 3:  # unknown keys follow the known ones
        function |= {name: given[name] for name in given if name not in function}
        result |= {name: call[name] for name in call if name not in result}
    return result


def _arguments(text: str, rules: Rules) -> Any:
    if text == "" and rules.forgives_empty_arguments:
        return {}
    try:
        arguments = loads(text)
    except ValueError:
        if not rules.forgives_bad_arguments:
            raise UncountableError("a tool call's arguments are not JSON") from None
        return {}
    if type(arguments) is dict:
        return arguments
    forgiven = rules.forgives_null_arguments if arguments is None else rules.forgives_bad_arguments
    return {} if forgiven else arguments


def without_developer_role(conversation: list[Json]) -> list[Json]:
    """For templates that do not know the role."""
    if not any(entry["role"] == "developer" for entry in conversation):
        return conversation
    renamed = list(map(_developer_as_system, conversation))
    if not any(entry["role"] == "system" for entry in renamed[1:]):
        return renamed
    contents: list[Any] = [entry["content"] for entry in renamed if entry["role"] == "system"]
    texts = map(_as_text, contents)
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(entry for entry in renamed if entry["role"] != "system")]


def _developer_as_system(entry: Json) -> Json:
    if entry["role"] != "developer":
        return entry
    return {key: value for key, value in entry.items() if key != "tools"} | {"role": "system"}


def _as_text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content)


def tools_for_template(tools: list[Json] | None, rules: Rules) -> list[Json] | None:
    return _tools_under(rules)(tools) if tools else None


@cache
def _tools_under(rules: Rules) -> Callable[[list[Json]], list[Json]]:
    return derived_once(lambda tools: [_tool(tool, rules) for tool in tools])


def _tool(tool: Json, rules: Rules) -> Json:
    given = tool["function"]
    function = {
        "name": given["name"],
        "description": given.get("description"),
        "parameters": given.get("parameters"),
    }
    result = {"type": "function", "function": function}
    options: tuple[str, ...] = ()
    if rules.knows_tool_options:
        options = ("strict", "defer_loading")
        function |= {name: given[name] for name in options if given.get(name) is not None}
        if (deferred := tool.get("defer_loading")) is not None:
            result["defer_loading"] = deferred
            function.setdefault("defer_loading", deferred)
    if not rules.drops_tool_extras:
        function |= {name: given[name] for name in given if name not in options}
        known = ("function", *options[1:])
        result |= {name: tool[name] for name in tool if name not in known}
    return result
