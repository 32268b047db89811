"""The requests for which vLLM chooses some tokens itself. In a reply they look sampled."""

from rollfit.core.reply import Reply
from rollfit.core.wire import Json
from rollfit.engines import requests
from rollfit.engines.vllm.rules import release_of

_FORCING_FIELDS = (
    "structured_outputs",
    "thinking_token_budget",
    # Before 0.12
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "structural_tag",
)


def forces_tokens(body: Json, reply: Reply, version: str | None) -> bool:
    if any(body.get(name) is not None for name in _FORCING_FIELDS):
        return True
    if requests.asks_for_grammar(body):
        return True
    if not (requests.offers_tools(body) and requests.may_have_begun_a_call(reply)):
        return False
    if has_tool_strict_levels(version) and requests.asks_for_one_call(body):
        return True
    return release_of(version) >= (0, 24) and requests.has_strict_tool(body)


def has_tool_strict_levels(version: str | None) -> bool:
    """Then tools that are not strict may get a grammar too: to hold a reply to one call, under
    the parsers `glm45` and `glm47`, or by --tool-strict-level. 0.24 has none, and 0.32 has them.
    """
    return release_of(version) > (0, 24)
