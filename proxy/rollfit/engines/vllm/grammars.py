"""The requests for which vLLM chooses some tokens itself. In a reply they look sampled."""

from rollfit.core.reply import Reply
from rollfit.core.wire import Json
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
    reply_format = body.get("response_format")
    if isinstance(reply_format, dict) and reply_format.get("type") != "text":
        return True
    if body.get("tool_choice") not in (None, "auto", "none"):
        return True
    # Under `auto`, a strict tool's grammar takes over once the model has begun a call.
    has_call = any(generation.tool_calls for generation in reply.generations)
    return has_call and release_of(version) >= (0, 24) and _has_strict_tool(body)


def _has_strict_tool(body: Json) -> bool:
    tools = body.get("tools")
    if not isinstance(tools, list):
        return False
    functions = [tool.get("function") for tool in tools if isinstance(tool, dict)]
    return any(isinstance(function, dict) and function.get("strict") for function in functions)
