"""What a search has found in all, in words, as a table and as charts."""

import math
from collections.abc import Callable

from rollfit.review.display import words
from rollfit.review.display.chart import Chart, ChartSeries
from rollfit.review.display.step_summary import step_column
from rollfit.review.display.table import Table, TableCell, TableRow, share_cell
from rollfit.review.reading.search import Findings, Search
from rollfit.store.browser import StepKey

_MOST_ROWS = 20  # for one run
_MODES = {"train": "Training", "val": "Validation"}

RunFindings = dict[StepKey, Findings]  # the earliest step first


def matches(search: Search) -> str:
    """Such as "3 of 128 rollouts match"."""
    verb = "matches" if search.matching == 1 else "match"
    return f"{search.matching:,} of {words.counted(search.searched, 'rollout')} {verb}"


def runs_that_match(search: Search) -> dict[str | None, RunFindings]:
    runs: dict[str | None, RunFindings] = {}
    for section, findings in reversed(search.sections.items()):
        if isinstance(section, StepKey):
            runs.setdefault(section.run, {})[section] = findings
    return {run: runs[run] for run in reversed(runs) if first_match(runs[run])}


def first_match(steps: RunFindings) -> StepKey | None:
    return next((key for key, findings in steps.items() if findings.matching), None)


def share_table(steps: RunFindings) -> Table:
    """In a long run, a row has several steps."""
    keys = list(steps)
    size = math.ceil(len(keys) / _MOST_ROWS)
    stretches = [keys[start : start + size] for start in range(0, len(keys), size)]
    return Table([_row({key: steps[key] for key in stretch}) for stretch in stretches])


def _row(steps: RunFindings) -> TableRow:
    ticks = [step_column(key).tick for key in steps]
    row: dict[str, TableCell | str] = {
        "Step": f"{ticks[0]} to {ticks[-1]}" if ticks[1:] else ticks[0]
    }
    for mode, title in _MODES.items():
        matching = sum(findings.tallies[mode, True].rollouts for findings in steps.values())
        others = sum(findings.tallies[mode, False].rollouts for findings in steps.values())
        row[title] = ""
        if total := matching + others:
            row[title] = share_cell(matching / total)._replace(aside=f"({matching:,}/{total:,})")
    return row


def search_charts(steps: RunFindings, link: Callable[[StepKey], str]) -> dict[str, Chart]:
    """A step that has not been searched to its end is a gap."""
    columns = [step_column(key, link(key)) for key in steps]

    def values(value_of: Callable[[Findings], float | None]) -> list[float | None]:
        return [value_of(findings) if findings.is_whole else None for findings in steps.values()]

    shares = [
        ChartSeries("training", "train", values(lambda each: each.share("train"))),
        ChartSeries("validation", "val", values(lambda each: each.share("val")), spans_gaps=True),
    ]
    with_text = values(lambda each: each.tallies["train", True].mean_reward)
    without = values(lambda each: each.tallies["train", False].mean_reward)
    rewards = [
        ChartSeries("those that match", "matching", with_text),
        ChartSeries("the others", "train", without),
    ]
    return {
        "share": Chart("Rollouts that match", columns, shares, label=words.share, least_top=0.04),
        "reward": Chart("Mean reward in training, as finished", columns, rewards),
    }
