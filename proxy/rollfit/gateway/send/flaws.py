"""Why a reply that came whole is no sample."""

from rollfit.core.drop import Drop, failure
from rollfit.core.reply import Reply
from rollfit.core.request import ModelRequest
from rollfit.core.wire import is_true
from rollfit.engines.base import Engine


def aborted() -> Drop:
    message = "Upstream aborted the reply, as it does for a weight update. Send it again."
    return failure("aborted", message)


def aborted_in_a_tool_call() -> Drop:
    message = (
        "Upstream's reply has a tool call, but stops before its limit with no end token: it was "
        "aborted, as for a weight update. Send it again. If vLLM has a max_new_tokens of its own, "
        "give rollfit that as --max-response-tokens."
    )
    return failure("aborted", message)


def could_not_go_on(cause: str) -> Drop:
    message = f"A weight update aborted the reply, and upstream could not go on with it: {cause}"
    return failure("aborted", f"{message.rstrip('.')}. Send it again.")


def hung() -> Drop:
    return failure("upstream_error", "Upstream generated nothing, for any call. Restart it.")


def empty() -> Drop:
    return failure("bad_output", "Upstream's reply had no tokens. See its log.")


def sampled_nothing(request: ModelRequest, reply: Reply) -> bool:
    only_scores_prompt = is_true(request.body.get("echo")) and request.body.get("max_tokens") == 0
    return reply.is_empty and not only_scores_prompt


def find(reply: Reply, engine: Engine) -> Drop | None:
    if not reply.is_finished:
        return failure("bad_output", "Upstream's reply lacks a choice or its finish_reason.")
    if flaw := engine.flaw(reply):
        return flaw
    for generation in reply.generations:
        if None in [each.logprob for each in generation.logprobs]:
            message = "A sampled token has no finite logprob. Check the weights."
            return failure("bad_output", message)
    return None
