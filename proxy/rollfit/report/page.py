"""The report as one HTML file, with no script and nothing to fetch."""

import jinja2

from rollfit import __version__
from rollfit.report.chart import Chart
from rollfit.report.summary import Summary
from rollfit.report.tables import scope, show, tables


def render(summary: Summary) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rollfit.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["show"] = show
    chart = None
    if summary.turns:
        chart = Chart(summary)
    return environment.get_template("page.html").render(
        summary=summary,
        scope=scope(summary),
        tables=tables(summary),
        chart=chart,
        version=__version__,
    )
