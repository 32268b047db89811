"""Why a store cannot be used, and the remedy.

SQLite says "unable to open database file" or "disk I/O error" for many faults, and Python does not
pass on the system's own error. So the circumstances are looked at.
"""

import errno
import os
import resource
import shutil
import sqlite3
from contextlib import ExitStack, suppress
from pathlib import Path

from rollfit.store.damage import is_damage
from rollfit.store.repair.pages import MAGIC, stated_size
from rollfit.store.schema import APPLICATION_ID

_LITTLE_ROOM = 1 << 20
_FILES_OF_A_STORE = 3

_FULL = "its disk is full. Free some space on that volume."
_NO_DESCRIPTORS = (
    "no file descriptors are left. Raise the open-file limit (`ulimit -n`), or lower "
    "--max-in-flight."
)
_FORBIDDEN = (
    "this user lacks the permission. Grant it for the file and its folder, or give --store a file "
    "in a folder that is writable."
)
_BY_ERRNO = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: "the disk quota is used up. Free some space, or raise the quota.",
    errno.EMFILE: _NO_DESCRIPTORS,
    errno.ENFILE: "the system has no file descriptors left. Raise fs.file-max.",
    errno.EROFS: "its file system is read-only. Give --store a file on a writable volume.",
    errno.EACCES: _FORBIDDEN,
    errno.EPERM: _FORBIDDEN,
    errno.EISDIR: "it is a folder. Give --store a file in a folder that exists and is writable.",
    errno.ENOENT: "its folder is missing. Give --store a file in a folder that exists and is "
    "writable.",
}


def explain(error: BaseException, path: Path) -> str:
    """The cause and the remedy, as the end of a sentence about the store."""
    path = Path(os.path.realpath(path))
    if isinstance(error, OSError):
        remedy = "Give --store a file in a folder that exists and is writable."
        return _BY_ERRNO.get(error.errno or 0, f"{error.strerror}. {remedy}")
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_NOTADB:
        return "it is not a database. Give --store a rollfit store."
    if is_damage(error):
        return "it is damaged. Restore it from a copy, or give --store another file."
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return (
            "another program has it locked, such as a `sqlite3` shell in a transaction. End that "
            "transaction."
        )
    if code == sqlite3.SQLITE_FULL:
        return _FULL
    if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_IOERR):
        return _circumstance(path, code) or f"{error}. Check its disk, its mount and any quota."
    return f"{error}. Please report it."


def has_little_room(path: Path) -> bool:
    with suppress(OSError):
        return shutil.disk_usage(path.parent).free < _LITTLE_ROOM
    return False


def shortfall(file: int) -> str | None:
    """What to say of an open file that ends before its header says that it does."""
    size = os.fstat(file).st_size
    header = os.pread(file, 100, 0)
    if not header or not MAGIC.startswith(header[: len(MAGIC)]):
        return None
    if size < 100:
        return f"truncated, to {size} bytes"
    whole = stated_size(header)
    if header[68:72] == APPLICATION_ID and size < whole:
        return f"truncated, to {size} of its {whole} bytes"
    return None


def _circumstance(path: Path, code: int) -> str | None:
    try:
        with ExitStack() as stack:
            for _ in range(_FILES_OF_A_STORE):
                stack.enter_context(open(os.devnull, "rb"))
        if os.statvfs(path.parent).f_flag & os.ST_RDONLY:
            return _BY_ERRNO[errno.EROFS]
    except OSError as error:
        return _BY_ERRNO.get(error.errno or 0)
    files = [path.parent, path, Path(f"{path}-wal"), Path(f"{path}-shm")]
    if any(file.exists() and not os.access(file, os.R_OK | os.W_OK) for file in files):
        return _FORBIDDEN
    if has_little_room(path):
        return _FULL
    most_bytes, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if code == sqlite3.SQLITE_IOERR and most_bytes != resource.RLIM_INFINITY:
        return f"no file may grow past {most_bytes} bytes. Raise that limit (`ulimit -f`)."
    return None
