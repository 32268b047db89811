"""The store's format. A change to a table needs a new version and a tested migration.

A new fact about a call or a rollout needs neither: `record` and `details` hold named fields, and
one that an older row lacks has its default.

A discard frees ids for new episodes while the old calls stay, so an id alone does not name an
episode. The *era* does the rest. It is the number of discards that the store had seen when the
episode was opened, or for one that was not opened, when each of its calls arrived. For example:

    open "r", two calls      calls 1 and 2 belong to ("r", era 0)
    discard                  era 1 begins, and calls 1 and 2 stay in the file
    open "r", one call       call 3 belongs to ("r", era 1), and a finish takes only that one
"""

import secrets
import sqlite3
from pathlib import Path

from rollfit.core.errors import StoreError
from rollfit.store.repair.pages import PAGE_SIZE

FORMAT_VERSION = 3
APPLICATION_ID = b"rfit"

# An SQL expression for the store's present era.
ERA = "coalesce((SELECT CAST(value AS INTEGER) FROM state WHERE name = 'era'), 0)"

# `record` is a call as rows.py writes it. Its prompt ids and its request, which grow with every
# turn, are apart from it: see delta.py. A call that names no attempt has the attempt ''.
# salvage.py knows each table and index by the number and the types of its columns.
_CALLS = """
CREATE TABLE calls (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL,
    rollout_id TEXT,
    attempt_id TEXT NOT NULL,
    mode TEXT NOT NULL,
    started_at REAL NOT NULL,
    is_drop INTEGER NOT NULL,
    retry_of TEXT,
    retry_count INTEGER NOT NULL,
    digest INTEGER NOT NULL,
    ids_base INTEGER, ids_keep INTEGER,
    request_base INTEGER, request_keep INTEGER,
    ids BLOB, request BLOB,
    record BLOB NOT NULL,
    era INTEGER NOT NULL DEFAULT 0,
    checksum INTEGER
);
"""
# A row of `rollouts` is a finished attempt, and `details` is the JSON of its other fields.
# A row of `openings` stays until its rollout is discarded or removed.
_ROLLOUTS = """
CREATE INDEX calls_by_episode ON calls (rollout_id, attempt_id, era) WHERE rollout_id IS NOT NULL;
CREATE INDEX calls_without_rollout ON calls (seq, rollout_id) WHERE rollout_id IS NULL;
CREATE TABLE rollouts (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    rollout_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL,
    group_id TEXT,
    step INTEGER,
    reward REAL,
    finished_at REAL NOT NULL,
    last_call INTEGER NOT NULL,
    era INTEGER NOT NULL DEFAULT 0,
    run TEXT,
    discarded_at REAL,
    details BLOB,
    calls INTEGER,
    lost_calls INTEGER NOT NULL DEFAULT 0,
    checksum INTEGER
);
CREATE INDEX rollouts_by_attempt ON rollouts (rollout_id, attempt_id);
CREATE INDEX rollouts_by_step ON rollouts (step);
CREATE TABLE openings (
    rollout_id TEXT PRIMARY KEY,
    era INTEGER NOT NULL,
    run TEXT,
    mode TEXT NOT NULL,
    opened_at REAL NOT NULL,
    opening BLOB NOT NULL
);
"""
# See files.py. `size` gives a row of `files` a shape of its own, for salvage.py.
_FILES = """
CREATE TABLE files (digest BLOB PRIMARY KEY, size INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE file_users (call INTEGER NOT NULL, digest BLOB NOT NULL, UNIQUE (call, digest));
CREATE INDEX file_users_by_file ON file_users (digest);
CREATE TRIGGER file_users_removed AFTER DELETE ON calls BEGIN
    DELETE FROM file_users WHERE call = old.seq;
END;
CREATE TRIGGER files_removed AFTER DELETE ON file_users
WHEN NOT EXISTS (SELECT 1 FROM file_users WHERE digest = old.digest) BEGIN
    DELETE FROM files WHERE digest = old.digest;
END;
"""
# An SQL expression for the step of a row of `openings`. Garbled JSON has none.
OPENING_STEP = """CASE WHEN json_valid(CAST(opening AS TEXT))
    THEN json_extract(CAST(opening AS TEXT), '$.step') END"""
