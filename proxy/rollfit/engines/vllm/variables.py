"""The variables that vLLM gives a chat template, beside the messages."""

from rollfit.core.errors import UncountableError
from rollfit.core.wire import Json
from rollfit.engines.vllm.rules import Rules


def template_variables(body: Json, tools: list[Json] | None, defaults: Json, rules: Rules) -> Json:
    """The server's default kwargs, the request's kwargs and its own fields, in vLLM's order."""
    kwargs = body.get("chat_template_kwargs") or {}
    fields = {
        "add_generation_prompt": boolean(body, "add_generation_prompt", default=True),
        "continue_final_message": boolean(body, "continue_final_message", default=False),
        **optional_variables(body, rules),
    }
    if rules.fields_beat_kwargs:
        given = {
            name: value
            for name, value in (kwargs | fields).items()
            if value is not None and value != "auto"
        }
    else:
        given = fields | kwargs
    variables = {"tools": None, "documents": None, **defaults}
    if tools is not None:
        variables["tools"] = tools
    return variables | given


def optional_variables(body: Json, rules: Rules) -> Json:
    """What the fields `documents` and `reasoning_effort` give the template."""
    variables = {}
    if body.get("documents") is not None:
        variables["documents"] = body["documents"]
    if (effort := body.get("reasoning_effort")) is not None and rules.passes_reasoning_effort:
        variables["reasoning_effort"] = effort
        decided = "enable_thinking" in (body.get("chat_template_kwargs") or {})
        if rules.effort_enables_thinking and not decided:
            variables["enable_thinking"] = effort != "none"
    return variables


def boolean(body: Json, name: str, *, default: bool) -> bool:
    value = body.get(name, default)
    if value not in (True, False):  # vLLM reads "no" as false, and Python does not
        raise UncountableError(f"`{name}` must be true or false")
    return bool(value)
