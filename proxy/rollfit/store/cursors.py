"""List rows a page at a time, in ways in which a garbled tree cannot hide one in silence."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rollfit.store.damage import DamageError

PAGE = 200

Listing = Callable[[sqlite3.Connection, int], list[int]]  # the cursors that follow one


def of_calls(db: sqlite3.Connection, after: int, rollout_id: str | None) -> list[int]:
    if rollout_id is None:
        return _page(db, "calls", after)
    # Without NOTNULL, some versions of SQLite would not use the index.
    return _page(db, "calls", after, "rollout_id = ? AND rollout_id NOTNULL", rollout_id)


def of_rollouts(
    db: sqlite3.Connection, after: int, step: int | None, rollout_ids: Sequence[str] = ()
) -> list[int]:
    """Given `rollout_ids`, those of any step."""
    if rollout_ids:
        among = f"rollout_id IN ({', '.join('?' * len(rollout_ids))})"
        return _page(db, "rollouts INDEXED BY rollouts_by_attempt", after, among, *rollout_ids)
    if step is None:
        return _page(db, "rollouts", after)
    page = _page(db, "rollouts", after, "step = ?", step)
    # An index has no checksum. A step's rows lie close together, so the table can confirm them.
    start = max(after, page[0] - PAGE) if page else after
    end = page[-1] if page else after
    if len(page) < PAGE:
        end = min(end + PAGE, 2**63 - 1)
    if page != _page(db, "rollouts", start, "seq <= ? AND +step = ?", end, step):
        raise DamageError("the index of steps differs from the table")
    return page


def ascending(rows: Iterable[Sequence[Any]], after: int = 0) -> list[int]:
    found = []
    for (seq,) in rows:
        if not isinstance(seq, int) or seq <= after:
            raise DamageError("rows are out of order")
        found.append(after := seq)
    return found


def _page(
    db: sqlite3.Connection, table: str, after: int, condition: str = "1", *arguments: object
) -> list[int]:
    query = f"SELECT seq FROM {table} WHERE seq > ? AND {condition} ORDER BY seq LIMIT {PAGE}"
    return ascending(db.execute(query, (after, *arguments)), after)
