"""Shorter versions of a conversation, in the order in which `fit` should try them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rollfit.core.record import Cut
from rollfit.core.wire import Json
from rollfit.fitting import texts
from rollfit.fitting.exchanges import INSTRUCTION_ROLES, RESULT_ROLES, split
from rollfit.fitting.replay import Exchange, Plan, Replay, low_mark
from rollfit.fitting.texts import FLOOR, OMITTED, Measure

# What each further try multiplies the high mark by, when an estimate proves too low. The last
# leaves the least that the rules allow.
_SQUEEZES = (1.0, 0.85, 0.6, 0.35, 0.0)
_USUAL_OVERHEAD = 8


class Trimmed(NamedTuple):
    """The messages that stay, by their position in the request."""

    kept: dict[int, Json]
    task_cut: bool = False

    def describe(self, asked: list[Json]) -> Cut:
        removed: list[tuple[int, int]] = []
        replaced: list[int] = []
        shortened: list[int] = []
        expected = 0
        for position, message in self.kept.items():
            if position > expected:
                removed.append((expected, position))
            expected = position + 1
            if message is not asked[position]:
                (replaced if message.get("content") is OMITTED else shortened).append(position)
        return Cut(removed=removed, replaced=replaced, shortened=shortened)


def coarse(ratio: float) -> float:
    """Round up to a power of 1.15, so that a ratio which drifts from turn to turn stays put."""
    return float(1.15 ** math.ceil(math.log(max(ratio, 0.01) / 1.03, 1.15)))


def cap_observations(messages: list[Json], cap: int, measure: Measure) -> list[Json]:
    def capped(message: Json) -> Json:
        if message.get("role") not in RESULT_ROLES or texts.size(message, measure) <= cap:
            return message
        sizes = [measure(text) for text in texts.texts(message)]
        return _capped(message, texts.level(sizes, sum(sizes) - cap), measure)

    return [capped(message) for message in messages]


def _capped(message: Json, cap: int, measure: Measure) -> Json:
    if message.get("role") in INSTRUCTION_ROLES:
        return message
    return texts.rewrite(message, lambda text: texts.shorten(text, cap, measure))


class Trimmer:
    def __init__(self, messages: list[Json], measure: Measure) -> None:
        self._messages, self._measure = messages, measure
        self._sizes = [texts.size(message, measure) for message in messages]
        self._marker = measure(OMITTED)
        self.opening, self.exchanges = split(messages)

    def calibrate(self, opening: int | None, first: int | None, whole: int | None) -> None:
        """Learn the template's overhead from exact counts, where they could be had.

        They are of the opening, of the opening with the first exchange, and of the whole. The
        first two are the same on every turn, which keeps the estimates, and so the cuts, stable.
        """
        overhead = _USUAL_OVERHEAD
        if opening and first:
            around = first - opening - self._total(self.exchanges[0], 0)
            overhead = min(max(math.ceil(around / len(self.exchanges[0])), 1), 64)
        self.opening_size = opening or self._total(self.opening, overhead)
        history = self._total(range(len(self.opening), len(self._messages)), overhead)
        # Some templates leave out old reasoning or tool calls, and media has no text to measure.
        scale = coarse((whole - opening) / history) if whole and opening and history else 1.0
        weighed = [self._weigh(exchange, overhead, scale) for exchange in self.exchanges]
        self._replay = Replay(weighed, lambda i: self._text_sizes(self.exchanges[i]), scale)

    def candidates(self, high: int, *, cut_task: bool) -> Iterator[Trimmed]:
        """The stable cut first, then ever deeper ones."""
        previous = None
        for squeeze, force in [(1.0, False), *((squeeze, True) for squeeze in _SQUEEZES)]:
            kept = {position: self._messages[position] for position in self.opening}
            size: float = self.opening_size
            task_cut = False
            if cut_task:
                shorter, size = self._cut_task(high * squeeze)
                kept, task_cut = shorter, shorter != kept
            plan = self._replay.plan(size, high * squeeze, force=force)
            candidate = Trimmed(kept | self._apply(plan), task_cut)
            if candidate != previous:
                yield candidate
            previous = candidate

    def _total(self, positions: range, overhead: int) -> int:
        return sum(self._sizes[positions.start : positions.stop]) + overhead * len(positions)

    def _weigh(self, exchange: range, overhead: int, scale: float) -> Exchange:
        instructions = saving = 0
        has_user = False
        for position in exchange:
            role = self._messages[position].get("role")
            if role in RESULT_ROLES:
                saving += max(0, self._sizes[position] - self._marker)
            elif role in INSTRUCTION_ROLES:
                instructions += self._sizes[position] + overhead
            elif role == "user":
                has_user = True
        size = self._total(exchange, overhead)
        return Exchange(size * scale, instructions * scale, saving * scale, has_user)

    def _text_sizes(self, positions: range | list[int]) -> list[int]:
        messages = (self._messages[position] for position in positions)
        cuttable = (m for m in messages if m.get("role") not in INSTRUCTION_ROLES)
        return [self._measure(text) for message in cuttable for text in texts.texts(message)]

    def _apply(self, plan: Plan) -> dict[int, Json]:
        kept, cap = {}, self._replay.cap(plan)
        for index, exchange in enumerate(self.exchanges):
            removed = index < plan.start and index != plan.pinned
            for position in exchange:
                message = self._messages[position]
                role = message.get("role")
                if removed and role not in INSTRUCTION_ROLES:
                    continue
                if role in RESULT_ROLES and plan.start <= index < plan.start + plan.replaced:
                    if self._sizes[position] > self._marker:
                        message = {**message, "content": OMITTED}
                elif cap and index in (plan.pinned, plan.step):
                    message = _capped(message, cap, self._measure)
                kept[position] = message
        return kept

    def _cut_task(self, high: float) -> tuple[dict[int, Json], float]:
        """The opening cut to the low mark, from nothing but itself, and its estimated size."""
        positions = list(self.opening)
        sizes = self._text_sizes(positions)
        around = max(0, self.opening_size - sum(sizes))
        # A task may come as many messages, too many to keep even the ends of each.
        spare = [i for i in positions if self._messages[i].get("role") == "user"][1:-1]
        each = min(2 * _USUAL_OVERHEAD, around / max(1, len(positions)))
        target = low_mark(high, around - each * len(spare))
        least: float = around + sum(min(size, FLOOR) for size in sizes)
        gone = set()
        for position in spare:
            if least <= target:
                break
            least -= each + min(self._sizes[position], FLOOR)
            gone.add(position)
        positions = [position for position in positions if position not in gone]
        sizes, around = self._text_sizes(positions), around - int(each * len(gone))
        cap = texts.level(sizes, around + sum(sizes) - target)
        kept = {i: _capped(self._messages[i], cap, self._measure) for i in positions}
        return kept, around + sum(min(size, cap) for size in sizes)
