"""What is kept of a call, and whether its ids stand for what the agent was given."""

from collections.abc import Sequence

from rollfit.core.reply import Generation
from rollfit.core.wire import dumps, loads
from rollfit.episode.history import END_OF_REASONING, START_OF_REASONING, History, Reasons, said
from rollfit.fitting.extension import Omissions
from rollfit.fitting.fit import Fitted
from rollfit.gateway.record.unseen import hides_a_call
from rollfit.gateway.token_in.extendable import PromptFacts, Sampled
from rollfit.models.model import Model
from rollfit.prompts.tokenizers import Vocabulary

_LAST_TOKENS = 16  # enough for what closes a call and a turn
_CUE_TOKENS = 4  # enough for the end of `assistant\n<think>\n`
_CUE_BYTES = 128  # enough for those as JSON
_HALF_A_CHARACTER = "\ufffd"


def as_rendered(ids: bytes, fit: Fitted, history: History, reasons: Reasons) -> PromptFacts:
    """A prompt that the server rendered to these ids."""
    return PromptFacts(
        tokens=ids.count(b",") + 1,
        omissions=Omissions.of(fit),
        task_cut=fit.task_cut,
        reasons=reasons,
        reasonings=history.reasonings,
    )


def sampled(
    generation: Generation, prompt: bytes, model: Model, filtered: Sequence[str] = ()
) -> Sampled:
    """What to keep of one choice. `prompt` is the ids that it was sampled after, as JSON."""
    assert model.counter
    vocabulary = model.counter.vocabulary
    calls = [(call.id, call.name, call.arguments) for call in generation.tool_calls]
    message = said(generation.joined("text"), generation.joined("reasoning"), calls)
    prompt_end = prompt[max(1, len(prompt) - _CUE_BYTES) : -1]
    ids = generation.token_ids
    if not ids or not model.knows_ids(ids) or hides_a_call(generation, filtered, vocabulary):
        return Sampled(message, ids=None)

    stop_id = None
    if _has_ended(generation, model):
        stop_id = ids[-1]
    elif not _is_plain_text(generation, prompt_end, vocabulary):
        return Sampled(message, ids=None)
    last_ids = frozenset(ids[-_LAST_TOKENS:])
    return Sampled(message, as_piece(ids), len(ids), stop_id, last_ids, ids[-1])


def as_piece(ids: list[int]) -> bytes:
    return dumps(ids)[1:-1]


def _has_ended(generation: Generation, model: Model) -> bool:
    """Whether the model itself ended its turn, and neither a limit nor a stop string did."""
    assert generation.token_ids and model.counter
    if generation.finish_reason not in ("stop", "tool_calls"):
        return False
    last = generation.token_ids[-1]
    markers = model.counter.vocabulary.markers
    if isinstance(generation.stop, str):  # which may spell the end token
        return last in model.end_ids and markers.get(last) == generation.stop
    is_stop_marker = last == generation.stop and last in markers
    if generation.finish_reason == "tool_calls":  # which some servers say of a cut reply too
        return model.surely_ends_on(last) or is_stop_marker
    return last in model.end_ids or is_stop_marker


def _is_plain_text(generation: Generation, prompt_end: bytes, vocabulary: Vocabulary) -> bool:
    """Whether a reply that was cut needs only an end token, and the agent has all of its text."""
    ids = generation.token_ids
    assert ids
    if generation.tool_calls or _is_still_reasoning(generation, prompt_end, vocabulary):
        return False
    # A server holds back any last tokens that end in half a character.
    for held_back in range(min(len(ids), _LAST_TOKENS) + 1):
        written = vocabulary.decode(ids[: len(ids) - held_back], with_special=False)
        if _ends_with_its_text(generation, _legible(written)):
            return True
        if not written.endswith(_HALF_A_CHARACTER):
            break
    return False


def _ends_with_its_text(generation: Generation, written: str) -> bool:
    """Ids run past a stop string, and a tool parser holds back the start of a call."""
    text = _legible(generation.joined("text")).lstrip()
    if generation.finish_reason == "length":
        written, text = written.rstrip(), text.rstrip()
    if reasoning := _legible(generation.joined("reasoning")).strip():
        written = written.partition(reasoning)[2]
    if not text:
        return not (reasoning or written.strip())
    _, found, beyond = written.partition(text)
    return bool(found) and not beyond


def _is_still_reasoning(generation: Generation, prompt_end: bytes, vocabulary: Vocabulary) -> bool:
    """Whether the reply stops inside a `<think>`, which the prompt's end may have opened."""
    assert generation.token_ids
    cue = loads(b"[%s]" % b",".join(prompt_end.rsplit(b",", _CUE_TOKENS)[-_CUE_TOKENS:]))
    written = vocabulary.decode([*cue, *generation.token_ids], with_special=True)
    return START_OF_REASONING in written.rpartition(END_OF_REASONING)[2]


def _legible(text: str) -> str:
    """Decoders differ in what they make of half a character."""
    return text.replace(_HALF_A_CHARACTER, "")
