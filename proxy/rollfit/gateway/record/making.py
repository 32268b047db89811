"""The record of a call, made from how far it got and how it ended."""

import time
from collections.abc import Iterator

import msgspec

from rollfit.core.record import Call, Choice, Note, Outcome, Timing
from rollfit.core.reply import Generation, Reply, ToolCall
from rollfit.core.sampling import as_recorded
from rollfit.core.wire import Json
from rollfit.fitting.fit import Fitted
from rollfit.gateway.record import endings, media, unseen
from rollfit.gateway.send import resends
from rollfit.gateway.stages import CallState, Ending, Prepared, Send


def make_record(call: CallState, ending: Ending) -> Call:
    arrival, drop, reply = call.arrival, ending.drop, ending.reply
    seen = media.seen_in(call.send) if call.send else media.Seen()
    return Call(
        id=arrival.id,
        rollout_id=arrival.identity.rollout_id,
        attempt_id=arrival.identity.attempt_id,
        mode=arrival.identity.mode,
        api=arrival.api.name,
        retry_of=call.retry_of,
        status=ending.status,
        outcome=_outcome(call, ending),
        is_drop=drop is not None,
        drop_reason=drop.reason if drop else None,
        message=drop.cause if drop else None,
        placeholder=ending.is_placeholder,
        notes=notes_of(call, ending, seen),
        media=list(seen.digests),
        images=list(seen.images),
        response_id=reply.id if reply else None,
        reply_tokens=reply.reply_tokens if reply and not ending.is_placeholder else 0,
        wasted_tokens=_wasted_tokens(call),
        choices=_choices(call, ending),
        timing=_timing(call, ending),
        **_as_asked(call),
        **_as_fitted(call),
        **_as_sent(call),
    )


def forwarded_tokens(call: CallState) -> tuple[int, ...]:
    send = call.send
    if send is None or call.asked is None:
        return ()
    return endings.forwarded_tokens(call.asked.request, send.prepared, send.reply)


def _wasted_tokens(call: CallState) -> int:
    sampled = sum([send.new_tokens for send in call.sends])
    return sampled - call.send.reply.reply_tokens if call.send else sampled


def _as_asked(call: CallState) -> Json:
    fields: Json = {}
    if call.received:
        fields["model"] = call.received.model_name
    if call.asked:
        fields["model"] = call.asked.model_name
        if "model_replaced" in call.asked.notes:
            fields["model_requested"] = call.asked.received.model_name
        fields["task"] = call.asked.task
        fields["stream"] = call.asked.request.stream
        fields["lineage"] = call.asked.lineage
        fields["prompt_chars"] = call.asked.prompt_chars
    return fields


def _as_fitted(call: CallState) -> Json:
    fields: Json = {}
    if call.model:
        fields["base_model"] = call.model.card.base_model
        fields["is_adapter"] = call.model.card.is_adapter
    if budget := call.budget:
        fields["window"] = budget.window
        fields["prompt_cap"] = budget.prompt_cap
        fields["response_cap"] = budget.response_cap
    if call.prepared:
        fields["counted_by"] = call.prepared.counted_by
        fields["prompt_tokens_original"] = call.prepared.least_asked_tokens
        fields["max_tokens_requested"] = call.prepared.fit.limit.requested
    return fields


def _as_sent(call: CallState) -> Json:
    send = call.send
    if send is None:
        return {}
    fit = send.prepared.fit
    version_at_end = None
    if send.spans_update and send.weights_at_end:
        version_at_end = send.weights_at_end.version
    return {
        "upstream": None if send.setback == "unreachable" else send.replica.url,
        "weight_version": send.weights.version,
        "weight_version_at_end": version_at_end,
        "cache_salt": send.weights.cache_salt,
        "sampling": as_recorded(fit.body, send.prepared.model.engine.sampling_fields),
        "default_sampling": call.default_sampling,
        "sampling_pinned": call.arrival.pin is not None,
        "task_cut": fit.task_cut,
        "cut": fit.cut,
        "prompt_tokens": sum(forwarded_tokens(call)) or None,
        "max_tokens": fit.limit.tokens,
        **_as_sourced(send),
    }


