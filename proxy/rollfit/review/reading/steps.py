"""Read a step's rollouts into summaries, and add those up to the figures that its batch had."""

import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from rollfit.core.packed import PackedRollout
from rollfit.core.record import Call
from rollfit.review.reading import as_trained
from rollfit.review.reading.as_trained import Ledger, TrainerRules
from rollfit.review.reading.stores import RolloutLocation, Stores
from rollfit.review.reading.summary import (
    RolloutSummary,
    are_all_equal,
    counted_rewards,
    groups_of,
    is_one_model,
)
from rollfit.store.browser import StepKey

T = TypeVar("T")


class Figures(NamedTuple):
    """The totals of a step's training rollouts, or of its validation rollouts."""

    rollouts: int
    cancelled: int
    dropped: int
    truncated: int  # rollouts that had a truncated call
    rewarded: int  # rollouts whose reward counts in the mean
    reward: float | None  # the mean
    lowest: float | None
    highest: float | None
    scores: dict[str, float]  # the mean of each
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


class StepRollouts:
    """The summaries of some or all rollouts of a step. Reading again reads only the new ones."""

    def __init__(self, stores: Stores, key: StepKey) -> None:
        self._stores = stores
        self._key = key
        self._rules: list[TrainerRules] = []  # one for each store
        self._read_so_far: dict[RolloutLocation, RolloutSummary] = {}
        self._published: dict[object, RolloutSummary] = {}  # by `_identity`
        self._interned: dict[Any, Any] = {}

    @property
    def summaries(self) -> list[RolloutSummary]:
        return list(self._published.values())

    @property
    def progress(self) -> int:
        return len(self._read_so_far)

    def summary(self, location: RolloutLocation) -> RolloutSummary | None:
        """If a store and its copy both have the rollout, both locations give the same summary."""
        own = self._read_so_far.get(location)
        if own is None:
            return None
        return self._published.get(_identity(own))

    def figures(self) -> StepFigures:
        training = [each for each in self.summaries if each.mode == "train" and each.is_taken]
        validation = [each for each in self.summaries if each.mode == "val"]
        names = {(each.rollout_id, each.attempt_id, each.group_id) for each in training}
        return StepFigures(_figures(training), _figures(validation), len(training) - len(names))

    def read_now(self, locations: Sequence[RolloutLocation]) -> Self:
        for _ in self.read(locations):
            pass
        return self

    def read(self, locations: Sequence[RolloutLocation]) -> Iterator[None]:
        """Yields after each rollout, so that the caller can do other work in between.

        `summaries` stays as it was until the reading has ended.
        """
        self._forget_outdated(locations)
        for location in locations:
            if location not in self._read_so_far:
                self._read_one(location, other_model_calls=frozenset())
                yield
        summaries = _once_each(self._read_so_far.get(location) for location in locations)

        # Only now is the policy known. Read again each rollout that also called other models.
        used = [summary.models_used for summary in summaries if summary.models_used]
        others = as_trained.find_other_model_calls(used, self._policy_name())
        for summary in summaries:
            if summary.models_used and others[summary.models_used] != summary.other_model_calls:
                self._read_one(summary.location, others[summary.models_used])
                yield

        self._published = {_identity(each): self._read_so_far[each.location] for each in summaries}
        self._set_lowest_rewards()
        self._set_advantages()

    def awaits_lowest_reward(self) -> bool:
        """Whether a rollout here gets the lowest reward of the whole step."""
        return any(summary.above_lowest is not None for summary in self.summaries)

    def is_self_contained(self) -> bool:
        """Whether the rest of the step, which was not read, could change none of these summaries.

        It cannot if each rollout has its own reward, and called only the model it was opened with.
        """
        used = {summary.models_used for summary in self.summaries if summary.models_used}
        knows_policy = all(each.opened_with and is_one_model(each.models()) for each in used)
        return knows_policy and not self.awaits_lowest_reward()

    def _forget_outdated(self, wanted: Sequence[RolloutLocation]) -> None:
        """Keep only the wanted summaries, and none if the trainer has recorded the step anew."""
        rules = [TrainerRules(browser.training(self._key)) for browser in self._stores.browsers]
        if [each.training for each in rules] != [each.training for each in self._rules]:
            self._rules = rules
            self._read_so_far = {}
        known = self._read_so_far
        self._read_so_far = {location: known[location] for location in wanted if location in known}

    def _policy_name(self) -> str | None:
        return next((rules.options.model for rules in self._rules if rules.options.model), None)

    def _read_one(self, location: RolloutLocation, other_model_calls: frozenset[int]) -> None:
        stored = self._stores.browsers[location.store].finished(location.cursor)
        if stored is None:  # retention has removed it
            return
        era, packed = stored
        summary = self._as_recorded(location, era, packed)
        if summary.mode == "train":
            rules = self._rules[location.store]
            summary = as_trained.with_training_verdicts(summary, packed, rules, other_model_calls)
        elif summary.mode == "val":
            summary = as_trained.with_validation_verdicts(summary, packed)
        if used := summary.models_used:
            calls = tuple(map(self._intern, used.calls))
            summary.models_used = self._intern(used._replace(calls=calls))
        self._read_so_far[location] = summary

    def _as_recorded(
        self, location: RolloutLocation, era: int, packed: PackedRollout
    ) -> RolloutSummary:
        """The part of a summary that needs no verdict."""
        rollout = packed.rollout
        calls = [each.call for each in packed.calls]
        mode = as_trained.mode_of(packed)
        reward = rollout.reward
        if reward is not None and mode == "train":
            reward = sum(filter(None, rollout.turn_rewards), reward)
        outcomes = frozenset(call.outcome for call in calls)
        notes = frozenset(note for call in calls for note in call.notes)
        drop_reasons = frozenset(call.drop_reason for call in calls if call.drop_reason)
        return RolloutSummary(
            location=location,
            rollout_id=rollout.rollout_id,
            attempt_id=rollout.attempt_id,
            era=era,
            group_id=self._intern(rollout.group_id),
            finished_at=rollout.finished_at,
            mode=sys.intern(mode),
            reward=reward,
            scores=tuple((sys.intern(name), value) for name, value in rollout.scores.items()),
            calls=len(calls),
            longest_prompt=max(map(_asked_tokens, calls), default=0),
            outcomes=self._intern(outcomes),
            notes=self._intern(notes),
            drop_reasons=self._intern(drop_reasons),
            has_died=rollout.reward is None and rollout.ending is None,
        )

    def _set_lowest_rewards(self) -> None:
        in_groups = [summary for summary in self.summaries if summary.is_in_group]
        earned = [summary.reward for summary in in_groups if summary.above_lowest is None]
        lowest = as_trained.lowest_reward(earned)
        for summary in in_groups:
            if summary.above_lowest is not None:
                summary.reward = summary.above_lowest + lowest

    def _set_advantages(self) -> None:
        for group in groups_of(summary for summary in self.summaries if summary.is_in_group):
            # Each store has the trainer's record of its own rollouts.
            stores = {summary.location.store for summary in group}
            by_store = {store: self._rules[store].advantages(group) for store in stores}
            for index, summary in enumerate(group):
                summary.advantage = by_store[summary.location.store][index]

    def _intern(self, value: T) -> T:
        """Keep one object for equal values, which halves the memory of a large step."""
        interned: T = self._interned.setdefault(value, value)
        return interned


