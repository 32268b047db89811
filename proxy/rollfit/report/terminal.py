"""The report as plain text."""

import textwrap

from rollfit.report.steps import Steps, step_tables
from rollfit.report.summary import Summary
from rollfit.report.tables import Table, scope, show, tables

_NOTE_WIDTH = 96


def render(summary: Summary, steps: Steps | None = None) -> str:
    lines = scope(summary)
    if summary.calls:
        lines.append(_outcomes(summary))
        for table in (step_tables(steps or {}, summary.mode) | tables(summary)).values():
            lines += ["", table.title]
            lines += [f"  {line}".rstrip() for line in _table(table)]
    return "\n".join(lines)


def _outcomes(summary: Summary) -> str:
    shares = []
    for outcome, calls in summary.outcomes.items():
        shares.append(f"{calls:,} {outcome} ({calls / summary.calls:.1%})")
    return f"{', '.join(shares)}. Tasks cut: {summary.tasks_cut:,}."


def _table(table: Table) -> list[str]:
    lines = _grid(table)
    for note in table.notes:
        lines += textwrap.wrap(note, _NOTE_WIDTH, break_on_hyphens=False)
    return lines


def _grid(table: Table) -> list[str]:
    if not table.rows:
        return [table.empty]
    columns = []
    for index, numeric in enumerate(table.numeric):
        texts = [table.columns[index]]
        texts += [show(row[index]) for row in table.rows]
        columns.append(_aligned(texts, numeric))
    return ["  ".join(line) for line in zip(*columns, strict=True)]


def _aligned(texts: list[str], numeric: bool) -> list[str]:
    width = max(map(len, texts))
    if numeric:
        return [text.rjust(width) for text in texts]
    return [text.ljust(width) for text in texts]
