"""Where a history is cut, chosen so that later turns get the same cut with no stored state.

The history is replayed exchange by exchange, and cut down to the low mark each time it passes the
high mark. A cut depends only on the exchanges up to it, so a longer history replays the same cuts
and differs only at its end. All sizes are estimates; `fit` counts the result exactly.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from rollfit.fitting.texts import FLOOR, level


class Exchange(NamedTuple):
    size: float
    instructions: float  # the part that stays when the exchange is removed
    saving: float  # from replacing its tool results by the marker
    has_user: bool


class Plan(NamedTuple):
    """The cut made at exchange `step`. Later exchanges follow it unchanged."""

    step: int = -1
    start: int = 0  # exchanges before it are removed, except for `pinned`
    replaced: int = 0  # exchanges from `start` on that lose their tool results
    pinned: int = -1  # the exchange with the latest user message
    excess: float = 0  # tokens still to come out of the texts of exchanges `pinned` and `step`


def low_mark(high: float, fixed: float) -> float:
    """Two thirds of the high mark, or halfway up from what cannot be cut, if that is more."""
    return max(high * 2 / 3, (high + fixed) / 2)


class Replay:
    def __init__(
        self, exchanges: Sequence[Exchange], text_sizes: Callable[[int], list[int]], scale: float
    ) -> None:
        """`text_sizes(i)` measures the texts of exchange i, in units of `scale`."""
        self._exchanges, self._text_sizes, self._scale = exchanges, text_sizes, scale
        # Cached: a pinned exchange may be asked about at every step.
        self._cuttable = cache(lambda i: sum(max(0, size - FLOOR) for size in text_sizes(i)))
        self._sizes = [0.0, *accumulate(exchange.size for exchange in exchanges)]
        self._stays = [0.0, *accumulate(exchange.instructions for exchange in exchanges)]
        self._savings = [0.0, *accumulate(exchange.saving for exchange in exchanges)]

    def plan(self, opening: float, high: float, *, force: bool) -> Plan:
        """The last cut of the replay. With `force`, the latest exchange always makes one."""
        plan, size, pinned = Plan(), opening, -1
        last = len(self._exchanges) - 1
        for step, exchange in enumerate(self._exchanges):
            size += exchange.size
            pinned = step if exchange.has_user else pinned
            if size > high or (force and step == last):
                plan, size = self._cut(step, pinned, opening, high)
        return plan

    def _cut(self, step: int, pinned: int, opening: float, high: float) -> tuple[Plan, float]:
        def size(start: int, replaced: int) -> float:
            total = opening + self._stays[start] + self._sizes[step + 1] - self._sizes[start]
            if 0 <= pinned < start:
                total += self._exchanges[pinned].size - self._exchanges[pinned].instructions
            return total - (self._savings[start + replaced] - self._savings[start])

        def half(start: int) -> int:
            return (step + 1 - start) // 2

        # A cut lands on the low mark on average, rather than always below it.
        low = min(high, low_mark(high, opening) + min(self._exchanges[step].size, high / 16) / 2)
        start = bisect_left(range(step), True, key=lambda s: size(s, half(s)) <= low)
        replaced = bisect_left(range(half(start)), True, key=lambda r: size(start, r) <= low)
        total = size(start, replaced)
        if total <= high:
            return Plan(step, start, replaced, pinned), total
        excess = min(total - low, self._scale * sum(map(self._cuttable, {pinned, step} - {-1})))
        return Plan(step, start, replaced, pinned, (total - low) / self._scale), total - excess

    def cap(self, plan: Plan) -> int | None:
        """The cap on each text of the plan's exchanges `pinned` and `step`, if they need one."""
        if not plan.excess:
            return None
        kept = {plan.pinned, plan.step} - {-1}
        return level([size for index in kept for size in self._text_sizes(index)], plan.excess)
