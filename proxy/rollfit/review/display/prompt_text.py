"""A prompt's changes as text that a person can take in: long texts lose their middle."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from rollfit.core.record import Image
from rollfit.fitting.texts import GAP, OMITTED
from rollfit.review.display import words
from rollfit.review.reading.as_trained import ID
from rollfit.review.reading.changes import ChangeKind, PromptChange
from rollfit.review.reading.detokenizing import Detokenizer
from rollfit.review.reading.images import around_images
from rollfit.review.reading.transcript import PromptAndReplies, TranscriptTurn

_MARKERS = re.compile(f"({re.escape(GAP.strip())}|{re.escape(OMITTED)})")
_MARKER_BYTES = 3 * ID.itemsize  # so much of a marker's ends may count as kept text
_MOST_KEPT_SHOWN = 32  # tokens. So few are shown although they were kept, to join two changes.


class TextRun(NamedTuple):
    """A stretch of text in one style.

    A "marker" is what rollfit put in place of a cut, and the model saw it. A "skipped" run is a
    note to the reader, in place of the middle of a long text. The text of an "image" describes it.
    """

    kind: Literal["text", "marker", "skipped", "image"]
    text: str
    image: Image | None = None


class PromptSection(NamedTuple):
    """Tokens of a prompt that were all kept, all removed or all added."""

    kind: ChangeKind
    at: int  # the position of its first token in the prompt
    tokens: int
    runs: list[TextRun]  # only images without a tokenizer, and none for a long kept section
    is_cut: bool = False  # rollfit removed it, and not the agent or the template


def prompt_sections(
    prompt: PromptAndReplies,
    turn: TranscriptTurn,
    detokenizer: Detokenizer | None,
    *,
    most_characters: int | None,
) -> Iterator[PromptSection]:
    at = prompt.kept
    if prompt.kept:
        yield PromptSection("kept", 0, prompt.kept, [])
    for index, (kind, packed_ids) in enumerate(prompt.changes):
        ids = np.frombuffer(packed_ids, ID)
        runs: list[TextRun] = []
        if kind != "kept" or len(ids) <= _MOST_KEPT_SHOWN:
            parts = decoded(ids.tolist(), prompt.images, detokenizer)
            has_markers = turn.call.cut is not None and kind == "added"
            runs = runs_of(parts, most_characters, has_markers=has_markers)
        is_cut = kind == "removed" and _is_cut(prompt.changes, index, turn, detokenizer)
        yield PromptSection(kind, at, len(ids), runs, is_cut)
        if kind != "removed":
            at += len(ids)


def _is_cut(
    changes: list[PromptChange], index: int, turn: TranscriptTurn, detokenizer: Detokenizer | None
) -> bool:
    """Whether rollfit removed these ids. It removes whole messages, or else leaves a marker."""
    if turn.lost_messages and sum(change.kind == "removed" for change in changes) == 1:
        return True
    if detokenizer is None or not turn.is_newly_cut:
        return False
    first_id = np.frombuffer(changes[index].ids, ID)[0]
    if turn.lost_messages and first_id in detokenizer.message_starts:
        return True
    following = changes[index + 1 : index + 3]
    if not following or following[0].kind != "added":
        return False
    before = changes[index - 1].ids if index else b""
    added, *after = (change.ids for change in following)
    if not detokenizer.message_starts.isdisjoint(np.frombuffer(added, ID).tolist()):
        return False  # any marker there is in another message
    in_its_place = before[-_MARKER_BYTES:] + added + b"".join(after)[:_MARKER_BYTES]
    return bool(_MARKERS.search(detokenizer.text(np.frombuffer(in_its_place, ID).tolist())))


def decoded(
    ids: list[int], images: Mapping[int, Image], detokenizer: Detokenizer | None
) -> Iterator[str | Image]:
    """Marked ids as texts and images. With no tokenizer, only the images."""
    for part in around_images(ids, images):
        if isinstance(part, Image):
            yield part
        elif detokenizer:
            yield detokenizer.text(part)


def runs_of(
    parts: Iterable[str | Image], most_characters: int | None, *, has_markers: bool = False
) -> list[TextRun]:
    """Each text between two images is abridged by itself, so that no image is left out."""
    runs = []
    for part in parts:
        if isinstance(part, Image):
            runs.append(TextRun("image", words.image(part), part))
        elif has_markers:
            runs += _abridged_around_markers(part, most_characters)
        else:
            runs += abridged(part, most_characters)
    return runs


def abridged(text: str, most_characters: int | None) -> list[TextRun]:
    """With None, the text stays whole. So does one that is only a little too long."""
    if most_characters is None or len(text) <= most_characters * 1.25:
        return [TextRun("text", text)] if text else []
    half = most_characters // 2
    note = f"{len(text) - 2 * half:,} characters not shown"
    return [TextRun("text", text[:half]), TextRun("skipped", note), TextRun("text", text[-half:])]


def _abridged_around_markers(text: str, most_characters: int | None) -> list[TextRun]:
    runs = []
    for index, part in enumerate(_MARKERS.split(text)):
        if index % 2:  # `split` gives text and markers in turn
            runs.append(TextRun("marker", part))
        else:
            runs += abridged(part, most_characters)
    return runs
