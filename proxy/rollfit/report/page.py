"""The report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence

from rollfit import __version__
from rollfit.report.chart import Chart
from rollfit.report.steps import Steps, step_charts, step_tables
from rollfit.report.summary import Summary
from rollfit.report.tables import scope, show, tables
from rollfit.review import templates


def render(summary: Summary, steps: Steps | None = None, losses: Sequence[str] = ()) -> str:
    steps = steps or {}
    environment = templates.environment("rollfit.report", "")
    environment.filters["show"] = show
    chart = None
    if summary.turns:
        chart = Chart(summary)
    return environment.get_template("page.html").render(
        summary=summary,
        scope=scope(summary),
        losses=losses,
        tables=step_tables(steps, summary.mode) | tables(summary),
        chart=chart,
        step_charts=step_charts(steps, summary.mode),
        version=__version__,
    )
