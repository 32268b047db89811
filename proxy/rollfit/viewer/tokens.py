"""A reply as pieces of text, each shaded by how unlikely the model found it."""

import math
from bisect import bisect
from collections.abc import Iterator
from typing import NamedTuple

from rollfit.review.decoding import Decoder
from rollfit.review.transcript import Reply

# The probabilities at which the shade changes. The style sheet has a class for each range.
BOUNDS = (0.01, 0.1, 0.5, 0.9)


class Token(NamedTuple):
    text: str
    shade: str
    title: str


def tokens(reply: Reply, decoder: Decoder, most: int | None) -> Iterator[Token]:
    """With `most`, a longer reply loses its middle."""
    count = len(reply.ids)
    if most is None or count <= most * 1.25:
        yield from _tokens(reply, decoder, 0, count)
        return
    half = most // 2
    yield from _tokens(reply, decoder, 0, half)
    yield Token(f"{count - 2 * half:,} tokens not shown", "skipped", "")
    yield from _tokens(reply, decoder, count - half, count)


def _tokens(reply: Reply, decoder: Decoder, start: int, stop: int) -> Iterator[Token]:
    ids = reply.ids[start:stop]
    for piece in decoder.pieces(ids):
        title = "id " + ", ".join(map(str, ids[piece.start : piece.stop]))
        shade = "p4"
        if reply.logprobs:
            logprob = sum(reply.logprobs[start + piece.start : start + piece.stop])
            probability = math.exp(min(logprob, 0))
            title += f"\nlogprob {logprob:.4g}\nprobability {probability:.3g}"
            shade = f"p{bisect(BOUNDS, probability)}"
        yield Token(piece.text, shade, title)
