"""Where the lines and bars of a chart go, in the units of its SVG. parts.html draws them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from rollfit.review.display import words

_MOST_DOTS = 80
_MOST_HOVER_AREAS = 1000  # more would be narrower than a pixel
_MOST_X_TICKS = 10

_Point = tuple[float, float]


class ChartColumn(NamedTuple):
    """One place along the horizontal axis, such as a step or a turn."""

    tick: str  # its label on the axis
    name: str  # shown with its values, when the pointer is over it
    link: str | None = None


class ChartSeries(NamedTuple):
    name: str
    tone: str  # a class of style.css, which gives its colour
    values: Sequence[float | None]  # one for each column. None is a gap.
    # Bars are stacked on the bars before them. A band reaches down to the series before it.
    shape: Literal["line", "bars", "band"] = "line"
    spans_gaps: bool = False  # as the line of validation does, which only some steps have


class ChartPath(NamedTuple):
    series: ChartSeries
    outline: str  # for an SVG path
    dots: Sequence[_Point] = ()


class Chart:
    left, top = 54, 10  # of the plot, inside its labels

    def __init__(
        self,
        title: str,
        columns: Sequence[ChartColumn],
        series: Sequence[ChartSeries],
        *,
        label: Callable[[float], str] = words.rounded,
        least_top: float | None = None,
        most_top: float = math.inf,
        limits: Mapping[str, int] | None = None,
        size: tuple[int, int] = (600, 190),
    ) -> None:
        """The scale fits the values, unless it is bounded.

        With `least_top`, it begins at 0 and reaches at least that far. It does not grow for values
        above `most_top`, which are drawn at its upper edge. `limits` are named horizontal lines.
        """
        self.title = title
        self.width, self.height = size
        self.right, self.bottom = self.width - 8, self.height - 22
        self.series = [each for each in series if any(value is not None for value in each.values)]
        self.column_width = (self.right - self.left) / max(len(columns), 1)
        self._columns = columns
        self._label = label
        self._limits = limits or {}

        values = self._drawn_values()
        if least_top is not None:
            values += [0, least_top]
        highest = min(max(values, default=1), most_top)
        self._ticks = _round_ticks(min(values, default=0), highest)

    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self._y(tick), self._label(tick)) for tick in self._ticks]

    def x_ticks(self) -> list[tuple[float, str]]:
        every = round(_round_step(max(len(self._columns) / _MOST_X_TICKS, 1)))
        ticks = [(self._x(index), column.tick) for index, column in enumerate(self._columns)]
        return ticks[::every]

    def limit_lines(self) -> list[tuple[float, str]]:
        """The height and the label of each limit that is on the scale."""
        return [
            (self._y(value), f"{name} {self._label(value)}")
            for name, value in self._limits.items()
            if value <= self._ticks[-1]
        ]

    def paths(self) -> list[ChartPath]:
        """In the order of drawing, so that the first series lies on top."""
        paths = []
        floors = [0.0] * len(self._columns)
        for index, series in enumerate(self.series):
            if series.shape == "bars":
                paths.append(self._bars(series, floors))
            elif series.shape == "band":
                paths.append(self._band(series, self.series[index - 1]))
            else:
                paths.append(self._line(series))
        return paths[::-1]

    def hover_areas(self) -> Iterator[tuple[float, str | None, str]]:
        """Each column's left edge, its link, and its values in words."""
        if len(self._columns) > _MOST_HOVER_AREAS:
            return
        for index, column in enumerate(self._columns):
            lines = [column.name]
            for series in self.series:
                if (value := series.values[index]) is not None:
                    lines.append(f"{series.name}: {self._label(value)}")
            edge = round(self.left + index * self.column_width, 2)
            yield edge, column.link, "\n".join(lines)

    def _drawn_values(self) -> list[float]:
        """Every value, and the height of each stack of bars."""
        values = [value for each in self.series for value in each.values if value is not None]
        stacked = [each.values for each in self.series if each.shape == "bars"]
        return values + [sum(filter(None, stack)) for stack in zip(*stacked, strict=True)]

    def _x(self, index: int) -> float:
        return round(self.left + (index + 0.5) * self.column_width, 2)

    def _y(self, value: float) -> float:
        low, high = self._ticks[0], self._ticks[-1]
        share = (min(value, high) - low) / (high - low)
        return round(self.bottom - share * (self.bottom - self.top), 1)

    def _points(self, series: ChartSeries) -> list[_Point | None]:
        return [
            None if value is None else (self._x(index), self._y(value))
            for index, value in enumerate(series.values)
        ]

    def _line(self, series: ChartSeries) -> ChartPath:
        points = self._points(series)
        if series.spans_gaps:
            points = [point for point in points if point]
        stretches = [list(filter(None, run)) for is_known, run in groupby(points, bool) if is_known]
        has_room = sum(map(len, stretches)) <= _MOST_DOTS
        # A point between two gaps has no line, so it always gets a dot.
        dotted = [stretch for stretch in stretches if has_room or len(stretch) == 1]
        dots = [point for stretch in dotted for point in stretch]
        return ChartPath(series, "".join(map(_through, stretches)), dots)

    def _band(self, series: ChartSeries, below: ChartSeries) -> ChartPath:
        there_and_back = self._points(series) + self._points(below)[::-1]
        return ChartPath(series, _through([point for point in there_and_back if point]))

    def _bars(self, series: ChartSeries, floors: list[float]) -> ChartPath:
        """Each bar stands on its column's floor, and raises that floor for the next series."""
        width = self.column_width
        if width > 4:  # there is room for a gap
            width = min(width * 0.8, 40)
        bars = []
        for index, value in enumerate(series.values):
            if value:
                left = self._x(index) - width / 2
                foot, head = self._y(floors[index]), self._y(floors[index] + value)
                bars.append(f"M{left:.2f} {foot}V{head}h{width:.2f}V{foot}z")
                floors[index] += value
        return ChartPath(series, "".join(bars))


def sparkline(values: Sequence[float | None], low: float, high: float) -> str:
    """An SVG path through the values, 120 wide and 18 high, which spans their gaps."""
    points = [
        (
            round(120 * index / max(len(values) - 1, 1), 1),
            round(18 * (high - value) / (high - low), 1) if high > low else 9,
        )
        for index, value in enumerate(values)
        if value is not None
    ]
    return _through(points) + ("m-1 0h2" if len(points) == 1 else "")  # a lone one is a dash


def _through(points: Sequence[_Point]) -> str:
    return "M" + "L".join(f"{x} {y}" for x, y in points)


def _round_ticks(low: float, high: float) -> list[float]:
    """About five round numbers that enclose both: for 0.12 and 0.48, they are 0.1 to 0.5."""
    margin = max(abs(low), abs(high)) * 1e-3 or 1e-3
    if high - low < margin:  # equal values still need a scale
        low, high = low - 100 * margin, high + 100 * margin
    step = _round_step(max((high - low) / 5, 1e-300))
    first, last = math.floor(low / step), math.ceil(high / step)
    return [index * step for index in range(first, last + 1)]


def _round_step(least: float) -> float:
    """The smallest of 1, 2 and 5, times a power of ten, that is at least `least`."""
    magnitude = 10.0 ** math.floor(math.log10(least))
    return next(magnitude * factor for factor in (1, 2, 5, 10, 20) if magnitude * factor >= least)
