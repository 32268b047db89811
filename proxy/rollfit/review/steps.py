"""Read a step's rollouts into lines, with the verdicts and advantages of its batch."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Call
from rollfit.core.step import name_of
from rollfit.review import ruling, words
from rollfit.review.figures import StepFigures, figures_of
from rollfit.review.lines import Line, group_rewards, groups_of
from rollfit.review.ruling import NO_OTHERS, Others, Rules
from rollfit.review.stores import Place, Stores
from rollfit.store.browser import StepKey
from rollfit.training.samples.episodes import mode_of, read_episode
from rollfit.training.samples.groups import advantages
from rollfit.training.samples.ledger import ledger_of
from rollfit.training.samples.members import lowest_reward
from rollfit.training.samples.validation import validation_metrics

T = TypeVar("T")


class Step:
    """The lines of the rollouts that were last asked for. Only new ones are read."""

    def __init__(self, stores: Stores, key: StepKey) -> None:
        self._stores = stores
        self._key = key
        self.rules: list[Rules] = []  # by store
        self._read: dict[Place, Line] = {}
        self._shared: dict[Any, Any] = {}
        self._by_identity: dict[object, Line] = {}

    @property
    def lines(self) -> list[Line]:
        return list(self._by_identity.values())

    @property
    def progress(self) -> int:
        return len(self._read)

    def read(self, places: Sequence[Place]) -> Iterator[None]:
        """Yields after each rollout, so that its caller can do other work. `lines` changes last."""
        rules = [Rules(browser.training(self._key)) for browser in self._stores.browsers]
        if [each.training for each in rules] != [each.training for each in self.rules]:
            self.rules, self._read = rules, {}
        self._read = {place: self._read[place] for place in places if place in self._read}
        for place in places:
            if place not in self._read:
                self._read_one(place, NO_OTHERS)
                yield
        lines = _once_each([self._read[place] for place in places if place in self._read])
        others = ruling.others_by_cast([line.cast for line in lines if line.cast], self.named_model)
        for line in lines:
            if line.cast and others[line.cast] != line.others:
                self._read_one(line.place, others[line.cast])
                yield
        self._by_identity = {_identity(line): self._read[line.place] for line in lines}
        _set_lowest_rewards(self.lines)
        for group in groups_of(self.lines):
            self._set_advantages(group)

    @property
    def named_model(self) -> str | None:
        return next((each.options.model for each in self.rules if each.options.model), None)

    def read_now(self, places: Sequence[Place]) -> "Step":
        for _ in self.read(places):
            pass
        return self

    def line(self, place: Place) -> Line | None:
        """A rollout that a copy of its store has too may have the copy's line."""
        own = self._read.get(place)
        if own is None:
            return None
        return self._by_identity.get(_identity(own))

    def figures(self) -> StepFigures:
        return figures_of(self.lines)

    def _read_one(self, place: Place, others: Others) -> None:
        finished = self._stores.browsers[place.store].finished(place.cursor)
        if finished is None:
            return
        era, packed = finished
        line = self._line(place, era, packed)
        if line.mode == "train":
            line = self._as_trained(line, packed, others)
        elif line.mode == "val":
            line = _as_validated(line, packed)
        self._read[place] = line

    def _line(self, place: Place, era: int, packed: PackedRollout) -> Line:
        rollout = packed.rollout
        calls = [each.call for each in packed.calls]
        reward = rollout.reward
        if reward is not None and mode_of(packed) == "train":
            reward = sum(filter(None, rollout.turn_rewards), reward)
        drop_reasons = frozenset(call.drop_reason for call in calls if call.drop_reason)
        return Line(
            place=place,
            rollout_id=rollout.rollout_id,
            attempt_id=rollout.attempt_id,
            era=era,
            group_id=self._share(rollout.group_id),
            finished_at=rollout.finished_at,
            mode=sys.intern(mode_of(packed)),
            reward=reward,
            scores=tuple((sys.intern(name), value) for name, value in rollout.scores.items()),
            calls=len(calls),
            longest_prompt=max(map(_asked_tokens, calls), default=0),
            outcomes=self._share(frozenset(call.outcome for call in calls)),
            notes=self._share(frozenset(note for call in calls for note in call.notes)),
            drop_reasons=self._share(drop_reasons),
        )

    def _as_trained(self, line: Line, packed: PackedRollout, others: Others) -> Line:
        rules = self.rules[line.place.store]
        if not rules.is_taken(packed.rollout):
            return replace(line, is_taken=False, reason="not_taken")
        episode = read_episode(packed)
        member = rules.member(rules.standing(episode, others))
        ledger = ledger_of([member])
        cast = ruling.cast_of(episode)
        cast = cast._replace(roles=tuple(map(self._share, cast.roles)))
        return replace(
            line,
            reward=line.reward if member.reward is None else member.reward,
            cast=self._share(cast),
            others=others,
            is_in_group=member.reward is not None,
            above_lowest=member.reward if member.awaits_lowest else None,
            is_drop=member.dropped,
            is_truncated=any(call.outcome == "truncated" for call in member.calls),
            reason=member.reason,
            sampled=ledger.sampled,
            trained=ledger.trained,
            untrained=tuple((+ledger.untrained).items()),
        )

    def _set_advantages(self, group: Sequence[Line]) -> None:
        members = [line for line in group if line.is_in_group]
        if not members:
            return
        options = self.rules[members[0].place.store].options
        found = advantages(group_rewards(members), options.normalize_std)
        for line, advantage in zip(members, found, strict=True):
            line.advantage = advantage
            if (trainers := self.rules[line.place.store].training.advantages) is not None:
                line.advantage = trainers.get(name_of(line.rollout_id, line.attempt_id))

    def _share(self, value: T) -> T:
        """One object for equal values, which halves a large step's memory."""
        shared: T = self._shared.setdefault(value, value)
        return shared


