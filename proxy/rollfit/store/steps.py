"""What the store knows of a step as a whole: whether it is complete, and how it was trained."""

import sqlite3
from typing import Any

import msgspec

from rollfit.core.step import Soundness, Taken, Training, name_of
from rollfit.store.rows import (
    seal_rollout,
    select_rollout,
)
from rollfit.store.schema import OPENING_STEP
from rollfit.store.tables import Tables

_KEPT_IN_RUN = "run IS ?1 AND discarded_at ISNULL"
_IS_UNFINISHED = """NOT EXISTS (
    SELECT 1 FROM rollouts WHERE rollout_id = openings.rollout_id AND discarded_at ISNULL)"""


def note_rewind(tables: Tables, run: str | None) -> None:
    """Note that the run's weight version has gone back, as after a restart from a checkpoint.

    A step with rollouts on both sides of this point mixes a dead run's with the new one's. With no
    run, it counts for every run.
    """
    (last,) = tables.db.execute("SELECT coalesce(max(seq), 0) FROM rollouts").fetchone()
    tables.set_state("rewinds", [*(tables.state("rewinds") or ()), (run, last)])


def soundness(db: sqlite3.Connection, run: str | None, step: int | None) -> Soundness:
    """Of one step, or with None, of all the run's steps that have a finished rollout."""
    of_step = "?2 ISNULL" if step is None else "step = ?2"
    query = f"""SELECT step, min(seq), max(seq) FROM rollouts WHERE {_KEPT_IN_RUN} AND {of_step}
        AND json_extract(CAST(details AS TEXT), '$.mode') IS NOT 'val' GROUP BY step"""
    spans = {name: (first, last) for name, first, last in db.execute(query, (run, step))}
    rewinds = [seq for whose, seq in _state(db, "rewinds") or () if whose in (None, run)]
    is_mixed = any(first <= seq < last for first, last in spans.values() for seq in rewinds)

    of_step = "?2 ISNULL" if step is None else f"({OPENING_STEP}) = ?2"
    query = f"""SELECT {OPENING_STEP} FROM openings
        WHERE {of_step} AND run IS ?1 AND mode = 'train' AND {_IS_UNFINISHED}"""
    wanted = spans.keys() if step is None else {step}
    unfinished = sum(its_step in wanted for (its_step,) in db.execute(query, (run, step)))
    return Soundness(unfinished, is_mixed)


def in_play(db: sqlite3.Connection, run: str | None, step: int | None) -> int:
    """How many rollouts were opened for a step, and have not finished."""
    query = f"""SELECT count(*) FROM openings WHERE ({OPENING_STEP}) IS ?2 AND run IS ?1
        AND {_IS_UNFINISHED}"""
    return int(db.execute(query, (run, step)).fetchone()[0])


def record(tables: Tables, run: str | None, step: int | None, taken: Taken) -> None:
    """Keep how the trainer took a step, as far as that concerns this store's rollouts."""
    for rollout_id in taken.moved:
        _move(tables.db, rollout_id, run, step)
    training = taken.training
    if earlier := _recorded(tables.db, run, step):
        training = earlier.followed_by(training)
    of_step = "?2 ISNULL" if step is None else "step = ?2"
    query = f"SELECT rollout_id, attempt_id FROM rollouts WHERE {_KEPT_IN_RUN} AND {of_step}"
    own = {name_of(*ids) for ids in tables.db.execute(query, (run, step))}
    tables.set_state(_name(run, step), training.of_only(own))


def _move(db: sqlite3.Connection, rollout_id: str, run: str | None, step: int | None) -> None:
    """An asynchronous trainer may train a rollout in a later step than it was opened for."""
    condition = f"{_KEPT_IN_RUN} AND rollout_id = ?2"
    # This raises for a garbled row, which must not get a new checksum.
    row = select_rollout(db, condition, run, rollout_id)
    if row and not row.is_marker:
        query = f"SELECT seq FROM rollouts WHERE {condition}"
        for (seq,) in db.execute(query, (run, rollout_id)).fetchall():
            db.execute("UPDATE rollouts SET step = ? WHERE seq = ?", (step, seq))
            seal_rollout(db, seq)


def forget_if_empty(tables: Tables, run: str | None, step: int | None) -> None:
    query = """DELETE FROM state WHERE name = ?
        AND NOT EXISTS (SELECT 1 FROM rollouts WHERE step IS ? AND run IS ?)"""
    tables.db.execute(query, (_name(run, step), step, run))


def forget(tables: Tables, run: str | None, from_step: int) -> None:
    """Forget how the steps from this one on were trained, since they are played again."""
    for step in _recorded_steps(tables.db, run):
        if step is not None and step >= from_step:
            tables.db.execute("DELETE FROM state WHERE name = ?", (_name(run, step),))


def training_of(db: sqlite3.Connection, run: str | None, step: int | None) -> Training | None:
    """How a step was trained. One that is still being played is taken to be like the last."""
    if training := _recorded(db, run, step):
        return training
    steps = [each for each in _recorded_steps(db, run) if each is not None]
    earlier = [each for each in steps if step is not None and each < step]
    # With no earlier step, this finds the record of a batch that was made of all steps at once.
    latest = _recorded(db, run, max(earlier, default=None))
    return latest and latest.for_a_later_step()


def revisions(db: sqlite3.Connection) -> dict[tuple[str | None, int | None], int]:
    """By run and step, a number that changes whenever that step's record does."""
    rows = db.execute("SELECT name, rowid FROM state WHERE name BETWEEN 'step:' AND 'step:~'")
    return {tuple(msgspec.json.decode(name.removeprefix("step:"))): at for name, at in rows}


def _recorded(db: sqlite3.Connection, run: str | None, step: int | None) -> Training | None:
    stored = _state(db, _name(run, step))
    return None if stored is None else msgspec.convert(stored, Training)


def _recorded_steps(db: sqlite3.Connection, run: str | None) -> list[int | None]:
    return [step for whose, step in revisions(db) if whose == run]


def _name(run: str | None, step: int | None) -> str:
    return f"step:{msgspec.json.encode([run, step]).decode()}"


def _state(db: sqlite3.Connection, name: str) -> Any:
    row = db.execute("SELECT value FROM state WHERE name = ?", (name,)).fetchone()
    return row and msgspec.json.decode(row[0])
