"""Where the lines of the growth chart go. page.html draws them."""

import math
from collections.abc import Iterable

from rollfit.report.summary import Summary, TurnLengths

_INSET = 12  # from the axis's ends to the first and the last turn


class Chart:
    width, height = 1040, 300
    left, right, top, bottom = 56, 1020, 14, 262

    def __init__(self, summary: Summary) -> None:
        self.turns = summary.turns
        named = {"prompt cap": summary.budget.prompt_cap, "window": summary.budget.window}
        limits = {name: tokens for name, tokens in named.items() if tokens}

        # Scaled to the budget and to p90: a single giant prompt would flatten everything else.
        highest = max(turn.p90 for turn in self.turns) or 1
        if limits:
            binding = min(limits.values())
            highest = max(highest, binding)
            highest = min(highest, 4 * binding)
        token_step = _round_step(highest / 6)
        self.ceiling = token_step * (highest // token_step + 1)
        self.token_ticks = range(0, self.ceiling + 1, token_step)
        self.limits = {name: tokens for name, tokens in limits.items() if tokens <= self.ceiling}

        self.last = self.turns[-1].number
        turn_step = _round_step(self.last / 20)
        self.turn_ticks = sorted({1, *range(turn_step, self.last + 1, turn_step)})

    def x(self, turn: int) -> float:
        along = 0.5  # a single turn stands in the middle
        if self.last > 1:
            along = (turn - 1) / (self.last - 1)
        length = self.right - self.left - 2 * _INSET
        return round(self.left + _INSET + along * length, 1)

    def y(self, tokens: int) -> float:
        share = min(tokens / self.ceiling, 1)
        return round(self.bottom - share * (self.bottom - self.top), 1)

    def line(self, name: str) -> str:
        return self._points(self.turns, name)

    def band(self) -> str:
        """The outline of the area between the median and p90."""
        there = self._points(self.turns, "p90")
        back = self._points(reversed(self.turns), "median")
        return f"{there} {back}"

    def _points(self, turns: Iterable[TurnLengths], name: str) -> str:
        points = []
        for turn in turns:
            tokens = getattr(turn, name)
            if tokens is not None:
                points.append(f"{self.x(turn.number)},{self.y(tokens)}")
        return " ".join(points)


def _round_step(least: float) -> int:
    """The first of 1, 2, 5, 10, 20, 50 and so on that is at least `least`."""
    magnitude = int(10 ** math.floor(math.log10(max(least, 1))))
    steps = [magnitude * factor for factor in (1, 2, 5, 10)]
    return next(step for step in steps if step >= least)
