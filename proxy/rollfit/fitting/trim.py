"""Shorter versions of a conversation, in the order in which they should be tried."""

from collections.abc import Iterator
from typing import NamedTuple

from rollfit.core.record import Cut
from rollfit.core.wire import Json
from rollfit.fitting.caps import cap_texts, cap_to_shed
from rollfit.fitting.estimates import Calibration, Estimates
from rollfit.fitting.exchanges import INSTRUCTION_ROLES, RESULT_ROLES, Conversation
from rollfit.fitting.opening import Opening, cut_opening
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
    def __init__(
        self, conversation: Conversation, measure: Measure, calibration: Calibration
    ) -> None:
        self._conversation = conversation
        self._measure = measure
        self._estimates = Estimates(conversation, measure, calibration)
        self._opening = Opening.whole(conversation, self._estimates)
        sizes = [self._estimates.exchange_size(exchange) for exchange in conversation.exchanges]
        self._planner = Planner(sizes, self._estimates.cuttable)

    def history_cuts(self, high_mark: int) -> Iterator[Candidate]:
        """Versions with the whole task: the stable cut first, then ever deeper ones."""
        return self._candidates(high_mark, cut_task=False)

    def task_cuts(self, high_mark: int) -> Iterator[Candidate]:
        """The same, with the opening cut too."""
        return self._candidates(high_mark, cut_task=True)

    def _candidates(self, high_mark: int, *, cut_task: bool) -> Iterator[Candidate]:
        previous = None
        for squeeze, force in _TRIES:
            mark = high_mark * squeeze
            opening = self._opening
            if cut_task:
                opening = cut_opening(opening, mark, self._estimates, self._measure)
            plan = self._planner.plan(opening.size, mark, force=force)

            kept = opening.kept | self._history(plan)
            candidate = Candidate(kept, task_cut=opening.kept != self._opening.kept)
            if candidate != previous:
                yield candidate
            previous = candidate

    def _history(self, plan: Plan | None) -> dict[int, Json]:
        """The messages after the opening, as the plan leaves them, by position."""
        messages, opening, exchanges = self._conversation
        if plan is None:
            return dict(enumerate(messages[opening.stop :], opening.stop))

        kept = {}
        cap = self._text_cap(plan)
        for index, exchange in enumerate(exchanges):
            removed = plan.removes(index)
            for position in exchange:
                message = messages[position]
                role = message.get("role")
                if removed and role not in INSTRUCTION_ROLES:
                    continue
                if role in RESULT_ROLES and index in plan.omit_results:
                    if self._estimates.saving_if_omitted(position) > 0:
                        message = message | {"content": OMITTED}
                elif cap is not None and index in plan.protected:
                    message = cap_texts(message, cap, self._measure)
                kept[position] = message
        return kept

    def _text_cap(self, plan: Plan) -> int | None:
        """The cap on each text of the plan's protected exchanges, if they need one."""
        if not plan.excess:
            return None
        sizes = []
        for index in plan.protected:
            sizes += self._estimates.exchange_text_sizes(index)
        measured_excess = plan.excess / self._estimates.scale
        return cap_to_shed(sizes, measured_excess)
