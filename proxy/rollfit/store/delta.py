"""A prompt is stored as the bytes it shares with an earlier one of its rollout, plus the rest.

Agents resend their whole history, so whole prompts would grow with the square of a rollout's
length. Ids stay the JSON text that upstream sent, which spares decoding them on every call.
"""

from array import array
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from cachetools import LRUCache

_BLOCK = 512
_BLOCKS_PER_STRETCH = 32
_STRETCH = _BLOCK * _BLOCKS_PER_STRETCH
_PER_ROLLOUT = 4  # one rollout may interleave several conversations
_MEMORY = 32 << 20
_OVERHEAD = 2048  # generous, so that short rollouts are bounded in number as well


class _Hashed(NamedTuple):
    """A stored value, as the hash of each of its whole blocks."""

    seq: int  # of its call
    blocks: "array[int]"
    stretches: "array[int]"  # the same for runs of blocks, which are far quicker to hash


class Delta(NamedTuple):
    base: int | None  # the `seq` of the earlier call
    keep: int  # bytes of its whole value
    blocks: "array[int]"
    stretches: "array[int]"
    earlier: Sequence[_Hashed]  # all that it was compared with, oldest first


class Prefixes:
    """Remembers recent values by a keyed 64-bit hash per block, a 64th of their size."""

    def __init__(self) -> None:
        self._rollouts: LRUCache[Hashable, Sequence[_Hashed]] = LRUCache(_MEMORY, _weight)

    def match(self, rollout: Hashable, value: bytes) -> Delta:
        """Find the earlier value that shares most with this one. On a tie, the latest."""
        earlier = self._rollouts.get(rollout, ())
        stretches = _hashes(value, _STRETCH, start=0)
        blocks = array("q")
        if earlier:
            latest = earlier[-1]
            blocks = latest.blocks[: _shared(stretches, latest.stretches) * _BLOCKS_PER_STRETCH]
        blocks += _hashes(value, _BLOCK, start=len(blocks) * _BLOCK)
        base = None
        most = 0
        for seq, other, _ in earlier:
            shared = _shared(blocks, other)
            if shared and shared >= most:
                base = seq
                most = shared
        return Delta(base, most * _BLOCK, blocks, stretches, earlier)

    def remember(self, rollout: Hashable, seq: int, delta: Delta) -> None:
        """Call this with the rollout's latest `match`, once its value is stored as `seq`."""
        recent = []
        for other in delta.earlier:
            # The value that this one extends is of no further use.
            extended = other.seq == delta.base and len(other.blocks) * _BLOCK == delta.keep
            if not extended:
                recent.append(other)
        recent.append(_Hashed(seq, delta.blocks, delta.stretches))
        try:
            self._rollouts[rollout] = recent[-_PER_ROLLOUT:]
        except ValueError:  # larger than the whole cache
            self.forget(rollout)

    def forget(self, rollout: Hashable) -> None:
        self._rollouts.pop(rollout, None)


def _hashes(value: bytes, size: int, start: int) -> "array[int]":
    ends = range(start + size, len(value) + 1, size)
    return array("q", [hash(value[end - size : end]) for end in ends])


def _shared(one: "array[int]", other: "array[int]") -> int:
    """The number of leading blocks that are equal."""
    if one[: len(other)] == other:  # the usual case, and far quicker than the loop
        return len(other)
    shared = 0
    for block, other_block in zip(one, other, strict=False):
        if block != other_block:
            break
        shared += 1
    return shared


def _weight(values: Sequence[_Hashed]) -> int:
    weight = 0
    for _, blocks, stretches in values:
        weight += _OVERHEAD + blocks.itemsize * (len(blocks) + len(stretches))
    return weight
