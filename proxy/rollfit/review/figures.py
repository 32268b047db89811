"""A step's figures, which are those that its batch would have."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rollfit.review.lines import Line, group_rewards, groups_of
from rollfit.training.samples.ledger import Ledger
from rollfit.training.samples.metrics import score_means


class Figures(NamedTuple):
    """Of a step's training rollouts, or of its validation."""

    rollouts: int
    cancelled: int
    dropped: int
    truncated: int  # rollouts with such a call
    rewarded: int
    reward: float | None  # the mean
    lowest: float | None
    highest: float | None
    scores: dict[str, float]
    groups: int
    equal_groups: int
    ledger: Ledger

    @property
    def drop_rate(self) -> float:
        return self.dropped / max(self.rollouts - self.cancelled, 1)

    @property
    def truncation(self) -> float:
        return self.truncated / self.rollouts

    @property
    def trained_share(self) -> float | None:
        if not self.ledger.sampled:
            return None
        return self.ledger.trained / self.ledger.sampled


class StepFigures(NamedTuple):
    train: Figures | None
    val: Figures | None
    finished_twice: int  # training rollouts that two stores finished, which a batch refuses

    def of(self, mode: str) -> Figures | None:
        return {"train": self.train, "val": self.val}.get(mode)


def figures_of(lines: Sequence[Line]) -> StepFigures:
    training = [line for line in lines if line.mode == "train" and line.is_taken]
    names = {(line.rollout_id, line.attempt_id, line.group_id) for line in training}
    validation = [line for line in lines if line.mode == "val"]
    return StepFigures(_figures(training), _figures(validation), len(training) - len(names))


def _figures(lines: Sequence[Line]) -> Figures | None:
    if not lines:
        return None
    rewards = group_rewards(lines)
    groups = list(filter(None, map(group_rewards, groups_of(lines))))
    untrained: Counter[str] = Counter()
    for line in lines:
        for reason, tokens in line.untrained:
            untrained[reason] += tokens
    scores = score_means(dict(line.scores) for line in lines)
    return Figures(
        rollouts=len(lines),
        cancelled=sum(line.reason == "cancelled" for line in lines),
        dropped=sum(line.is_drop for line in lines),
        truncated=sum(line.is_truncated for line in lines),
        rewarded=len(rewards),
        reward=statistics.fmean(rewards) if rewards else None,
        lowest=min(rewards, default=None),
        highest=max(rewards, default=None),
        scores={name.removeprefix("scores/"): mean for name, mean in scores.items()},
        groups=len(groups),
        equal_groups=sum(len(group) > 1 and len(set(group)) == 1 for group in groups),
        ledger=Ledger(
            sampled=sum(line.sampled for line in lines),
            trained=sum(line.trained for line in lines),
            untrained=untrained,
        ),
    )
