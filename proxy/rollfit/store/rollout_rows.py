"""A finished rollout as a row of the table `rollouts`, and back."""

import sqlite3
from typing import Any, NamedTuple

import msgspec

from rollfit.core.record import Rollout

_COLUMNS = ("rollout_id", "attempt_id", "group_id", "step", "reward", "finished_at", "run")
_DETAILS = ("mode", "model", "sampling", "scores", "turn_rewards", "metadata", "opened_at")

# SQL for the store's present era, which schema.py explains.
ERA = "coalesce((SELECT CAST(value AS INTEGER) FROM state WHERE name = 'era'), 0)"


class RolloutRow(NamedTuple):
    rollout: Rollout  # with no calls
    era: int
    last_call: int  # its calls are those of its ids and era, up to this `seq`


def insert(db: sqlite3.Connection, rollout: Rollout, era: int) -> None:
    """It takes the calls that have been recorded so far."""
    values = {name: getattr(rollout, name) for name in _COLUMNS}
    values["attempt_id"] = rollout.attempt_id or ""
    values["era"] = era
    values["details"] = msgspec.json.encode({name: getattr(rollout, name) for name in _DETAILS})
    marks = ", ".join("?" * len(values))
    db.execute(
        f"INSERT INTO rollouts ({', '.join(values)}, last_call) "
        f"SELECT {marks}, coalesce(max(seq), 0) FROM calls",
        list(values.values()),
    )


def select(db: sqlite3.Connection, condition: str, *arguments: object) -> RolloutRow | None:
    names = (*_COLUMNS, "discarded_at")
    query = f"SELECT era, last_call, details, {', '.join(names)} FROM rollouts WHERE {condition}"
    row = db.execute(query, arguments).fetchone()
    if row is None:
        return None
    era, last_call, details, *values = row
    fields: dict[str, Any] = dict(zip(names, values, strict=True))
    fields["attempt_id"] = fields["attempt_id"] or None
    if details:
        fields |= msgspec.json.decode(details)
    return RolloutRow(msgspec.convert(fields, Rollout), era, last_call)
