"""Validation rollouts by the rules of training, for a trainer that scores and shows their rows."""

import dataclasses
from collections.abc import Iterable

from msgspec.structs import replace

from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.training.options import BatchOptions
from rollfit.training.samples import Member
from rollfit.training.samples.episodes import read_episode
from rollfit.training.samples.members import make_member
from rollfit.training.samples.packing import pack
from rollfit.training.samples.standing import standings_of


def validation_members(
    rollouts: Iterable[Rollout | PackedRollout], options: BatchOptions
) -> list[Member]:
    """A crash or an overflow has the reward that it has in training. No length penalty applies."""
    options = dataclasses.replace(options, cut_replies="keep")
    episodes = [read_episode(_with_training_calls(rollout)) for rollout in rollouts]
    return [make_member(standing) for standing in standings_of(episodes, options)]


def _with_training_calls(rollout: Rollout | PackedRollout) -> PackedRollout:
    if isinstance(rollout, Rollout):
        rollout = pack(rollout)
    calls = []
    for packed in rollout.calls:
        if packed.call.mode == "val":
            packed = replace(packed, call=replace(packed.call, mode="train"))
        calls.append(packed)
    return replace(rollout, calls=calls)
