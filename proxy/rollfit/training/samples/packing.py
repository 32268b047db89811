"""Bring a rollout with whole prompts into the packed form, which is all that samples read."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from rollfit.core.packed import (
    PackedPrompt,
    PackedRollout,
    pack_call,
    pack_ids,
)
from rollfit.core.record import Rollout
from rollfit.episode.matching import shared_bytes

ID = np.dtype("<i4")
LOGPROB = np.dtype("<f4")

_BASES = 4  # one rollout may interleave several conversations


def pack(rollout: Rollout) -> PackedRollout:
    """The same rollout, with each prompt as what it adds to a recent one."""
    recent: deque[tuple[int, bytes]] = deque(maxlen=_BASES)
    calls = []
    for position, call in enumerate(rollout.calls):
        prompt = None
        if call.prompt_token_ids is not None:
            ids = pack_ids(call.prompt_token_ids)
            prompt = _as_addition(ids, recent)
            recent.append((position, ids))
        calls.append(pack_call(call, prompt))
    return PackedRollout(replace(rollout, calls=[]), calls)


def _as_addition(ids: bytes, recent: Sequence[tuple[int, bytes]]) -> PackedPrompt:
    base = None
    kept = 0
    for position, other in reversed(recent):
        shared = shared_bytes(ids, other) // ID.itemsize
        if shared > kept:
            base = position
            kept = shared
    return PackedPrompt(base, kept, ids[kept * ID.itemsize :])