def _as_sourced(send: Send) -> Json:
    source = send.prepared.source
    if source is None:
        return {}
    reason = "ids_ignored" if send.ignored_ids else source.rendered_because
    return {"prompt_source": "rendered" if reason else "extended", "rendered_because": reason}


def _outcome(call: CallState, ending: Ending) -> Outcome:
    if ending.drop is None and call.prepared and isinstance(call.prepared.fit, Fitted):
        return call.prepared.fit.outcome
    return "dropped"


def _timing(call: CallState, ending: Ending) -> Timing:
    total = time.perf_counter() - call.arrival.started
    upstream = sum([send.seconds for send in call.sends], 0.0)
    paused = sum([send.paused_seconds for send in call.sends], call.paused_seconds)
    return Timing(
        started_at=call.arrival.started_at,
        started=call.arrival.started,
        total=total,
        upstream=upstream,
        paused=paused,
        overhead=max(0.0, total - upstream - paused),
        first_token=ending.first_token,
    )


def _choices(call: CallState, ending: Ending) -> list[Choice]:
    if ending.reply is None or call.asked is None:
        return []
    choices = []
    sent_routes = call.send.routes if call.send and not ending.drop else []
    new_routes = {place: each for place, each in enumerate(sent_routes) if each}
    for place, generation in enumerate(ending.reply.generations):
        cut_by, tokens_past_stop, segments = None, 0, []
        tool_calls = generation.tool_calls[: 1 if call.asked.takes_one_call else None]
        if call.send and not ending.is_placeholder:
            prepared = call.send.prepared
            cut_by = endings.cut_by(call.asked.request, prepared, ending.reply, generation)
            tokens_past_stop = unseen.count(generation, call.asked, prepared.model)
            if call.send.spans_update and call.send.segments:
                segments = call.send.segments[place]
        own_prompt = None
        if generation.prompt_ids and call.asked.request.prompts > 1:
            own_prompt = msgspec.json.decode(generation.prompt_ids)
        choices.append(
            Choice(
                index=generation.index,
                token_ids=generation.token_ids,
                logprobs=_logprobs(generation),
                segments=segments,
                finish_reason=generation.finish_reason,
                cut_by=cut_by,
                tokens_past_stop=tokens_past_stop,
                text=generation.joined("text") or None,
                reasoning=generation.joined("reasoning") or None,
                tool_calls=list(map(_tool_call, tool_calls)) or None,
                routes=new_routes[place].routes if place in new_routes else None,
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


def notes_of(call: CallState, ending: Ending, seen: media.Seen) -> list[Note]:
    notes = {*call.notes, *resends.notes(call.sends)}
    if call.asked:
        notes.update(call.asked.notes)
    if call.prepared:
        notes.update(_of_fit(call.prepared))
    if send := call.send:
        if send.prepared.fit.user_text_cut:
            notes.add("user_text_cut")
        if send.spans_update:
            notes.add("spans_update")
        if not ending.drop:
            notes.update(_of_sample(send), seen.notes)
            notes.update(_of_missing_parts(send.reply))
    return sorted(notes)


def _of_fit(prepared: Prepared) -> Iterator[Note]:
    yield from prepared.adaptations
    if prepared.fit.first_turn_too_long:
        yield "first_turn_too_long"
    if prepared.counted_by is None:
        yield "uncounted"
    if prepared.asked_tokens is None and prepared.least_asked_tokens:
        yield "count_is_lower_bound"


def _of_sample(send: Send) -> Iterator[Note]:
    """What a trainer has to know before it puts loss on these tokens."""
    model, fit = send.prepared.model, send.prepared.fit
    if send.went_on:
        yield "continued"
    if send.lacks_routes:
        yield "routes_missing"
    if model.engine.forces_tokens(fit.body, send.reply):
        yield "forced_tokens"
    for generation in send.reply.generations:
        if generation.token_ids and not model.knows_ids(generation.token_ids):
            yield "unknown_token"


def _of_missing_parts(reply: Reply) -> Iterator[Note]:
    if reply.prompt_ids is None:
        yield "prompt_ids_missing"
    for generation in reply.generations:
        if generation.token_ids is None:
            yield "reply_ids_missing"
        if not generation.has_a_logprob_per_token:
            yield "logprobs_missing"
