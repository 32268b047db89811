"""The notes of a record that follow from the call's stages."""

from collections.abc import Iterator

from rollfit.core.record import Note
from rollfit.core.reply import Reply
from rollfit.core.wire import Json
from rollfit.fitting.fit import Fitted
from rollfit.gateway import resends
from rollfit.gateway.stages import Ending, Prepared, Progress, Send

_TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "refusal", "tool_reference")


def notes_of(progress: Progress, ending: Ending) -> list[Note]:
    notes = {*progress.notes, *resends.notes(progress.sends)}
    if progress.asked:
        notes.update(progress.asked.notes)
    if progress.prepared:
        notes.update(_of_fit(progress.prepared))
    if send := progress.send:
        if isinstance(send.prepared.fit, Fitted) and send.prepared.fit.user_text_cut:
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
    assert isinstance(fit, Fitted)
    # Only the server can count media, so a prompt that was counted here has none.
    if send.prepared.counted_by != "local" and _has_media(fit.body):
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


def _has_media(body: Json) -> bool:
    """Anything in the prompt that its token ids do not stand for."""
    if body.get("prompt_embeds") is not None:
        return True
    messages = body.get("messages")
    if not isinstance(messages, list):
        return False
    for message in messages:
        if not isinstance(message, dict):
            continue
        content = message.get("content")
        if isinstance(content, list) and not all(map(_is_text, content)):
            return True
    return False


def _is_text(part: object) -> bool:
    if not isinstance(part, dict):
        return True
    if "type" in part:
        return part["type"] in _TEXT_PARTS
    return "text" in part  # a part may go without its type, such as {"image_url": ...}
