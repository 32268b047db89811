"""Bring rollouts into the packed form, and pick those that belong to a step.

A packed rollout has its ids as bytes, and each prompt as what it adds to an earlier one. Gateways
send that form. `pack` makes it from the whole rollouts that a user may give.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from rollfit.core.errors import ConflictError
from rollfit.core.media import Media, media_of, pack_media
from rollfit.core.packed import (
    PackedPrompt,
    PackedRollout,
    pack_call,
    pack_ids,
)
from rollfit.core.record import Call, Rollout, RolloutMode
from rollfit.episode.matching import shared_bytes
from rollfit.training.samples.turns import ID

_BASES = 4  # one rollout may interleave several conversations


def pack(rollout: Rollout | PackedRollout) -> PackedRollout:
    """The same rollout, packed. One that is packed already is returned as it is."""
    if isinstance(rollout, PackedRollout):
        return rollout
    recent: deque[tuple[int, bytes]] = deque(maxlen=_BASES)
    calls = []
    for position, call in enumerate(rollout.calls):
        prompt = None
        if call.prompt_token_ids is not None:
            ids = pack_ids(call.prompt_token_ids)
            prompt = _as_addition(ids, recent)
            recent.append((position, ids))
        media = None
        if call.images or call.media:
            base = prompt.base if prompt else None
            of_base = Media() if base is None else media_of(rollout.calls[base])
            media = pack_media(media_of(call), base, of_base)
        calls.append(pack_call(call, prompt, media))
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


def mode_of(packed: PackedRollout) -> RolloutMode:
    """Whether a rollout is for training or for validation."""
    return mode_from(packed.rollout.mode, (each.call for each in packed.calls))


def mode_from(stated: RolloutMode | None, calls: Iterable[Call]) -> RolloutMode:
    """The mode that the trainer stated, else that of the calls. A judge's calls have no say."""
    if stated is not None:
        return stated
    modes = {call.mode for call in calls}
    is_validation = "val" in modes and "train" not in modes
    return "val" if is_validation else "train"


def once_each(rollouts: Iterable[PackedRollout], step: int | None) -> Iterator[PackedRollout]:
    """The rollouts of `step`, or of all steps, less those that were discarded.

    A rollout that was read twice counts once. Two that only share their name are an error.
    """
    finished_at: dict[object, float] = {}
    for packed in rollouts:
        rollout = packed.rollout
        if rollout.discarded_at is not None or step not in (None, rollout.step):
            continue
        name = (rollout.run, rollout.rollout_id, rollout.attempt_id, rollout.group_id, rollout.step)
        if name not in finished_at:
            finished_at[name] = rollout.finished_at
            yield packed
        elif finished_at[name] != rollout.finished_at and mode_of(packed) == "train":
            raise ConflictError(
                f"Rollout {rollout.rollout_id!r} was finished in two stores, so its group would "
                "count it twice. Give each episode its own id, and each run new stores."
            )