def read_all(stores: Stores) -> tuple[dict[StepKey, StepFigures], list[str]]:
    """Each step's figures, and a sentence for each step whose rewards no batch could hold."""
    figures = {}
    failures = []
    for key in stores.steps():
        try:
            figures[key] = Step(stores, key).read_now(stores.places(key)).figures()
        except ConfigError as error:
            failures.append(words.no_figures(key, str(error)))
    return figures, failures


def read_some(stores: Stores, key: StepKey, places: Sequence[Place]) -> Step:
    """Lines for `places`, as the whole step would rule. That is read only if it has a say."""
    step = Step(stores, key).read_now(places)
    everywhere = stores.places(key)
    if len(places) == len(everywhere) or stands_alone(step):
        return step
    if not _awaits_lowest(step):
        models = {model for browser in stores.browsers for model in browser.called_models(key)}
        if ruling.is_one_model(models):
            return step
    return step.read_now(everywhere)


def stands_alone(step: Step) -> bool:
    """Whether no rollout that is unread could change these lines.

    None can if each has a reward, and was opened with a model and called no other.
    """
    casts = {line.cast for line in step.lines if line.cast}
    is_named = all(cast.opened_with and ruling.is_one_model(cast.models()) for cast in casts)
    return is_named and not _awaits_lowest(step)


def _awaits_lowest(step: Step) -> bool:
    return any(line.above_lowest is not None for line in step.lines)


def _asked_tokens(call: Call) -> int:
    return call.prompt_tokens_original or call.prompt_tokens or 0


def _set_lowest_rewards(lines: Sequence[Line]) -> None:
    earned = [line.reward for line in lines if line.is_in_group and line.above_lowest is None]
    lowest = lowest_reward(earned)
    for line in lines:
        if line.above_lowest is not None:
            line.reward = line.above_lowest + lowest


def _as_validated(line: Line, packed: PackedRollout) -> Line:
    rollout = replace(packed.rollout, calls=[each.call for each in packed.calls])
    metrics = validation_metrics([rollout])
    return replace(
        line,
        is_drop=bool(metrics["rollfit/val/dropped"]),
        is_truncated=bool(metrics["rollfit/val/truncated"]),
        sampled=sum(call.reply_tokens for call in rollout.calls),
    )


def _identity(line: Line) -> tuple[object, ...]:
    return line.rollout_id, line.attempt_id, line.group_id, line.finished_at


def _once_each(lines: Sequence[Line]) -> list[Line]:
    """As in a batch, a rollout that is in a store and in its copy counts once."""
    first: dict[object, Line] = {}
    for line in lines:
        first.setdefault(_identity(line), line)
    return list(first.values())
