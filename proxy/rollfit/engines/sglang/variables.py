"""The variables that SGLang gives a chat template, beside the messages and the tools."""

from rollfit.core.errors import UncountableError
from rollfit.core.wire import Json
from rollfit.engines.sglang.rules import Rules

# SGLang passes these to transformers itself, so a request that names one fails or is rendered anew.
_RESERVED = frozenset({"chat_template", "tools", "add_generation_prompt", "continue_final_message"})


def template_variables(body: Json, defaults: Json, rules: Rules) -> Json:
    """The request's kwargs win over what its effort implies, and both over the server's."""
    if body.get("thinking") is not None or body.get("reasoning") is not None:
        raise UncountableError("SGLang reads `thinking` and `reasoning` by the model's family")
    kwargs = dict(body.get("chat_template_kwargs") or {})
    effort = body.get("reasoning_effort")
    if effort == "off":
        effort = "none"
    if effort == "none" or (effort is not None and rules.effort_enables_thinking):
        kwargs = dict.fromkeys(("thinking", "enable_thinking"), effort != "none") | kwargs
    if kwargs.get("reasoning_effort") is None:
        kwargs.pop("reasoning_effort", None)
    variables = defaults | kwargs
    if effort is not None:
        variables.setdefault("reasoning_effort", effort)
    if not _RESERVED.isdisjoint(variables):
        raise UncountableError("`chat_template_kwargs` names a variable that SGLang sets itself")
    return variables