# This index only saves time, so a store of format 2 may lack it until a gateway serves it.
_OPENINGS_BY_STEP = f"""
CREATE INDEX IF NOT EXISTS openings_by_step ON openings (({OPENING_STEP}), run, mode)
"""
# Each mark is the highest `seq` that retention has removed from a table.
# Above it, a missing `seq` is a loss.
_REMOVAL_MARKS = "".join(
    f"""
INSERT INTO state SELECT '{table}_removed', coalesce(max(seq), 0) FROM sqlite_sequence
    WHERE name = '{table}';
CREATE TRIGGER {table}_removed AFTER DELETE ON {table} BEGIN
    UPDATE state SET value = old.seq WHERE name = '{table}_removed' AND value < old.seq;
END;
"""
    for table in ("calls", "rollouts")
)
# A row of `calls` is about 3 kB, so the usual page of 4 kB would hold just one.
_CREATE = f"""
PRAGMA page_size = {PAGE_SIZE};
BEGIN;
{_CALLS}
{_ROLLOUTS}
{_FILES}
CREATE TABLE state (name TEXT PRIMARY KEY, value BLOB NOT NULL);
{_REMOVAL_MARKS}
PRAGMA application_id = {int.from_bytes(APPLICATION_ID)};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

_FORMAT_1_ROLLOUT = "seq, rollout_id, attempt_id, group_id, step, reward, finished_at, last_call"
_FORMAT_1_CALL = """seq, id, rollout_id, attempt_id, mode, started_at, is_drop, retry_of,
    retry_count, digest, ids_base, ids_keep, request_base, request_keep, ids, request, record"""

# One transaction, so a kill at any point leaves format 1 or format 2. No call is rewritten.
# `rollouts` is made anew, without its UNIQUE ids, and keeps its counter, which is clients' cursor.
_MIGRATE_FORMAT_1 = f"""
BEGIN IMMEDIATE;
ALTER TABLE calls ADD COLUMN era INTEGER NOT NULL DEFAULT 0;
ALTER TABLE calls ADD COLUMN checksum INTEGER;
DROP INDEX calls_by_rollout;
DROP INDEX rollouts_by_step;
ALTER TABLE rollouts RENAME TO old_rollouts;
{_ROLLOUTS}
INSERT INTO sqlite_sequence SELECT 'rollouts', seq FROM sqlite_sequence WHERE name = 'old_rollouts';
INSERT INTO rollouts ({_FORMAT_1_ROLLOUT}) SELECT {_FORMAT_1_ROLLOUT} FROM old_rollouts;
DROP TABLE old_rollouts;
{_REMOVAL_MARKS}
PRAGMA user_version = 2;
COMMIT;
"""
_MIGRATE_FORMAT_2 = f"""
BEGIN IMMEDIATE;
{_FILES}
PRAGMA user_version = 3;
COMMIT;
"""

# Temporary views hide the tables of the same names, for this connection alone.
_VIEW_FORMAT_1 = f"""
PRAGMA temp_store = MEMORY;
CREATE TEMP VIEW calls AS SELECT {_FORMAT_1_CALL}, 0 AS era, NULL AS checksum FROM main.calls;
CREATE TEMP VIEW rollouts AS SELECT {_FORMAT_1_ROLLOUT},
    0 AS era, NULL AS run, NULL AS discarded_at, NULL AS details,
    NULL AS calls, 0 AS lost_calls, NULL AS checksum FROM main.rollouts;
CREATE TEMP TABLE openings (rollout_id, era, run, mode, opened_at, opening);
"""
_DROP_VIEW_FORMAT_1 = """
DROP VIEW IF EXISTS temp.calls;
DROP VIEW IF EXISTS temp.rollouts;
DROP TABLE IF EXISTS temp.openings;
"""


def create(db: sqlite3.Connection) -> None:
    db.executescript(_CREATE)
    # A random start lets repair/watch.py tell this store's header from that of any other.
    db.execute(f"PRAGMA schema_version = {secrets.randbits(30)}")
    db.execute("PRAGMA wal_checkpoint")  # an empty database may come with a log


def prepare(db: sqlite3.Connection, path: Path) -> None:
    """For writing: create or migrate the tables. A foreign file is refused before it changes."""
    db.execute("PRAGMA secure_delete = ON")  # so that no salvage brings a removed row back
    if not _has_tables(db):
        create(db)
    if _version(db, path) == 1:
        db.executescript(_MIGRATE_FORMAT_1)
    if _version(db, path) == 2:
        db.executescript(_MIGRATE_FORMAT_2)
    db.execute(_OPENINGS_BY_STEP)
    db.execute("PRAGMA journal_mode = WAL")
    # A commit then reaches the operating system, which survives SIGKILL, with no fsync per call.
    db.execute("PRAGMA synchronous = NORMAL")
    db.execute("PRAGMA wal_autocheckpoint = 8000")  # pages; each checkpoint does sync
    db.execute(f"PRAGMA journal_size_limit = {16 << 20}")


def view(db: sqlite3.Connection, path: Path) -> None:
    """For reading: make any format look like the newest, and leave the file as it is."""
    if not _has_tables(db):
        raise StoreError(f"{path} is empty. Give --store the gateway's file.")
    if _version(db, path) == 1:
        db.executescript(_VIEW_FORMAT_1)


def follow_migration(db: sqlite3.Connection) -> None:
    """For a long reading: once a gateway has migrated the file, `view` would hide what is new."""
    if db.execute("PRAGMA user_version").fetchone()[0] > 1:
        db.executescript(_DROP_VIEW_FORMAT_1)


def keeps_files(db: sqlite3.Connection) -> bool:
    """For reading: an older format has no such table, until a gateway migrates it."""
    return bool(db.execute("PRAGMA user_version").fetchone()[0] >= 3)


def _has_tables(db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0])


def _version(db: sqlite3.Connection, path: Path) -> int:
    if db.execute("PRAGMA application_id").fetchone()[0] != int.from_bytes(APPLICATION_ID):
        raise StoreError(f"{path} is not a rollfit store. Give --store another file.")
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} has store format {version}, and this rollfit reads up to {FORMAT_VERSION}. "
            "Upgrade rollfit, or give --store another file."
        )
    return version
