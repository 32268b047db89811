"""The samples of a step, which every layout and every trainer's rows are made from."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.training.options import BatchOptions
from rollfit.training.samples.groups import advantages, group_members
from rollfit.training.samples.members import Member, select_members
from rollfit.training.samples.rows import Row


@dataclass(frozen=True)
class Sample:
    """One unpadded row. Its reward, advantage and reason are its rollout's."""

    row: Row
    rollout: Rollout
    uid: str  # its group
    reward: float
    advantage: float
    reason: str | None  # why the rollout was dropped, or carries no loss


class Samples:
    """Iterates over the samples group by group, and keeps the rollouts that gave none."""

    def __init__(self, members: list[Member], options: BatchOptions) -> None:
        self.members = members
        self.groups = group_members(members)
        self._by_member: dict[Member, list[Sample]] = {}
        for uid, group in self.groups.items():
            rewards = [member.reward for member in group if member.reward is not None]
            scored = zip(group, rewards, advantages(rewards, options.normalize_std), strict=True)
            for member, reward, advantage in scored:
                self._by_member[member] = [
                    Sample(row, member.rollout, uid, reward, advantage, member.reason)
                    for row in member.rows
                ]

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self._by_member.values())

    def of(self, member: Member) -> list[Sample]:
        """In the order of their latest turn. A member without a reward has none."""
        return self._by_member.get(member, [])


def samples(
    rollouts: Iterable[Rollout | PackedRollout], options: BatchOptions, *, step: int | None = None
) -> Samples:
    """The samples of `step`, or of all the rollouts given.

    Raises UntrainableError if too many were dropped, or none has a token to train on.
    """
    return Samples(select_members(map(_unpacked, rollouts), options, step), options)


def _unpacked(rollout: Rollout | PackedRollout) -> Rollout:
    if isinstance(rollout, Rollout):
        return rollout
    calls = list(rollout.rollout.calls)
    for packed in rollout.calls:
        prompt = None
        if packed.prompt is not None:
            prompt = np.frombuffer(packed.prompt.added, "<i4").tolist()
            if packed.prompt.base is not None:
                base = calls[packed.prompt.base].prompt_token_ids or []
                prompt = base[: packed.prompt.kept] + prompt
        choices = []
        for choice, arrays in zip(packed.call.choices, packed.choices, strict=True):
            kinds = {"token_ids": "<i4", "logprobs": "<f4", "prompt_token_ids": "<i4"}
            fields = {
                name: np.frombuffer(getattr(arrays, name), kind).tolist()
                for name, kind in kinds.items()
                if getattr(arrays, name) is not None
            }
            choices.append(replace(choice, **fields))
        calls.append(replace(packed.call, prompt_token_ids=prompt, choices=choices))
    return replace(rollout.rollout, calls=calls)
