"""The pieces of a chat request, in the form that a chat client would send them."""

import json
from collections.abc import Collection

from rollfit.apis.translation.fields import Fields
from rollfit.core.wire import Json

_COMMON: dict[str, type] = {"model": str, "stream": bool, "temperature": float, "top_p": float}
_LEFT_OUT = " A tool that only a provider can run does not count: run it in your agent."


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def sampling(request: Fields, limit_name: str, engine_fields: Collection[str]) -> Json:
    """The fields that need no translation, and the reply's limit."""
    limit = request.get(limit_name, int)
    if limit is not None and limit < 1:
        raise request.invalid(limit_name, "must be at least 1.")
    body = {name: request.get(name, kind) for name, kind in _COMMON.items()}
    body |= {name: request.any(name) for name in engine_fields}  # upstream checks these
    return present({**body, "max_tokens": limit})


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function(name: str, tool: Fields, parameters: Json | None) -> Json:
    fields: Json = {
        "name": name,
        "description": tool.get("description", str),
        "parameters": parameters,
        # Templates print `strict` when it is there, and false is what its absence means.
        "strict": tool.get("strict", bool) or None,
    }
    return present(fields)


def as_json(value: Json) -> str:
    """Spaced as templates print arguments, and so as models write them."""
    return json.dumps(value, ensure_ascii=False)


def arguments(call: Fields, name: str) -> str:
    """Chat's text for arguments that an API holds as an object."""
    try:
        return as_json(call.need(name, dict))
    except RecursionError:
        raise call.invalid(name, "is nested too deeply. Flatten it.") from None


def tools_found(names: list[str]) -> Json:
    """What a tool search says to the model, whose prompt has the tools themselves."""
    if not names:
        return text_part("No tool was found.")
    return text_part(f"Now available: {', '.join(names)}.")


def tool_fields(request: Fields, tools: list[Json], choice: Json | str | None) -> Json:
    """`choice` is as in chat. vLLM refuses an empty list of tools, and any choice among none."""
    names = [tool["function"]["name"] for tool in tools]
    why = _LEFT_OUT if "tools_left_out" in request.notes else ""
    if isinstance(choice, dict) and choice["function"]["name"] not in names:
        problem = f"names a tool that is not in `tools`. Add it there.{why}"
        raise request.invalid("tool_choice", problem)
    if choice == "required" and not tools:
        raise request.invalid("tool_choice", f"requires a call, but offers no tool. Add one.{why}")
    return present({"tools": tools, "tool_choice": choice}) if tools else {}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def schema_format(spec: Fields) -> Json:
    schema = {
        "name": spec.get("name", str) or "output",
        "description": spec.get("description", str),
        "schema": spec.need("schema", dict),
        "strict": spec.get("strict", bool),
    }
    return {"type": "json_schema", "json_schema": present(schema)}
