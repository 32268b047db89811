"""A finished rollout in a few numbers, so that all the rollouts of a large step fit in memory."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from rollfit.review.reading.stores import RolloutLocation
from rollfit.store.browser import CalledModel

DIED = "died"


class ModelCall(NamedTuple):
    """What is needed of a call to tell whether it went to the policy."""

    model: CalledModel
    is_served: bool
    is_live: bool  # it is a training call, and no retry superseded it
    thread: int | None  # equal for calls that build on each other


class ModelsUsed(NamedTuple):
    """Which models a rollout called, and how. Most rollouts of a step have the same value."""

    opened_with: str | None
    calls: tuple[ModelCall, ...]

    def models(self) -> set[CalledModel]:
        called = {call.model for call in self.calls if call.is_live}
        return called | {CalledModel(self.opened_with, None, False)}


class RolloutSummary(Struct, kw_only=True, gc=False):
    location: RolloutLocation
    rollout_id: str
    attempt_id: str | None
    era: int
    group_id: str | None
    finished_at: float
    mode: str
    reward: float | None  # as the trainer had it
    scores: tuple[tuple[str, float], ...]
    calls: int
    longest_prompt: int  # in tokens, as the agent asked it
    outcomes: frozenset[str]  # of its calls, as are the next two
    notes: frozenset[str]
    drop_reasons: frozenset[str]
    has_died: bool = False  # its agent ended with no reward
    is_failed_try: bool = False  # by no fault of the policy's, so its scores count in no mean
    is_drop: bool = False
    is_truncated: bool = False
    sampled: int = 0  # tokens

    # Only training rollouts have the rest.
    is_taken: bool = True  # False if the trainer did without it. It then counts in no figure.
    is_in_group: bool = False
    advantage: float | None = None
    reason: str | None = None  # why it was dropped, or carries no loss
    trained: int = 0
    untrained: tuple[tuple[str, int], ...] = ()  # tokens, by the reason why they carry no loss
    models_used: ModelsUsed | None = None
    other_model_calls: frozenset[int] = frozenset()  # the positions of calls not to the policy
    # An agent that died may get its step's lowest reward. This is what it has on top of that.
    above_lowest: float | None = None

    @property
    def reasons(self) -> set[str]:
        """Every reason why it, one of its calls or one of its turns was not trained on."""
        reasons = {reason for reason, _ in self.untrained} | self.drop_reasons
        if self.reason:
            reasons.add(self.reason)
        if self.failure:
            reasons.add(self.failure)
        return reasons

    @property
    def failure(self) -> str | None:
        """The reason for which it counts as dropped, or else whether its agent died."""
        if self.is_drop:
            return self.reason
        return DIED if self.has_died else None


def groups_of(summaries: Iterable[RolloutSummary]) -> list[list[RolloutSummary]]:
    """A rollout with no group makes one of its own."""
    groups: dict[object, list[RolloutSummary]] = {}
    for summary in summaries:
        name: object = (summary.mode, summary.group_id)
        if summary.group_id is None:
            name = summary.location
        groups.setdefault(name, []).append(summary)
    return list(groups.values())


def counted_rewards(summaries: Iterable[RolloutSummary]) -> list[float]:
    """The rewards that count in a mean. A training rollout that left its group has none."""
    counted = [each for each in summaries if each.is_in_group or each.mode != "train"]
    return [each.reward for each in counted if each.reward is not None]


def are_all_equal(rewards: Sequence[float]) -> bool:
    """Whether a group has several rewards, and none gives an advantage over another."""
    return len(rewards) > 1 and len(set(rewards)) == 1


def is_one_model(models: Iterable[CalledModel]) -> bool:
    """A call that failed early has no base model, and an unreadable one has no name either."""
    known = [model for model in models if model.name or model.base]
    names = {model.name for model in known}
    weights = {(model.base, model.is_adapter) for model in known if model.base}
    return len(names) <= 1 and len(weights) <= 1
