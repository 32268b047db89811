"""The store's format. Any change to it needs a new version and a tested migration."""

import sqlite3
from pathlib import Path

from rollfit.core.errors import StoreError

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"rfit")

# `record` is a call as codec.py writes it. Its prompt ids and its request, which grow with every
# turn, are apart from it: see delta.py. No attempt is the attempt ''. A row is about 3 kB, so the
# usual page of 4 kB would hold just one.
_TABLES = f"""
PRAGMA page_size = 1024;
BEGIN;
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
    record BLOB NOT NULL
);
CREATE INDEX calls_by_rollout ON calls (rollout_id) WHERE rollout_id IS NOT NULL;
CREATE TABLE rollouts (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    rollout_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL,
    group_id TEXT,
    step INTEGER,
    reward REAL,
    finished_at REAL NOT NULL,
    last_call INTEGER NOT NULL,
    UNIQUE (rollout_id, attempt_id)
);
CREATE INDEX rollouts_by_step ON rollouts (step);
CREATE TABLE state (name TEXT PRIMARY KEY, value BLOB NOT NULL);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def prepare(db: sqlite3.Connection, path: Path) -> None:
    """Create the tables in an empty file; check any other before a byte of it changes."""
    if not db.execute("SELECT count(*) FROM sqlite_schema").fetchone()[0]:
        db.executescript(_TABLES)
    check(db, path)
    db.execute("PRAGMA journal_mode = WAL")
    # A commit then reaches the operating system, which survives SIGKILL, with no fsync per call.
    db.execute("PRAGMA synchronous = NORMAL")
    db.execute("PRAGMA wal_autocheckpoint = 8000")  # pages; each checkpoint does sync
    db.execute(f"PRAGMA journal_size_limit = {16 << 20}")


def check(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise StoreError(f"{path} is not a rollfit store. Give --store another file.")
    version = db.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} has store format {version}, and this rollfit reads up to {FORMAT_VERSION}. "
            "Upgrade rollfit, or give --store another file."
        )