def read_step(stores: Stores, key: StepKey) -> StepRollouts:
    return StepRollouts(stores, key).read_now(stores.locations(key))


def read_some(stores: Stores, key: StepKey, locations: Sequence[RolloutLocation]) -> StepRollouts:
    """Summarise some rollouts of a step. The others are read only if they could change these."""
    step = StepRollouts(stores, key).read_now(locations)
    whole_step = stores.locations(key)
    if len(locations) == len(whole_step) or step.is_self_contained():
        return step
    if not step.awaits_lowest_reward():
        models = {model for browser in stores.browsers for model in browser.called_models(key)}
        if is_one_model(models):
            return step
    return step.read_now(whole_step)


def _asked_tokens(call: Call) -> int:
    return call.prompt_tokens_original or call.prompt_tokens or 0


def _identity(summary: RolloutSummary) -> tuple[object, ...]:
    """Equal for a rollout in a store and the same rollout in a copy of that store."""
    return summary.rollout_id, summary.attempt_id, summary.group_id, summary.finished_at


def _once_each(summaries: Iterator[RolloutSummary | None]) -> list[RolloutSummary]:
    first: dict[object, RolloutSummary] = {}
    for summary in filter(None, summaries):
        first.setdefault(_identity(summary), summary)
    return list(first.values())


def _figures(summaries: Sequence[RolloutSummary]) -> Figures | None:
    if not summaries:
        return None
    rewards = counted_rewards(summaries)
    rewards_by_group = [counted_rewards(group) for group in groups_of(summaries)]
    scores = as_trained.score_means(
        dict(each.scores) for each in summaries if not each.is_failed_try
    )
    untrained: Counter[str] = Counter()
    for summary in summaries:
        untrained.update(dict(summary.untrained))
    return Figures(
        rollouts=len(summaries),
        cancelled=sum(summary.reason == "cancelled" for summary in summaries),
        dropped=sum(summary.is_drop for summary in summaries),
        truncated=sum(summary.is_truncated for summary in summaries),
        rewarded=len(rewards),
        reward=statistics.fmean(rewards) if rewards else None,
        lowest=min(rewards, default=None),
        highest=max(rewards, default=None),
        scores={name.removeprefix("scores/"): mean for name, mean in scores.items()},
        groups=sum(map(bool, rewards_by_group)),
        equal_groups=sum(map(are_all_equal, rewards_by_group)),
        ledger=Ledger(
            sampled=sum(summary.sampled for summary in summaries),
            trained=sum(summary.trained for summary in summaries),
            untrained=untrained,
        ),
    )
