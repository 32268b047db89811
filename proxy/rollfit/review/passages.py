"""A prompt's changes as text that a person can take in: long ones lose their middle."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from rollfit.fitting.texts import GAP, OMITTED
from rollfit.review.changes import Kind
from rollfit.review.decoding import Decoder
from rollfit.review.transcript import Exchange
from rollfit.training.samples.packing import ID

_MARKERS = re.compile(f"({re.escape(GAP.strip())}|{re.escape(OMITTED)})")
_SHORT = 32  # tokens that are shown even though they were kept, since they join two changes


class Span(NamedTuple):
    kind: Literal["text", "marker", "skipped"]  # a marker is rollfit's, and the model saw it
    text: str


class Passage(NamedTuple):
    kind: Kind
    at: int  # its first token's place in the prompt
    tokens: int
    spans: list[Span]  # none without a tokenizer, or for a long stretch that was kept


def passages(
    exchange: Exchange, decoder: Decoder | None, *, is_cut: bool, most: int | None
) -> Iterator[Passage]:
    """`most` is the characters that are shown of a text. None shows all."""
    at = exchange.kept
    if at:
        yield Passage("kept", 0, at, [])
    for kind, packed in exchange.changes:
        ids = np.frombuffer(packed, ID)
        spans: list[Span] = []
        if decoder and (kind != "kept" or len(ids) <= _SHORT):
            text = decoder.text(ids.tolist())
            texts = _MARKERS.split(text) if is_cut and kind == "added" else [text]
            for index, each in enumerate(texts):
                spans += [Span("marker", each)] if index % 2 else abridged(each, most)
        yield Passage(kind, at, len(ids), spans)
        if kind != "removed":
            at += len(ids)


def abridged(text: str, most: int | None) -> list[Span]:
    if most is None or len(text) <= most * 1.25:  # a note that hides a few words spares nothing
        return [Span("text", text)] if text else []
    half = most // 2
    note = f"{len(text) - 2 * half:,} characters not shown"
    return [Span("text", text[:half]), Span("skipped", note), Span("text", text[-half:])]
