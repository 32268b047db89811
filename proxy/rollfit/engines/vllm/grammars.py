"""The requests for which vLLM chooses some tokens itself. In a reply they look sampled."""

from rollfit.core.reply import Reply
from rollfit.core.wire import Json
from rollfit.engines.requests import asks_for_grammar, called_with_strict_tools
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
    if asks_for_grammar(body):
        return True
    return release_of(version) >= (0, 24) and called_with_strict_tools(body, reply)
