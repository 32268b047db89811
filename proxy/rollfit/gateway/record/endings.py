"""Why a generation really ended.

Once a tool call has been parsed, some servers report `tool_calls` whatever ended the reply. Then
half a command passes for a whole one. The sign is that the model never wrote an end token.
"""

from msgspec.structs import replace

from rollfit.core.record import CutBy
from rollfit.core.reply import Generation, Reply
from rollfit.core.request import ModelRequest
from rollfit.gateway.stages import Prepared


def cut_by(
    request: ModelRequest, prepared: Prepared, reply: Reply, generation: Generation
) -> CutBy | None:
    """The limit that a generation ran into."""
    if generation.finish_reason == "length":
        return _limit_reached(request, prepared, reply, generation) or "server"
    if _is_unexplained(prepared, generation):
        return _limit_reached(request, prepared, reply, generation)
    return None


def with_cuts_shown(request: ModelRequest, prepared: Prepared, reply: Reply) -> Reply:
    """For the APIs whose replies rollfit writes itself, so that their agents run no half call."""
    generations = []
    for generation in reply.generations:
        if cut_by(request, prepared, reply, generation):
            generation = replace(generation, finish_reason="length")
        generations.append(generation)
    return replace(reply, generations=generations)


def hides_an_abort(request: ModelRequest, prepared: Prepared, reply: Reply) -> bool:
    """Only where every other ending can be ruled out: a good reply must not be thrown away."""
    model = prepared.model
    unexplained = [
        generation
        for generation in reply.generations
        if _is_unexplained(prepared, generation)
        and generation.token_ids
        and generation.token_ids[-1] not in model.end_ids
    ]
    if not unexplained:
        return False
    if not (model.end_ids and prepared.budget.window and model.engine.may_hide_abort(request)):
        return False
    if forwarded_tokens(request, prepared, reply) != prepared.forwarded_tokens:
        return False  # the count was wrong, so the tokenizer here may not be the server's
    return not all(_limit_reached(request, prepared, reply, each) for each in unexplained)


def forwarded_tokens(request: ModelRequest, prepared: Prepared, reply: Reply) -> tuple[int, ...]:
    """Each forwarded prompt's length: the server's own figure once it has given one."""
    if reply.usage.prompt_tokens and request.prompts == 1:
        return (reply.usage.prompt_tokens,)
    return prepared.forwarded_tokens


def _is_unexplained(prepared: Prepared, generation: Generation) -> bool:
    """It claims to have ended in tool calls, and shows neither an end token nor a stop."""
    if generation.finish_reason != "tool_calls" or generation.stop is not None:
        return False
    return not (generation.token_ids and prepared.model.surely_ends_on(generation.token_ids[-1]))


def _limit_reached(
    request: ModelRequest, prepared: Prepared, reply: Reply, generation: Generation
) -> CutBy | None:
    tokens = len(generation.token_ids or generation.logprobs)
    tokens = tokens or reply.reply_tokens // request.choices
    limit = prepared.fit.limit
    if limit.tokens is not None and tokens >= limit.tokens:
        return limit.set_by
    prompts = forwarded_tokens(request, prepared, reply) or (0,)
    prompt = prompts[generation.index // request.choices_per_prompt % len(prompts)]
    if prepared.budget.window is not None and prompt + tokens >= prepared.budget.window:
        return "window"
    return None
