"""A step's rollouts, each as one small line, and the figures that its batch would have."""

import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Call
from rollfit.review import ruling, words
from rollfit.review.ruling import NO_OTHERS, OPTIONS, Cast, Others
from rollfit.review.stores import Place, Stores
from rollfit.store.browser import StepKey
from rollfit.training.samples.episodes import mode_of, read_episode
from rollfit.training.samples.groups import advantages
from rollfit.training.samples.ledger import Ledger, ledger_of
from rollfit.training.samples.members import make_member
from rollfit.training.samples.metrics import score_means
from rollfit.training.samples.validation import validation_metrics

T = TypeVar("T")


class Line(Struct, kw_only=True, gc=False):
    place: Place
    rollout_id: str
    attempt_id: str | None
    era: int
    group_id: str | None
    finished_at: float
    mode: str
    reward: float | None  # with the turns' rewards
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
    is_in_group: bool = False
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


class Figures(NamedTuple):
    """Of a step's training rollouts, or of its validation."""

    rollouts: int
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
        return self.dropped / self.rollouts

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


class Step:
    """The lines of the rollouts that were last asked for. Only new ones are read."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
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
        self._read = {place: self._read[place] for place in places if place in self._read}
        for place in places:
            if place not in self._read:
                self._read_one(place, NO_OTHERS)
                yield
        lines = _once_each([self._read[place] for place in places if place in self._read])
        others = ruling.others_by_cast([line.cast for line in lines if line.cast])
        for line in lines:
            if line.cast and others[line.cast] != line.others:
                self._read_one(line.place, others[line.cast])
                yield
        self._by_identity = {_identity(line): self._read[line.place] for line in lines}
        for group in groups_of(self.lines):
            _set_advantages(group)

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
        training = [line for line in self.lines if line.mode == "train"]
        names = {(line.rollout_id, line.attempt_id, line.group_id) for line in training}
        validation = [line for line in self.lines if line.mode == "val"]
        return StepFigures(_figures(training), _figures(validation), len(training) - len(names))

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
            longest_prompt=max(map(asked_tokens, calls), default=0),
            outcomes=self._share(frozenset(call.outcome for call in calls)),
            notes=self._share(frozenset(note for call in calls for note in call.notes)),
            drop_reasons=self._share(drop_reasons),
        )

    def _as_trained(self, line: Line, packed: PackedRollout, others: Others) -> Line:
        episode = read_episode(packed)
        member = make_member(ruling.standing(episode, others))
        ledger = ledger_of([member])
        cast = ruling.cast_of(episode)
        cast = cast._replace(roles=tuple(map(self._share, cast.roles)))
        return replace(
            line,
            reward=line.reward if member.reward is None else member.reward,
            cast=self._share(cast),
            others=others,
            is_in_group=member.reward is not None,
            is_drop=member.dropped,
            is_truncated=any(call.outcome == "truncated" for call in member.calls),
            reason=member.reason,
            sampled=ledger.sampled,
            trained=ledger.trained,
            untrained=tuple((+ledger.untrained).items()),
        )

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
            figures[key] = Step(stores).read_now(stores.places(key)).figures()
        except ConfigError as error:
            failures.append(words.no_figures(key, str(error)))
    return figures, failures


def read_some(stores: Stores, key: StepKey, places: Sequence[Place]) -> Step:
    """Lines for `places`, as the whole step would rule. It is read only if it has two models."""
    step = Step(stores).read_now(places)
    everywhere = stores.places(key)
    if len(places) == len(everywhere) or names_its_policy(step):
        return step
    models = {model for browser in stores.browsers for model in browser.called_models(key)}
    if ruling.is_one_model(models):
        return step
    return step.read_now(everywhere)


def names_its_policy(step: Step) -> bool:
    """Whether each rollout was opened with a model and called no other, so no other has a say."""
    casts = {line.cast for line in step.lines if line.cast}
    return all(cast.opened_with and ruling.is_one_model(cast.models()) for cast in casts)


def groups_of(lines: Sequence[Line]) -> list[list[Line]]:
    """A rollout with no group is alone."""
    groups: dict[object, list[Line]] = {}
    for line in lines:
        name = line.place if line.group_id is None else (line.mode, line.group_id)
        groups.setdefault(name, []).append(line)
    return list(groups.values())


def group_rewards(group: Sequence[Line]) -> list[float]:
    return [line.reward for line in group if line.counts_in_mean and line.reward is not None]


def asked_tokens(call: Call) -> int:
    return call.prompt_tokens_original or call.prompt_tokens or 0


def _set_advantages(group: Sequence[Line]) -> None:
    members = [line for line in group if line.is_in_group]
    if members:
        found = advantages(group_rewards(members), OPTIONS.normalize_std)
        for line, advantage in zip(members, found, strict=True):
            line.advantage = advantage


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
