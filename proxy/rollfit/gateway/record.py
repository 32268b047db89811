"""The record of a call, made from how far it got and how it ended."""

import time

import msgspec

from rollfit.core.record import Call, Choice, Outcome, Timing
from rollfit.core.reply import Generation, ToolCall
from rollfit.core.sampling import as_recorded
from rollfit.core.wire import Json
from rollfit.fitting.fit import Fitted
from rollfit.gateway import endings, media, unseen
from rollfit.gateway.notes import notes_of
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
        notes=notes_of(progress, ending),
        response_id=reply.id if reply else None,
        reply_tokens=reply.reply_tokens if reply and not ending.is_placeholder else 0,
        choices=_choices(progress, ending),
        timing=_timing(progress, ending),
        **_as_asked(progress),
        **_as_fitted(progress),
        **_as_sent(progress),
    )


def forwarded_tokens(progress: Progress) -> tuple[int, ...]:
    send = progress.send
    if send is None or progress.asked is None:
        return ()
    return endings.forwarded_tokens(progress.asked.request, send.prepared, send.reply)


def _as_asked(progress: Progress) -> Json:
    fields: Json = {}
    if progress.received:
        fields["model"] = progress.received.model_name
    if progress.asked:
        fields["model"] = progress.asked.model_name
        if "model_replaced" in progress.asked.notes:
            fields["model_requested"] = progress.asked.received.model_name
        fields["task"] = progress.asked.task
        fields["stream"] = progress.asked.request.stream
        fields["lineage"] = progress.asked.lineage
        fields["prompt_chars"] = progress.asked.prompt_chars
    return fields


def _as_fitted(progress: Progress) -> Json:
    fields: Json = {}
    if progress.model:
        fields["base_model"] = progress.model.card.base_model
        fields["is_adapter"] = progress.model.card.is_adapter
    if budget := progress.budget:
        fields["window"] = budget.window
        fields["prompt_cap"] = budget.prompt_cap
        fields["response_cap"] = budget.response_cap
    if progress.prepared:
        fields["counted_by"] = progress.prepared.counted_by
        fields["prompt_tokens_original"] = progress.prepared.least_asked_tokens
        fields["max_tokens_requested"] = progress.prepared.fit.limit.requested
    return fields


def _as_sent(progress: Progress) -> Json:
    send = progress.send
    if send is None:
        return {}
    fit = send.prepared.fit
    assert isinstance(fit, Fitted)
    version_at_end = None
    if send.spans_update and send.weights_at_end:
        version_at_end = send.weights_at_end.version
    return {
        "upstream": None if send.setback == "unreachable" else send.replica.url,
        "weight_version": send.weights.version,
        "weight_version_at_end": version_at_end,
        "cache_salt": send.weights.cache_salt,
        "sampling": as_recorded(fit.body, send.prepared.model.engine.sampling_fields),
        "default_sampling": progress.default_sampling,
        "sampling_pinned": progress.arrival.pin is not None,
        "task_cut": fit.task_cut,
        "cut": fit.cut,
        "media": media.in_prompt(send.prepared),
        "prompt_tokens": sum(forwarded_tokens(progress)) or None,
        "max_tokens": fit.limit.tokens,
        **_as_sourced(send),
    }


def _as_sourced(send: Send) -> Json:
    source = send.prepared.source
    if source is None:
        return {}
    reason = "ids_ignored" if send.ignored_ids else source.rendered_because
    return {"prompt_source": "rendered" if reason else "extended", "rendered_because": reason}


def _outcome(progress: Progress, ending: Ending) -> Outcome:
    if ending.drop is None and progress.prepared and isinstance(progress.prepared.fit, Fitted):
        return progress.prepared.fit.outcome
    return "dropped"


def _timing(progress: Progress, ending: Ending) -> Timing:
    total = time.perf_counter() - progress.arrival.started
    upstream = sum([send.seconds for send in progress.sends], 0.0)
    return Timing(
        started_at=progress.arrival.started_at,
        started=progress.arrival.started,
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
        cut_by, tokens_past_stop = None, 0
        tool_calls = generation.tool_calls[: 1 if progress.asked.takes_one_call else None]
        if progress.send and not ending.is_placeholder:
            prepared = progress.send.prepared
            cut_by = endings.cut_by(progress.asked.request, prepared, ending.reply, generation)
            tokens_past_stop = unseen.count(generation, progress.asked, prepared.model)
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
                tokens_past_stop=tokens_past_stop,
                text=generation.joined("text") or None,
                reasoning=generation.joined("reasoning") or None,
                tool_calls=[_tool_call(call) for call in tool_calls] or None,
                prompt_token_ids=own_prompt,
            )
        )
    return choices


def _logprobs(generation: Generation) -> list[float] | None:
    """One finite logprob per token, or none at all."""
    finite = [each.logprob for each in generation.logprobs if each.logprob is not None]
    if len(finite) == len(generation.logprobs) and generation.has_a_logprob_per_token:
        return finite
    return None


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
