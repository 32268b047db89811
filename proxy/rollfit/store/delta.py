"""A prompt is stored as the bytes it shares with an earlier one of its rollout, plus the rest.

Agents resend their whole history, so whole prompts would grow with the square of a rollout's
length. Ids stay the JSON text that upstream sent, which spares decoding them on every call.
"""

from array import array
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

_BLOCK = 512
_PER_ROLLOUT = 4  # one rollout may interleave several conversations
_MEMORY = 32 << 20


class Delta(NamedTuple):
    base: int | None  # the `seq` of the earlier call
    keep: int  # bytes of its whole value
    blocks: "array[int]"


class Prefixes:
    """Remembers recent values by a keyed 64-bit hash per block, a 64th of their size."""

    def __init__(self) -> None:
        self._rollouts: OrderedDict[Hashable, list[tuple[int, array[int]]]] = OrderedDict()
        self._bytes = 0

    def match(self, rollout: Hashable, value: bytes) -> Delta:
        ends = range(_BLOCK, len(value) + 1, _BLOCK)
        blocks = array("q", [hash(value[end - _BLOCK : end]) for end in ends])
        base, most = None, 0
        for seq, earlier in self._rollouts.get(rollout, ()):
            shared = _shared(blocks, earlier)
            if shared and shared >= most:
                base, most = seq, shared
        return Delta(base, most * _BLOCK, blocks)

    def remember(self, rollout: Hashable, seq: int, delta: Delta) -> None:
        # The value that this one extends is of no further use.
        extended = (delta.base, delta.keep // _BLOCK)
        known = [(s, b) for s, b in self.forget(rollout) if (s, len(b)) != extended]
        self._rollouts[rollout] = known = [*known, (seq, delta.blocks)][-_PER_ROLLOUT:]
        self._bytes += _weight(known)
        while self._bytes > _MEMORY:
            self.forget(next(iter(self._rollouts)))

    def forget(self, rollout: Hashable) -> "list[tuple[int, array[int]]]":
        known = self._rollouts.pop(rollout, [])
        self._bytes -= _weight(known)
        return known


def _shared(one: "array[int]", other: "array[int]") -> int:
    if one[: len(other)] == other:
        return len(other)
    pairs = enumerate(zip(one, other, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(one), len(other)))


def _weight(known: "list[tuple[int, array[int]]]") -> int:
    # The constant is generous, so that short rollouts are bounded in number as well.
    return sum(2048 + 8 * len(blocks) for _, blocks in known)
