"""The report as plain text."""

import textwrap

from rollfit.report.summary import Summary
from rollfit.report.tables import Table, scope, show, tables


def render(summary: Summary) -> str:
    lines = scope(summary)
    if summary.calls:
        parts = [f"{n:,} {name} ({n / summary.calls:.1%})" for name, n in summary.outcomes.items()]
        lines.append(f"{', '.join(parts)}. Tasks cut: {summary.tasks_cut:,}.")
        for table in tables(summary).values():
            lines += ["", table.title, *(f"  {line}".rstrip() for line in _table(table))]
    return "\n".join(lines)


def _table(table: Table) -> list[str]:
    notes = [
        line for note in table.notes for line in textwrap.wrap(note, 96, break_on_hyphens=False)
    ]
    if not table.rows:
        return [table.empty, *notes]
    rows = [table.columns, *([show(cell) for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if numeric else str.ljust for numeric in table.numeric]
    lines = [zip(pads, row, widths, strict=True) for row in rows]
    return ["  ".join(pad(text, width) for pad, text, width in line) for line in lines] + notes
