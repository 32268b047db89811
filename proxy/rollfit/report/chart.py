"""Where the lines of the growth chart go. page.html draws them."""

import math
from collections.abc import Iterable

from rollfit.report.summary import Summary


class Chart:
    width, height = 1040, 300
    left, right, top, bottom = 56, 1020, 14, 262

    def __init__(self, summary: Summary) -> None:
        self.turns = summary.turns
        named = {"prompt cap": summary.budget.prompt_cap, "window": summary.budget.window}
        limits = {name: tokens for name, tokens in named.items() if tokens}
        binding = min(limits.values(), default=0)
        # Scaled to the budget and to p90: a single giant prompt would flatten everything else.
        highest = max(binding, *(turn.p90 for turn in self.turns), 1)
        highest = min(highest, 4 * binding or highest)
        step = _round_step(highest / 6)
        self.ceiling = step * (highest // step + 1)
        self.limits = {name: tokens for name, tokens in limits.items() if tokens <= self.ceiling}
        self.token_ticks = range(0, self.ceiling + 1, step)
        self.last = self.turns[-1].number
        step = _round_step(self.last / 20)
        self.turn_ticks = sorted({1, *range(step, self.last + 1, step)})

    def x(self, turn: int) -> float:
        along = (turn - 1) / (self.last - 1) if self.last > 1 else 0.5
        return round(self.left + 12 + along * (self.right - self.left - 24), 1)

    def y(self, tokens: int) -> float:
        return round(self.bottom - min(tokens / self.ceiling, 1) * (self.bottom - self.top), 1)

    def line(self, name: str) -> str:
        return self._points((turn.number, getattr(turn, name)) for turn in self.turns)

    def band(self) -> str:
        back = self._points((turn.number, turn.median) for turn in reversed(self.turns))
        return f"{self.line('p90')} {back}"

    def _points(self, points: Iterable[tuple[int, int | None]]) -> str:
        return " ".join(f"{self.x(turn)},{self.y(n)}" for turn, n in points if n is not None)


def _round_step(least: float) -> int:
    magnitude = int(10 ** math.floor(math.log10(max(least, 1))))
    return next(magnitude * n for n in (1, 2, 5, 10) if magnitude * n >= least)
