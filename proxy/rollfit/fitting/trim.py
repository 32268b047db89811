"""Shorter versions of a conversation, in the order in which they should be tried."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rollfit.core.record import Cut
from rollfit.core.wire import Json
from rollfit.fitting.caps import cap_texts, cap_to_shed
from rollfit.fitting.estimates import Calibration, Estimates
from rollfit.fitting.exchanges import RESULT_ROLES, Outline
from rollfit.fitting.opening import KeptOpening, add_demonstrations, bare_opening, cut_opening
from rollfit.fitting.plan import Plan, Planner
from rollfit.fitting.texts import OMITTED, Measure


class _Try(NamedTuple):
    squeeze: float  # what the high mark is multiplied by
    force: bool  # cut at the latest exchange, even if the estimates see no need


# A later try is reached only when the exact count shows that the estimates were too low. Each
# costs a count, so they are few, and their steps widen: most misses are small.
_TRIES = (
    _Try(1.0, force=False),  # the stable cut
    _Try(1.0, force=True),  # the next cut, made early
    _Try(0.85, force=True),
    _Try(0.6, force=True),
    _Try(0.35, force=True),
    _Try(0.0, force=True),  # the least that the rules allow
)

# What an assistant message has beside its content, all of which goes with that.
_REPLY_FIELDS = (
    "tool_calls",
    "function_call",
    "reasoning",
    "reasoning_content",
    "refusal",
    "audio",
)


class Candidate(NamedTuple):
    """One version of a conversation."""

    kept: dict[int, Json]  # the messages that stay, by their position in the request
    task_cut: bool = False

    @classmethod
    def whole(cls, messages: list[Json]) -> "Candidate":
        return cls(dict(enumerate(messages)))

    @property
    def messages(self) -> list[Json]:
        return list(self.kept.values())

    def changes_any(self, positions: list[int], asked: list[Json]) -> bool:
        """Whether any of these messages was removed or shortened."""
        return any(self.kept.get(position) is not asked[position] for position in positions)

    def describe(self, asked: list[Json]) -> Cut:
        """How this differs from the messages that were asked, for the record."""
        removed: list[tuple[int, int]] = []
        replaced: list[int] = []
        shortened: list[int] = []
        expected = 0
        for position, message in self.kept.items():
            if position > expected:
                removed.append((expected, position))
            expected = position + 1

            if message is asked[position]:
                continue
            # By identity, since an agent's own text may equal the marker.
            if message.get("content") is OMITTED:
                replaced.append(position)
            else:
                shortened.append(position)
        return Cut(removed=removed, replaced=replaced, shortened=shortened)


class Trimmer:
    def __init__(self, outline: Outline, measure: Measure, calibration: Calibration) -> None:
        self._outline = outline
        self._measure = measure
        self._estimates = Estimates(outline, measure, calibration)
        self._opening = KeptOpening.whole(outline, self._estimates)
        sizes = [self._estimates.exchange_size(exchange) for exchange in outline.exchanges]
        self._planner = Planner(sizes, self._estimates.cuttable, from_person=outline.has_results)

    def history_cuts(self, high_mark: int) -> Iterator[Candidate]:
        """Versions with the whole task: the stable cut first, then ever deeper ones."""
        return self._candidates(high_mark, lambda _: self._opening)

    def demonstration_cuts(self, high_mark: int, bare_size: int | None) -> Iterator[Candidate]:
        """The same, with fewer demonstrations. `bare_size` counts the opening without any."""
        bare = self._bare_opening(bare_size)
        return self._candidates(
            high_mark,
            lambda mark: add_demonstrations(bare, self._outline, mark, self._estimates),
        )

    def task_cuts(self, high_mark: int, bare_size: int | None) -> Iterator[Candidate]:
        """The same, with no demonstrations, and the rest of the opening cut too."""
        bare = self._bare_opening(bare_size)
        return self._candidates(
            high_mark, lambda mark: cut_opening(bare, mark, self._estimates, self._measure)
        )

    def _bare_opening(self, size: int | None) -> KeptOpening:
        removed = sum(map(self._estimates.demonstration_size, self._outline.demonstrations))
        estimate = max(0, self._opening.size - removed)
        return KeptOpening(bare_opening(self._outline), size or estimate)

    def _candidates(
        self, high_mark: int, opening_for: Callable[[float], KeptOpening]
    ) -> Iterator[Candidate]:
        previous = None
        for squeeze, force in _TRIES:
            mark = high_mark * squeeze
            opening = opening_for(mark)
            plan = self._planner.plan(opening.size, mark, force=force)

            kept = opening.kept | self._history(plan)
            candidate = Candidate(kept, task_cut=opening.kept != self._opening.kept)
            if candidate != previous:
                yield candidate
            previous = candidate

    def _history(self, plan: Plan | None) -> dict[int, Json]:
        """The messages after the opening, as the plan leaves them, by position."""
        messages = self._outline.messages
        if plan is None:
            start = self._outline.opening.stop
            return dict(enumerate(messages[start:], start))

        kept: dict[int, Json] = {}
        cap = self._text_cap(plan)
        for index, exchange in enumerate(self._outline.exchanges):
            if index in plan.spared:
                kept.update(self._user_turns(exchange))
            if plan.removes(index):
                continue
            for position in exchange:
                message = messages[position]
                role = message.get("role")
                may_shorten = index in plan.protected and (role != "user" or plan.shortens_users)
                if role in RESULT_ROLES and index in plan.omit_results:
                    if self._estimates.saving_if_omitted(position) > 0:
                        message = message | {"content": OMITTED}
                elif cap is not None and may_shorten:
                    message = cap_texts(message, cap, self._measure)
                kept[position] = message
        return kept

    def _user_turns(self, exchange: range) -> Iterator[tuple[int, Json]]:
        """What stays of a removed exchange: its user messages, with the marker for a reply."""
        for position in self._outline.user_turns(exchange):
            message = self._outline.messages[position]
            if message.get("role") == "assistant":
                plain = {key: value for key, value in message.items() if key not in _REPLY_FIELDS}
                if plain != message or self._estimates.saving_if_omitted(position) > 0:
                    message = plain | {"content": OMITTED}
            yield position, message

    def _text_cap(self, plan: Plan) -> int | None:
        """The cap on each text of the plan's protected exchanges, if they need one."""
        if not plan.excess:
            return None
        sizes = []
        for index in plan.protected:
            sizes += self._estimates.exchange_text_sizes(index, plan.shortens_users)
        measured_excess = plan.excess / self._estimates.scale
        return cap_to_shed(sizes, measured_excess)
