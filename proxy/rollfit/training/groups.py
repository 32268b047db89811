"""Groups, and advantages within them."""

import statistics
from collections.abc import Sequence

from rollfit.training.members import Member

_EPSILON = 1e-6  # verl's


def group_members(members: Sequence[Member]) -> dict[str, list[Member]]:
    """The rewarded members by `uid`: one group_id in one step, or one rollout without a group."""
    by_key: dict[tuple[str, int | None, bool], list[Member]] = {}
    for member in members:
        if member.reward is not None:
            rollout = member.rollout
            name = rollout.rollout_id if rollout.group_id is None else rollout.group_id
            by_key.setdefault((name, rollout.step, rollout.group_id is None), []).append(member)
    groups: dict[str, list[Member]] = {}
    for (name, step, _), group in by_key.items():
        groups[unused_uid(name if step is None else f"{name}@{step}", groups)] = group
    return groups


def unused_uid(uid: str, groups: dict[str, list[Member]]) -> str:
    """Ids are the user's text, so a name made from them can be taken already."""
    while uid in groups:
        uid += "'"
    return uid


def advantages(group: Sequence[Member], normalize_std: bool) -> list[float]:
    """GRPO's, with one vote per rollout however many rows it has."""
    rewards = [member.reward for member in group if member.reward is not None]
    if len(rewards) < 2:
        return [0.0]  # verl would hand a lone rollout its raw reward
    mean = statistics.mean(rewards)
    scale = statistics.stdev(rewards) + _EPSILON if normalize_std else 1.0
    return [(reward - mean) / scale for reward in rewards]
