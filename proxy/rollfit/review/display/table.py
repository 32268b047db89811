"""A table that can be shown in the terminal, by `Table.grid`, or on a page, by parts.html.

A row maps the title of each column to its value:

    Table([{"Reason": "timeout", "Calls": 1200, "Share": share_cell(0.25)}]).grid()

    Reason   Calls  Share
    timeout  1,200    25%
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rollfit.review.display import words
from rollfit.telemetry.log import printable


class TableCell(NamedTuple):
    text: str
    is_number: bool = False
    aside: str = ""  # follows the text, and is fainter on a page

    # The terminal ignores the rest.
    link: str | None = None
    style: str = ""  # classes of style.css
    bar: float | None = None  # a share, which is also drawn


# None is an unknown number, and "" is a blank.
TableRow = Mapping[str, TableCell | str | int | None]


def share_cell(share: float | None) -> TableCell:
    return TableCell(words.share(share), is_number=True, bar=share)


def reward_cell(reward: float | None) -> TableCell:
    return TableCell(words.rounded(reward), is_number=True, style="strong")


class Table:
    def __init__(
        self,
        rows: Sequence[TableRow],
        *,
        title: str = "",
        empty: str = "",
        notes: Sequence[str] = (),
    ) -> None:
        """All rows have the same columns. A column that is blank in all of them is left out.

        `empty` is shown if there is no row.
        """
        self.title = title
        self.empty = empty
        self.notes = notes
        titles = rows[0] if rows else ()
        columns = {title: [_cell(row[title]) for row in rows] for title in titles}
        self.columns = {
            title: cells for title, cells in columns.items() if any(cell.text for cell in cells)
        }

    @property
    def rows(self) -> list[tuple[TableCell, ...]]:
        return list(zip(*self.columns.values(), strict=True))

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it has a number, and so is aligned to the right."""
        return [any(cell.is_number for cell in cells) for cells in self.columns.values()]

    def grid(self, widest_cell: int | None = None) -> list[str]:
        """The titles and the rows, as lines. A text longer than `widest_cell` loses its middle."""
        aligned = []
        for (title, cells), is_numeric in zip(self.columns.items(), self.numeric, strict=True):
            texts = [title, *(_plain_text(cell, widest_cell) for cell in cells)]
            width = max(map(len, texts))
            align = str.rjust if is_numeric else str.ljust
            aligned.append([align(text, width) for text in texts])
        return ["  ".join(texts).rstrip() for texts in zip(*aligned, strict=True)]


def _cell(value: TableCell | str | int | None) -> TableCell:
    if isinstance(value, TableCell):
        return value
    if isinstance(value, str):
        return TableCell(value)
    text = "-" if value is None else f"{value:,}"
    return TableCell(text, is_number=True, style="" if value else "faint")


def _plain_text(cell: TableCell, widest: int | None) -> str:
    """Ids and tool names come from agents, so their control characters are escaped."""
    text = printable(f"{cell.text} {cell.aside}" if cell.aside else cell.text)
    if widest is None or len(text) <= widest:
        return text
    half = widest // 2
    return f"{text[: half - 3]}...{text[-half:]}"
