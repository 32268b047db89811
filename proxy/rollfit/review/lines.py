"""A finished rollout as one small line, so that a large step's fit in memory."""

from collections.abc import Sequence

from msgspec import Struct

from rollfit.review.ruling import NO_OTHERS, Cast, Others
from rollfit.review.stores import Place


class Line(Struct, kw_only=True, gc=False):
    place: Place
    rollout_id: str
    attempt_id: str | None
    era: int
    group_id: str | None
    finished_at: float
    mode: str
    reward: float | None  # as the trainer had it
    scores: tuple[tuple[str, float], ...]
    calls: int
    longest_prompt: int  # as asked
    outcomes: frozenset[str]
    notes: frozenset[str]
    drop_reasons: frozenset[str]  # of its calls
    is_drop: bool = False
    is_truncated: bool = False
    # The rest is of training rollouts only.
    cast: Cast | None = None
    others: Others = NO_OTHERS
    is_taken: bool = True  # by the trainer; otherwise it counts in no figure
    is_in_group: bool = False
    above_lowest: float | None = None  # its reward less its step's lowest, if that is what it gets
    advantage: float | None = None
    reason: str | None = None
    sampled: int = 0
    trained: int = 0
    untrained: tuple[tuple[str, int], ...] = ()

    @property
    def reasons(self) -> set[str]:
        """Why it, one of its calls or one of its turns was not trained on."""
        reasons = {*self.drop_reasons, *(reason for reason, _ in self.untrained)}
        if self.reason:
            reasons.add(self.reason)
        return reasons

    @property
    def counts_in_mean(self) -> bool:
        return self.is_in_group or (self.mode != "train" and self.reward is not None)


def groups_of(lines: Sequence[Line]) -> list[list[Line]]:
    """A rollout with no group is alone."""
    groups: dict[object, list[Line]] = {}
    for line in lines:
        name = line.place if line.group_id is None else (line.mode, line.group_id)
        groups.setdefault(name, []).append(line)
    return list(groups.values())


def group_rewards(group: Sequence[Line]) -> list[float]:
    return [line.reward for line in group if line.counts_in_mean and line.reward is not None]
