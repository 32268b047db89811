"""The record of a call, made from how far it got and how it ended."""

import time

import msgspec

from rollfit.core.lineage import lineage_of
from rollfit.core.record import Call, Choice, CutBy, Note, Outcome, Timing
from rollfit.core.reply import Generation, Reply, ToolCall
from rollfit.core.sampling import as_recorded
from rollfit.core.wire import Json
from rollfit.fitting.exchanges import chars_by_source
from rollfit.fitting.fit import Fitted
from rollfit.gateway import resends
from rollfit.gateway.stages import Ending, Progress, Send


def make_record(progress: Progress, ending: Ending) -> Call:
    arrival, drop, reply = progress.arrival, ending.drop, ending.reply
    return Call(
        id=arrival.id,
        rollout_id=arrival.identity.rollout_id,
        attempt_id=arrival.identity.attempt_id,
        mode=arrival.identity.mode,
        api=arrival.api.name,
        retry_of=progress.retry_of,
        status=ending.status,
        outcome=_outcome(progress, ending),
        is_drop=drop is not None,
        drop_reason=drop.reason if drop else None,
        message=drop.cause if drop else None,
        placeholder=ending.is_placeholder,
        notes=_notes(progress, ending),
        response_id=reply.id if reply else None,
        reply_tokens=reply.reply_tokens if reply and not ending.is_placeholder else 0,
        choices=_choices(progress, ending),
        timing=_timing(progress, ending),
        **_as_asked(progress),
        **_as_fitted(progress),
        **_as_sent(progress),
    )


def forwarded_tokens(progress: Progress) -> tuple[int, ...]:
    """Each forwarded prompt's length: the server's own figure once it has given one."""
    send = progress.send
    if send is None or progress.asked is None:
        return ()
    stated = send.reply.usage.prompt_tokens
    if stated and progress.asked.request.prompts == 1:
        return (stated,)
    return send.prepared.forwarded_tokens


def _as_asked(progress: Progress) -> Json:
    fields: Json = {}
    if progress.received:
        fields["model"] = progress.received.model_name
    if progress.asked:
        fields["stream"] = progress.asked.request.stream
        fields["lineage"] = lineage_of(progress.asked.request.body)
        fields["prompt_chars"] = chars_by_source(progress.asked.request.body)
    return fields


def _as_fitted(progress: Progress) -> Json:
    fields: Json = {}
    if budget := progress.budget:
        fields["window"] = budget.window
        fields["prompt_cap"] = budget.prompt_cap
        fields["response_cap"] = budget.response_cap
    if progress.prepared:
        fields["counted_by"] = progress.prepared.counted_by
        fields["prompt_tokens_original"] = progress.prepared.asked_tokens
        fields["max_tokens_requested"] = progress.prepared.fit.limit.requested
    return fields


def _as_sent(progress: Progress) -> Json:
    send = progress.send
    if send is None:
        return {}
    fit = send.prepared.fit
    assert isinstance(fit, Fitted)
    return {
        "upstream": None if send.setback == "unreachable" else send.replica.url,
        "weight_version": send.weights.version,
        "weight_version_at_end": send.weights_at_end.version if _spans_update(send) else None,
        "cache_salt": send.weights.cache_salt,
        "sampling": as_recorded(fit.body, send.prepared.model.engine.sampling_fields),
        "sampling_pinned": progress.arrival.pin is not None,
        "task_cut": fit.task_cut,
        "cut": fit.cut,
        "prompt_tokens": sum(forwarded_tokens(progress)) or None,
        "max_tokens": fit.limit.tokens,
    }


def _spans_update(send: Send) -> bool:
    return send.weights_at_end != send.weights


def _outcome(progress: Progress, ending: Ending) -> Outcome:
    if ending.drop is None and progress.prepared and isinstance(progress.prepared.fit, Fitted):
        return progress.prepared.fit.outcome
    return "dropped"


def _notes(progress: Progress, ending: Ending) -> list[Note]:
    notes = {*progress.notes, *resends.notes(progress.sends)}
    if progress.asked:
        notes.update(progress.asked.notes)
    if progress.prepared:
        if progress.prepared.fit.first_turn_too_long:
            notes.add("first_turn_too_long")
        if progress.prepared.counted_by is None:
            notes.add("uncounted")
    if progress.send and _spans_update(progress.send):
        notes.add("spans_update")
    if ending.reply and not ending.drop:
        if ending.reply.prompt_ids is None:
            notes.add("prompt_ids_missing")
        for generation in ending.reply.generations:
            if generation.token_ids is None:
                notes.add("reply_ids_missing")
            if not _has_a_logprob_per_token(generation):
                notes.add("logprobs_missing")
    return sorted(notes)


def _timing(progress: Progress, ending: Ending) -> Timing:
    total = time.perf_counter() - progress.arrival.started
    upstream = sum([send.seconds for send in progress.sends], 0.0)
    return Timing(
        started_at=progress.arrival.started_at,
        total=total,
        upstream=upstream,
        paused=progress.paused_seconds,
        overhead=max(0.0, total - upstream - progress.paused_seconds),
        first_token=ending.first_token,
    )


def _choices(progress: Progress, ending: Ending) -> list[Choice]:
    if ending.reply is None or progress.asked is None:
        return []
    choices = []
    for generation in ending.reply.generations:
        cut_by = None
        if generation.finish_reason == "length" and not ending.is_placeholder:
            cut_by = _cut_by(progress, ending.reply, generation)
        own_prompt = None
        if generation.prompt_ids and progress.asked.request.prompts > 1:
            own_prompt = msgspec.json.decode(generation.prompt_ids)
        choices.append(
            Choice(
                index=generation.index,
                token_ids=generation.token_ids,
                logprobs=_logprobs(generation),
                finish_reason=generation.finish_reason,
                cut_by=cut_by,
                text=generation.joined("text") or None,
                reasoning=generation.joined("reasoning") or None,
                tool_calls=[_tool_call(call) for call in generation.tool_calls] or None,
                prompt_token_ids=own_prompt,
            )
        )
    return choices


def _cut_by(progress: Progress, reply: Reply, generation: Generation) -> CutBy | None:
    """The limit that a generation ran into."""
    if progress.send is None or progress.asked is None:
        return None
    request = progress.asked.request
    limit = progress.send.prepared.fit.limit
    tokens = len(generation.token_ids or generation.logprobs)
    tokens = tokens or reply.reply_tokens // request.choices
    if limit.tokens is not None and tokens >= limit.tokens:
        return limit.set_by
    prompts = forwarded_tokens(progress) or (0,)
    prompt = prompts[generation.index // request.choices_per_prompt % len(prompts)]
    window = progress.send.prepared.budget.window
    if window is not None and prompt + tokens >= window:
        return "window"
    return "server"


def _has_a_logprob_per_token(generation: Generation) -> bool:
    if generation.token_ids is None:
        return bool(generation.logprobs)
    return len(generation.logprobs) == len(generation.token_ids)


def _logprobs(generation: Generation) -> list[float] | None:
    """One finite logprob per token, or none at all."""
    finite = [each.logprob for each in generation.logprobs if each.logprob is not None]
    if len(finite) == len(generation.logprobs) and _has_a_logprob_per_token(generation):
        return finite
    return None


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
