"""Copy what is whole in a damaged store to a new one, and mark the place of each lost record.

A loss shows in three ways. The indexes name each row a second time, and so tell whose a lost one
was. Rows are numbered with no gaps, except where retention has been. And a finished rollout says
how many calls it had.
"""

import sqlite3
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import zstandard

from rollfit.core.record import Opening
from rollfit.store import files, schema
from rollfit.store.damage import LOST, DamageError
from rollfit.store.repair.pages import Cell, Pages, log_of
from rollfit.store.rows import (
    INSERT_CALL,
    ROLLOUT_COLUMNS,
    CallRow,
    Codec,
    call_marker,
    decode_rollout,
    seal_rollout,
)
from rollfit.store.schema import ERA
from rollfit.store.tables import EpisodeKey, Tables

_GARBLED = (
    DamageError,
    ValueError,
    TypeError,
    sqlite3.IntegrityError,
    zstandard.ZstdError,
    msgspec.MsgspecError,
)
_FORMAT_1_ROLLOUT_LACKS = [0, None, None, None, None, 0, None]
_NUMBERED = ("calls", "rollouts")
# Where the counter is lost too, an index entry further past the last row than this is garbage.
_MOST_LOST_AT_THE_END = 1000
_COMMIT_SECONDS = 0.5  # a live gateway's commit is in the log a moment before it counts

# What the indexes say. Format 1's index of calls has the shape of any index of one text.
_CLUES = """
CREATE TEMP TABLE call_clues (seq, rollout_id, attempt_id, era);
CREATE TEMP TABLE format_1_clues (seq, rollout_id);
CREATE TEMP TABLE rollout_clues (seq INTEGER PRIMARY KEY, rollout_id, attempt_id);
CREATE TEMP TABLE step_clues (seq INTEGER PRIMARY KEY, step);
"""


def check_log(db: sqlite3.Connection, path: Path) -> None:
    """Raises DamageError. After a kill, SQLite silently ignores a log from a garbled frame on."""
    logged = log_of(path.resolve()).page_count  # first, since a live store grows
    if logged <= _number(db, "PRAGMA page_count"):
        return
    time.sleep(_COMMIT_SECONDS)
    if logged > _number(db, "PRAGMA page_count"):
        raise DamageError("the log has commits past a garbled frame")


def temporary_copy(path: Path) -> sqlite3.Connection | None:
    """A store that goes when it is closed. None if the file has no whole record.

    Never call this where the file is served: closing it would drop that process's locks on it.
    """
    path = path.resolve()
    db = sqlite3.connect("", isolation_level=None)
    with path.open("rb") as file:
        if salvage(Pages(file.fileno(), log_of(path)), db):
            return db
    db.close()
    return None


def salvage(pages: Pages, db: sqlite3.Connection) -> int:
    """`db` is empty. Returns the number of whole calls and finished rollouts."""
    schema.create(db)
    db.executescript(_CLUES)
    db.execute("BEGIN")
    db.execute("DELETE FROM state")
    copy = _Copy(db)
    for cell in pages.cells():
        with suppress(*_GARBLED):
            copy.take(cell)
    whole = sum(_number(db, f"SELECT count(*) FROM {table}") for table in _NUMBERED)

    last = {table: _last_seq(db, table, copy.counters) for table in _NUMBERED}
    _restore_era(db)
    ownerless = _mark_calls(db, last["calls"])
    _mark_rollouts(db, last["rollouts"])
    _match_files_with_users(db)
    if ownerless > _recount(db):
        suspect_unfinished(db)
    db.execute("DELETE FROM sqlite_sequence")
    for table, seq in last.items():
        db.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", (table, seq))
        db.execute("INSERT OR IGNORE INTO state VALUES (?, ?)", (f"{table}_removed", seq))
    db.execute("COMMIT")
    return whole


