"""The notes of a record that follow from the call's stages."""

from collections.abc import Iterator

from rollfit.core.record import Note
from rollfit.core.reply import Reply
from rollfit.gateway import media, resends
from rollfit.gateway.stages import CallState, Ending, Prepared, Send


def notes_of(call: CallState, ending: Ending) -> list[Note]:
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
            notes.update(_of_sample(send))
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
    if media.in_prompt(send.prepared):
        yield "saw_media"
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
