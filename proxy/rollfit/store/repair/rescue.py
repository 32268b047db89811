"""Save the answered calls of a store whose files were taken from it, and say where they are."""

import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from rollfit import environment
from rollfit.store.repair.pages import Pages, read_log
from rollfit.store.repair.salvage import salvage, suspect_unfinished
from rollfit.store.repair.watch import Kind

_INFIX = ".rescued-"


def rescue(kind: Kind, db: sqlite3.Connection, path: Path, file: int, log: int) -> str:
    """Returns the remedy. Raises OSError or sqlite3.Error if there is no room for a copy."""
    if kind == "moved" and _empty_log(db):
        return (
            "Every answered call is in that file. Move it back, and service resumes, or restart "
            "rollfit with --store naming it."
        )
    if kind == "log_gone" and _empty_log(db):
        return f"Every answered call is safe in {path}. Restart rollfit."
    if kind in ("cut", "overwritten"):
        copy = _copy(Pages(file if kind == "cut" else None, read_log(log)), path)
        os.truncate(log, 0)  # or closing would write it into what now is another's file
        saved = "The calls that could be saved are"
    else:
        copy = _copy(db, path)
        _empty_log(db)  # or it would be taken for the log of a file that is put in this place
        saved = "Every answered call is saved"
    return f"{saved} in {copy}. Restart rollfit with --store naming that file."


def earlier_copies(path: Path) -> list[Path]:
    prefix = f"{path.stem}{_INFIX}"
    found: list[Path] = []
    for folder in set(_folders(path)):
        with suppress(OSError):
            found += (each for each in folder.iterdir() if each.name.startswith(prefix))
    return sorted(each for each in found if each.suffix == ".db")


def _empty_log(db: sqlite3.Connection) -> bool:
    """Move all of the log into the open file. A reader, or a full disk, can prevent that."""
    try:
        is_blocked, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    except sqlite3.Error:
        return False
    return not is_blocked


def _folders(path: Path) -> tuple[Path, Path]:
    return path.parent, Path(environment.variable("TMPDIR") or "/tmp")


def _copy(source: sqlite3.Connection | Pages, path: Path) -> Path:
    beside, elsewhere = _folders(path)
    with suppress(OSError, sqlite3.Error):
        return _copy_into(beside, source, path)
    return _copy_into(elsewhere, source, path)


def _copy_into(folder: Path, source: sqlite3.Connection | Pages, path: Path) -> Path:
    descriptor, name = tempfile.mkstemp(".db", f"{path.stem}{_INFIX}", folder)
    os.close(descriptor)
    try:
        with closing(sqlite3.connect(name, isolation_level=None)) as copy:
            if isinstance(source, Pages):
                salvage(source, copy)
                copy.execute("BEGIN")
                suspect_unfinished(copy)  # what was cut away may have left no trace
                copy.execute("COMMIT")
            else:
                source.backup(copy)
    except BaseException:
        Path(name).unlink()
        raise
    return Path(name)
