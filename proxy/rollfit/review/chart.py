"""Where the marks of a chart over steps go. chart.html draws them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from rollfit.review import words
from rollfit.review.figures import Figures, StepFigures
from rollfit.store.browser import StepKey

_MOST_DOTS = 80
_MOST_TARGETS = 1000  # for the pointer; more would be narrower than a pixel
_MOST_TICKS = 10
_REASON_TONES = 6  # that the style sheets have


class Series(NamedTuple):
    name: str
    tone: str  # a class
    values: Sequence[float | None]  # one for each step
    spans_gaps: bool = False  # as validation does, which only some steps have


class Mark(NamedTuple):
    tone: str
    path: str
    dots: list[tuple[float, float]]


class Chart:
    width, height = 600, 190
    left, right, top, bottom = 54, 592, 10, 168

    def __init__(
        self,
        title: str,
        keys: Sequence[StepKey],
        series: Sequence[Series],
        *,
        label: Callable[[float], str] = words.rounded,
        is_stacked: bool = False,
        least_top: float | None = None,
    ) -> None:
        """With `least_top`, the scale begins at 0 and reaches at least that."""
        self.title = title
        self.keys = keys
        self.series = [each for each in series if any(value is not None for value in each.values)]
        self.is_stacked = is_stacked
        self.slot = (self.right - self.left) / max(len(keys), 1)
        self._label = label
        values = [value for each in self.series for value in each.values if value is not None]
        if is_stacked:
            columns = zip(*(each.values for each in self.series), strict=True)
            values = [sum(filter(None, column)) for column in columns]
        if least_top is not None:
            values += [0, least_top]
        self._ticks = _round_ticks(min(values, default=0), max(values, default=1))

    def x(self, index: int) -> float:
        return round(self.left + (index + 0.5) * self.slot, 2)

    def y(self, value: float) -> float:
        low, high = self._ticks[0], self._ticks[-1]
        return round(self.bottom - (value - low) / (high - low) * (self.bottom - self.top), 1)

    def value_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(tick), self._label(tick)) for tick in self._ticks]

    def step_ticks(self) -> list[tuple[float, str]]:
        every = round(_round_step(max(len(self.keys) / _MOST_TICKS, 1)))
        steps = [(self.x(index), key.step) for index, key in enumerate(self.keys)][::every]
        return [(x, "none" if step is None else str(step)) for x, step in steps]

    def marks(self) -> list[Mark]:
        if self.is_stacked:
            return list(self._bars())
        return list(map(self._line, reversed(self.series)))

    def targets(self) -> Iterator[tuple[float, StepKey, str]]:
        """Each step's left edge, and its values in words."""
        if len(self.keys) > _MOST_TARGETS:
            return
        for index, key in enumerate(self.keys):
            values = [(each.name, each.values[index]) for each in self.series]
            said = [f"{name}: {self._label(value)}" for name, value in values if value is not None]
            edge = round(self.left + index * self.slot, 2)
            yield edge, key, "\n".join([words.step_name(key), *said])

    def _line(self, series: Series) -> Mark:
        points = [
            None if value is None else (self.x(index), self.y(value))
            for index, value in enumerate(series.values)
        ]
        runs = [list(filter(None, points))]
        if not series.spans_gaps:
            runs = [list(filter(None, run)) for is_known, run in groupby(points, bool) if is_known]
        path = "".join("M" + "L".join(f"{x} {y}" for x, y in run) for run in runs)
        has_room = sum(map(len, runs)) <= _MOST_DOTS
        dots = [point for run in runs if has_room or len(run) == 1 for point in run]
        return Mark(series.tone, path, dots)

    def _bars(self) -> Iterator[Mark]:
        width = round(min(self.slot * 0.8, 40) if self.slot > 4 else self.slot, 2)
        floors = [0.0] * len(self.keys)
        for series in self.series:
            bars = []
            for index, value in enumerate(series.values):
                if value:
                    x, floor = round(self.x(index) - width / 2, 2), floors[index]
                    bars.append(f"M{x} {self.y(floor)}V{self.y(floor + value)}")
                    bars.append(f"h{width}V{self.y(floor)}z")
                    floors[index] += value
            yield Mark(series.tone, "".join(bars), [])


def charts(
    keys: Sequence[StepKey],
    figures: Mapping[StepKey, StepFigures],
    as_finished: Mapping[StepKey, float | None],
) -> dict[str, Chart]:
    """A step that `figures` lacks is a gap, but for its reward in `as_finished`."""

    def column(mode: str) -> list[Figures | None]:
        return [figures[key].of(mode) if key in figures else None for key in keys]

    train, val = column("train"), column("val")

    def both(name: str) -> list[Series]:
        return [
            Series("training", "train", [each and getattr(each, name) for each in train]),
            Series("validation", "val", [each and getattr(each, name) for each in val], True),
        ]

    unread = [None if key in figures else as_finished.get(key) for key in keys]
    rewards = [*both("reward"), Series("as finished, in steps not yet read", "unread", unread)]
    drops, cuts, ledger = both("drop_rate"), both("truncation"), _ledger(train)
    return {
        "reward": Chart("Mean reward", keys, rewards),
        "drops": Chart("Drop rate", keys, drops, label=words.share, least_top=0.04),
        "cuts": Chart(
            "Rollouts with a truncated call", keys, cuts, label=words.share, least_top=0.04
        ),
        "ledger": Chart(
            "Token ledger of training", keys, ledger, label=_tokens, is_stacked=True, least_top=4
        ),
    }


def reason_tone(rank: int) -> str:
    return f"reason-{min(rank, _REASON_TONES - 1)}"


def _ledger(steps: Sequence[Figures | None]) -> list[Series]:
    ledgers = [each.ledger if each else None for each in steps]
    reasons = sorted({reason for ledger in ledgers if ledger for reason in ledger.untrained})
    series = [Series("trained", "trained", [each.trained if each else None for each in ledgers])]
    for rank, reason in enumerate(reasons):
        tokens = [each.untrained[reason] if each else None for each in ledgers]
        series.append(Series(reason, reason_tone(rank), tokens))
    return series


def _tokens(count: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.4g}{letter}"
    return f"{count:g}"


def _round_ticks(low: float, high: float) -> list[float]:
    margin = max(abs(low), abs(high)) * 1e-3 or 1e-3
    if high - low < margin:
        low, high = low - 100 * margin, high + 100 * margin
    step = _round_step(max((high - low) / 5, 1e-300))
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _round_step(least: float) -> float:
    """The first of 1, 2 and 5, times a power of ten, that is at least `least`."""
    magnitude = 10.0 ** math.floor(math.log10(least))
    return next(magnitude * factor for factor in (1, 2, 5, 10, 20) if magnitude * factor >= least)
