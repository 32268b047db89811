"""A request's tools, in the form in which SGLang hands them to the chat template."""

import re
from typing import Any

from rollfit.core.errors import UncountableError
from rollfit.core.wire import Json
from rollfit.engines.sglang.rules import Rules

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
