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
from rollfit.review.report.calls import CallStatistics, FailedRollout, call_statistics, once_each
from rollfit.store.browser import Browser, StepKey
from rollfit.store.reader import ANY_RUN, Run

_WIDEST_CELL = 48
_NOTE_WIDTH = 96


@dataclass(frozen=True)
class Report:
    statistics: CallStatistics
    steps: dict[StepKey, StepFigures] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # what is missing from it, and why

    def as_text(self) -> str:
        lines = sections.scope(self.statistics)
        if self.statistics.calls:
            lines.append(self._outcomes())
        elif not self.statistics.failures:
            return "\n".join(lines)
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


def read_report(stores: Stores, mode: Mode, run: Run = ANY_RUN) -> Report:
    keys = [key for key in stores.steps() if run in (ANY_RUN, key.run)]
    steps: dict[StepKey, StepFigures] = {}
    problems = [words.in_play(key, count) for key in keys if (count := stores.in_play(key))]

    def read_steps() -> Iterator[FailedRollout]:
        """Fills in `steps` on the way, so that only one step's rollouts are in memory."""
        for key in keys:
            try:
                step = read_step(stores, key)
            except ConfigError as error:  # such as for a reward that no batch could hold
                problems.append(words.no_figures(key, str(error)))
                continue
            steps[key] = step.figures()
            for summary in step.summaries:
                if summary.mode == mode and summary.is_taken and summary.failure:
                    yield FailedRollout(summary.rollout_id, summary.attempt_id, summary.failure)

    # A later rollout may have taken the id of a discarded one.
    calls = (
        call for browser in stores.browsers for call in _calls(browser, run) if not call.discarded
    )
    kept = once_each(calls) if len(stores.browsers) > 1 else calls
    statistics = call_statistics(kept, mode, read_steps())
    return Report(statistics, steps, stores.losses() + problems)


def _calls(browser: Browser, run: Run) -> Iterator[Call]:
    if run is ANY_RUN:
        yield from (call for _, call in browser.calls(ids=False))
        return
    for rollout_id, attempt_id in browser.attempts_in(run):
        for _, call in browser.calls(rollout_id, ids=False):
            if (call.attempt_id or "") == attempt_id:
                yield call
