"""A finished rollout as a row of the table `rollouts`, and back."""

import sqlite3
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from rollfit.core.record import Rollout, RolloutMode
from rollfit.store.damage import LOST, DamageError, checksum

_FIELDS = ("rollout_id", "attempt_id", "group_id", "step", "reward", "finished_at", "run")
_DETAILS = (
    *("mode", "model", "sampling", "scores", "turn_rewards", "metadata", "opened_at"),
    *("ending", "calls_before_outage"),
)
# The table's, in their order.
COLUMNS = (
    *("seq", "rollout_id", "attempt_id", "group_id", "step", "reward", "finished_at", "last_call"),
    *("era", "run", "discarded_at", "details", "calls", "lost_calls", "checksum"),
)
_CHECKED = [name for name in COLUMNS if name not in ("discarded_at", "checksum")]

# SQL for the store's present era, which schema.py explains.
ERA = "coalesce((SELECT CAST(value AS INTEGER) FROM state WHERE name = 'era'), 0)"


class RolloutRow(NamedTuple):
    rollout: Rollout  # with no calls
    era: int
    last_call: int  # its calls are those of its ids and era, up to this `seq`
    calls: int | None  # how many rows those are; format 1 did not count them
    lost_calls: int  # those that it had besides, and that have no marker of its own
    is_marker: bool


def insert(db: sqlite3.Connection, rollout: Rollout, era: int, lost_calls: int) -> None:
    """It takes the calls that have been recorded so far."""
    values = {name: getattr(rollout, name) for name in _FIELDS}
    values["attempt_id"] = rollout.attempt_id or ""
    values["era"] = era
    values["details"] = msgspec.json.encode({name: getattr(rollout, name) for name in _DETAILS})
    values["lost_calls"] = lost_calls
    inserted = db.execute(
        f"""INSERT INTO rollouts ({", ".join(values)}, last_call, calls)
        VALUES (:{", :".join(values)}, (SELECT coalesce(max(seq), 0) FROM calls), (
            SELECT count(*) FROM calls
            WHERE rollout_id = :rollout_id AND attempt_id = :attempt_id AND era = :era))""",
        values,
    )
    seal(db, inserted.lastrowid or 0)


def seal(db: sqlite3.Connection, seq: int) -> None:
    """Give a row its checksum, from its values as SQLite has converted them."""
    query = f"SELECT {', '.join(_CHECKED)} FROM rollouts WHERE seq = ?"
    values = db.execute(query, (seq,)).fetchone()
    db.execute("UPDATE rollouts SET checksum = ? WHERE seq = ?", (checksum(values), seq))


def select(db: sqlite3.Connection, condition: str, *arguments: object) -> RolloutRow | None:
    """Raises DamageError."""
    query = f"SELECT {', '.join(COLUMNS)} FROM rollouts WHERE {condition}"
    values = db.execute(query, arguments).fetchone()
    if values is None:
        return None
    return decode(dict(zip(COLUMNS, values, strict=True)))


def mode_of(db: sqlite3.Connection, row: RolloutRow) -> RolloutMode:
    """As the trainer stated it. Otherwise its calls tell, and a judge's have no say."""
    if row.rollout.mode:
        return row.rollout.mode
    query = """SELECT DISTINCT mode FROM calls WHERE rollout_id = ? AND attempt_id = ? AND era = ?
        AND seq <= ? AND mode NOT IN ('judge', '')"""
    arguments = (row.rollout.rollout_id, row.rollout.attempt_id or "", row.era, row.last_call)
    return "val" if db.execute(query, arguments).fetchall() == [("val",)] else "train"


def decode(row: Mapping[str, Any]) -> RolloutRow:
    """Raises DamageError, or msgspec's error for a garbled row that has no checksum."""
    if row["checksum"] not in (None, LOST, checksum([row[name] for name in _CHECKED])):
        raise DamageError("a finished rollout does not match its checksum")
    fields = {name: row[name] for name in (*_FIELDS, "discarded_at")}
    fields["attempt_id"] = fields["attempt_id"] or None
    if row["details"]:
        fields |= msgspec.json.decode(row["details"])
    return RolloutRow(
        rollout=msgspec.convert(fields, Rollout),
        era=row["era"],
        last_call=msgspec.convert(row["last_call"], int),
        calls=row["calls"],
        lost_calls=row["lost_calls"],
        is_marker=row["checksum"] == LOST,
    )
