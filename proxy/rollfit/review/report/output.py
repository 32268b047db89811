"""Read stores into a report, and lay it out as plain text or as one HTML file."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from rollfit.core.errors import ConfigError
from rollfit.core.record import Call, Mode
from rollfit.review.display import words
from rollfit.review.display.html import template_environment
from rollfit.review.reading.steps import StepFigures, read_step
from rollfit.review.reading.stores import Stores
from rollfit.review.report import sections
from rollfit.review.report.calls import CallStatistics, call_statistics, once_each
from rollfit.store.browser import StepKey

_WIDEST_CELL = 48
_NOTE_WIDTH = 96


@dataclass(frozen=True)
class Report:
    statistics: CallStatistics
    steps: dict[StepKey, StepFigures] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # what is missing from it, and why

    def as_text(self) -> str:
        lines = sections.scope(self.statistics)
        if not self.statistics.calls:
            return "\n".join(lines)
        lines.append(self._outcomes())
        for table in sections.tables(self.statistics, self.steps).values():
            body = table.grid(_WIDEST_CELL) or [table.empty]
            for note in table.notes:
                body += textwrap.wrap(note, _NOTE_WIDTH, break_on_hyphens=False)
            lines += ["", table.title, *(f"  {line}" for line in body)]
        return "\n".join(lines)

    def as_page(self) -> str:
        """It has no script, and nothing to fetch."""
        template = template_environment("rollfit.review.report").get_template("page.html")
        return template.render(
            statistics=self.statistics,
            problems=self.problems,
            scope=sections.scope(self.statistics),
            tables=sections.tables(self.statistics, self.steps),
            run_charts=sections.run_charts(self.steps) if self.statistics.mode == "train" else {},
            growth_chart=sections.growth_chart(self.statistics),
        )

    def _outcomes(self) -> str:
        shares = [
            f"{calls:,} {outcome} ({words.share(calls / self.statistics.calls)})"
            for outcome, calls in self.statistics.outcomes.items()
        ]
        return f"{', '.join(shares)}. Tasks cut: {self.statistics.tasks_cut:,}."


def read_report(stores: Stores, mode: Mode) -> Report:
    calls = _kept_calls(stores)
    if len(stores.browsers) > 1:
        calls = once_each(calls)
    statistics = call_statistics(calls, mode)

    steps = {}
    failures = []
    for key in stores.steps():
        try:
            steps[key] = read_step(stores, key).figures()
        except ConfigError as error:  # such as for a reward that no batch could hold
            failures.append(words.no_figures(key, str(error)))
    return Report(statistics, steps, stores.losses() + failures)


def _kept_calls(stores: Stores) -> Iterator[Call]:
    """Without discarded calls, since a later rollout may have taken their rollout's id."""
    for browser in stores.browsers:
        for _, call in browser.calls(ids=False):
            if not call.discarded:
                yield call
