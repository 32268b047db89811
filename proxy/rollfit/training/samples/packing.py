"""Bring a rollout with whole prompts into the packed form, which is all that samples read."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from rollfit.core.packed import PackedCall, PackedChoice, PackedPrompt, PackedRollout
from rollfit.core.record import Call, Choice, Rollout

ID = np.dtype("<i4")
LOGPROB = np.dtype("<f4")

_BASES = 4  # one rollout may interleave several conversations


def pack(rollout: Rollout) -> PackedRollout:
    """The same rollout, with each prompt as what it adds to a recent one."""
    recent: deque[tuple[int, bytes]] = deque(maxlen=_BASES)
    calls = []
    for position, call in enumerate(rollout.calls):
        prompt = None
        if (ids := _ids(call.prompt_token_ids)) is not None:
            prompt = _as_addition(ids, recent)
            recent.append((position, ids))
        choices = [_packed_choice(choice) for choice in call.choices]
        calls.append(PackedCall(_without_arrays(call), prompt, choices))
    return PackedRollout(replace(rollout, calls=[]), calls)


def shared_ids(one: bytes | memoryview, other: bytes | memoryview) -> int:
    """How many leading ids are equal."""
    length = min(len(one), len(other)) // ID.itemsize
    if not length:
        return 0
    differs = np.frombuffer(one, ID, length) != np.frombuffer(other, ID, length)
    first = int(differs.argmax())
    if differs[first]:
        return first
    return length


def _as_addition(ids: bytes, recent: Sequence[tuple[int, bytes]]) -> PackedPrompt:
    base = None
    kept = 0
    for position, other in reversed(recent):
        shared = shared_ids(ids, other)
        if shared > kept:
            base = position
            kept = shared
    return PackedPrompt(base, kept, ids[kept * ID.itemsize :])


def _packed_choice(choice: Choice) -> PackedChoice:
    logprobs = None
    if choice.logprobs is not None:
        with np.errstate(over="ignore"):
            logprobs = np.array(choice.logprobs, LOGPROB).tobytes()
    return PackedChoice(_ids(choice.token_ids), logprobs, _ids(choice.prompt_token_ids))


def _ids(ids: Sequence[int] | None) -> bytes | None:
    """An id that int32 cannot hold becomes -1, which is as impossible."""
    if ids is None:
        return None
    if ids and not 0 <= min(ids) <= max(ids) < 2**31:
        ids = [token if 0 <= token < 2**31 else -1 for token in ids]
    return np.array(ids, ID).tobytes()


def _without_arrays(call: Call) -> Call:
    choices = [
        replace(choice, token_ids=None, logprobs=None, prompt_token_ids=None)
        for choice in call.choices
    ]
    return replace(call, prompt_token_ids=None, request=None, choices=choices)
