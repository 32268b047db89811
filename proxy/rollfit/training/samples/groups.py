"""Groups, and advantages within them."""

import statistics
from collections.abc import Container, Sequence
from typing import NamedTuple

from rollfit.core.errors import ConfigError
from rollfit.core.record import LARGEST_REWARD, Rollout
from rollfit.training.samples.scoring import ScoredRollout

_EPSILON = 1e-6  # verl's


class _GroupKey(NamedTuple):
    run: str | None
    name: str
    step: int | None
    alone: bool  # a rollout without a group must not join a group that has its name

    @property
    def uid(self) -> str:
        if self.step is None:
            return self.name
        return f"{self.name}@{self.step}"


def groups_of(rollouts: Sequence[ScoredRollout]) -> dict[str, list[ScoredRollout]]:
    """The rollouts that have a reward, by group. A group is one group_id in one step of a run."""
    by_key: dict[_GroupKey, list[ScoredRollout]] = {}
    for scored in rollouts:
        if scored.reward is not None:
            by_key.setdefault(_key(scored.rollout), []).append(scored)
    groups: dict[str, list[ScoredRollout]] = {}
    for key, group in by_key.items():
        uid = unused_uid(key.uid, groups)
        groups[uid] = group
    return groups


def has_equal_rewards(group: Sequence[ScoredRollout]) -> bool:
    """Such a group has no advantage, so it teaches nothing."""
    return len(group) > 1 and len({scored.reward for scored in group}) == 1


def unused_uid(uid: str, taken: Container[str]) -> str:
    """Add primes until the name is free. Ids are the user's text, so any name can be taken."""
    while uid in taken:
        uid += "'"
    return uid


def advantages(rewards: Sequence[float], normalize_std: bool) -> list[float]:
    """GRPO's advantages. A group has one reward for each rollout, however many rows that has."""
    if len(rewards) < 2:
        return [0.0]  # verl would hand a lone rollout its raw reward
    mean = statistics.mean(rewards)
    scale = 1.0
    if normalize_std:
        scale = statistics.stdev(rewards) + _EPSILON
    found = [(reward - mean) / scale for reward in rewards]
    if max(map(abs, found)) > LARGEST_REWARD:
        raise ConfigError(
            f"Rewards from {min(rewards):g} to {max(rewards):g} in one group give an advantage "
            "that float32 cannot hold. Scale the rewards down, or set normalize_std."
        )
    return found


def _key(rollout: Rollout) -> _GroupKey:
    if rollout.group_id is None:
        return _GroupKey(rollout.run, rollout.rollout_id, rollout.step, alone=True)
    return _GroupKey(rollout.run, rollout.group_id, rollout.step, alone=False)