class _Copy:
    """A page does not say which table it is of, but each table's rows have a shape of their own."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._codec = Codec()
        self._decompress = zstandard.ZstdDecompressor().decompress
        self.counters: dict[str, int] = {}

    def take(self, cell: Cell) -> None:
        if cell.rowid is None:
            self._clue(cell.values)
            return
        match cell.values:
            case [None, *values] if len(values) in (16, len(CallRow._fields) - 1):
                self._call(CallRow(cell.rowid, *values))
            case [None, *values] if len(values) == 7:
                self._rollout([cell.rowid, *values, *_FORMAT_1_ROLLOUT_LACKS])
            case [None, *values] if len(values) == len(ROLLOUT_COLUMNS) - 1:
                self._rollout([cell.rowid, *values])
            case [str(rollout_id), int(), _, str(), _, bytes(opening)]:
                if msgspec.json.decode(opening, type=Opening).rollout_id == rollout_id:
                    self._insert("openings", cell.values)
            case [bytes(digest), int(), bytes(data)] if files.is_whole(digest, data):
                self._insert("files", cell.values)
            case [int(), bytes()]:
                self._db.execute(files.INSERT_USER, cell.values)
            case [str(table), int(seq)] if table in _NUMBERED:
                self.counters[table] = seq
            case [str(), int()]:
                self._insert("state", cell.values)
            case [str(), bytes(value)]:
                msgspec.json.decode(value)
                self._insert("state", cell.values)

    def _call(self, row: CallRow) -> None:
        row = row._replace(started_at=float(row.started_at))  # SQLite stores 1.0 as 1
        if row.checksum is None:
            self._codec.decode(row.record)
            for tail in filter(None, (row.ids, row.request)):
                self._decompress(tail)
        if not row.is_garbled:
            self._db.execute(INSERT_CALL, row)

    def _rollout(self, values: list[Any]) -> None:
        row = dict(zip(ROLLOUT_COLUMNS, values, strict=True))
        for name in ("reward", "finished_at"):
            if row[name] is not None:
                row[name] = float(row[name])
        decode_rollout(row)
        self._insert("rollouts", values)

    def _clue(self, values: list[Any]) -> None:
        match values:
            case [str(rollout_id), str(attempt_id), int(era), int(seq)]:
                self._insert("call_clues", [seq, rollout_id, attempt_id, era])
            case [int(), None, int(seq)]:
                self._insert("call_clues", [seq, None, "", 0])
            case [str(rollout_id), int(seq)]:
                self._insert("format_1_clues", [seq, rollout_id])
            case [str(rollout_id), str(attempt_id), int(seq)]:
                self._insert("rollout_clues", [seq, rollout_id, attempt_id])
            case [int(call), bytes(digest), int()]:  # a second copy of `file_users`
                self._db.execute(files.INSERT_USER, (call, digest))
            case [int() | None as step, int(seq)]:
                self._insert("step_clues", [seq, step])

    def _insert(self, table: str, values: list[Any]) -> None:
        self._db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", values)


def _last_seq(db: sqlite3.Connection, table: str, counters: dict[str, int]) -> int:
    """The highest that was ever given out. Clients hold these as cursors, so none is reused."""
    last = max(_number(db, f"SELECT max(seq) FROM {table}"), _removed(db, table) or 0)
    if table in counters:
        return max(last, counters[table])
    clues = f"SELECT max(seq) FROM {table.removesuffix('s')}_clues WHERE seq <= ?"
    return max(last, _number(db, clues, last + _MOST_LOST_AT_THE_END))


def _restore_era(db: sqlite3.Connection) -> None:
    if Tables(db).state("era") is None:
        query = """SELECT max(era) FROM (
            SELECT era FROM calls UNION SELECT era FROM openings
            UNION SELECT era + (discarded_at NOTNULL) FROM rollouts)"""
        Tables(db).set_state("era", _number(db, query))


def _mark_calls(db: sqlite3.Connection, last: int) -> int:
    """Returns the number of those that no index names."""
    is_format_1 = not _number(db, "SELECT count(*) FROM call_clues")
    if is_format_1 and not _number(db, "SELECT count(checksum) FROM calls"):
        # That index names no attempt, so the loss is put down to the one that was running.
        db.execute(
            """INSERT INTO call_clues SELECT seq, rollout_id, coalesce((
                SELECT attempt_id FROM calls WHERE rollout_id = clues.rollout_id AND seq < clues.seq
                ORDER BY seq DESC
            ), (SELECT attempt_id FROM calls WHERE rollout_id = clues.rollout_id), ''), 0
            FROM format_1_clues AS clues WHERE seq NOT IN (SELECT seq FROM calls)
                AND rollout_id NOT IN (SELECT name FROM state)"""
        )
    now = time.time()
    query = """SELECT * FROM call_clues
        WHERE seq BETWEEN 1 AND ? AND seq NOT IN (SELECT seq FROM calls) GROUP BY seq"""
    for seq, rollout_id, attempt_id, era in db.execute(query, (last,)).fetchall():
        db.execute(INSERT_CALL, call_marker(seq, rollout_id, attempt_id, era, now))
    ownerless = _gaps(db, "calls", last)
    for seq in ownerless:
        db.execute(INSERT_CALL, call_marker(seq, None, "", 0, now))
    return len(ownerless)


def _mark_rollouts(db: sqlite3.Connection, last: int) -> None:
    query = """SELECT seq FROM (SELECT seq FROM rollout_clues UNION SELECT seq FROM step_clues)
        WHERE seq BETWEEN 1 AND ? AND seq NOT IN (SELECT seq FROM rollouts)"""
    lost = {seq for (seq,) in db.execute(query, (last,))}
    for seq in lost.union(_gaps(db, "rollouts", last)):
        query = "SELECT rollout_id, attempt_id FROM rollout_clues WHERE seq = ?"
        rollout_id, attempt_id = db.execute(query, (seq,)).fetchone() or (f"lost-{seq}", "")
        db.execute(
            f"""INSERT INTO rollouts
                (seq, rollout_id, attempt_id, step, run, era, last_call, finished_at, checksum)
            SELECT ?1, ?2, ?3,
                (SELECT step FROM step_clues WHERE seq = ?1),
                (SELECT run FROM openings WHERE rollout_id = ?2),
                coalesce(max(era), {ERA}), coalesce(max(seq), 0), ?4, {LOST}
            FROM calls WHERE rollout_id = ?2 AND attempt_id = ?3""",
            (seq, rollout_id, attempt_id, time.time()),
        )


def _match_files_with_users(db: sqlite3.Connection) -> None:
    """A file whose users are not known goes with the latest call, so that retention frees it."""
    db.execute(
        """INSERT OR IGNORE INTO file_users
        SELECT (SELECT coalesce(max(seq), 0) FROM calls), digest FROM files
        WHERE digest NOT IN (SELECT digest FROM file_users WHERE call IN (SELECT seq FROM calls))"""
    )
    db.execute("DELETE FROM file_users WHERE call NOT IN (SELECT seq FROM calls)")


def _recount(db: sqlite3.Connection) -> int:
    """Note in each finished rollout the calls that it lacks with no marker. Returns their sum."""
    query = """SELECT seq, calls, found FROM (SELECT seq, calls, (
            SELECT count(*) FROM calls WHERE rollout_id = own.rollout_id
                AND attempt_id = own.attempt_id AND era = own.era AND seq <= own.last_call
        ) AS found FROM rollouts AS own) WHERE found != calls"""
    total = 0
    for seq, calls, found in db.execute(query).fetchall():
        lacking = max(0, calls - found)
        update = "UPDATE rollouts SET calls = ?, lost_calls = lost_calls + ? WHERE seq = ?"
        db.execute(update, (found, lacking, seq))
        seal_rollout(db, seq)
        total += lacking
    return total


def suspect_unfinished(db: sqlite3.Connection) -> None:
    """A call is lost together with its index entry, so any rollout that runs may be its own."""
    tables = Tables(db)
    query = """SELECT rollout_id, attempt_id, era FROM calls WHERE rollout_id NOTNULL
        UNION SELECT rollout_id, '', era FROM openings
        EXCEPT SELECT rollout_id, attempt_id, era FROM rollouts"""
    for ids in db.execute(query).fetchall():
        tables.suspect(EpisodeKey(*ids))


def _gaps(db: sqlite3.Connection, table: str, last: int) -> list[int]:
    """The numbers with no row that retention does not explain."""
    previous = _removed(db, table)
    if previous is None:
        return []
    gaps: list[int] = []
    for (seq,) in db.execute(f"SELECT seq FROM {table} WHERE seq > ? ORDER BY seq", (previous,)):
        gaps += range(previous + 1, seq)
        previous = seq
    return [*gaps, *range(previous + 1, last + 1)]


def _removed(db: sqlite3.Connection, table: str) -> int | None:
    query = "SELECT value FROM state WHERE name = ? AND typeof(value) = 'integer'"
    row = db.execute(query, (f"{table}_removed",)).fetchone()
    return int(row[0]) if row else None


def _number(db: sqlite3.Connection, query: str, *arguments: object) -> int:
    return int(db.execute(query, arguments).fetchone()[0] or 0)
