"""Notice what is done to a store's files behind SQLite's back.

SQLite goes on writing to a file that has lost its name, and says nothing.
"""

import errno
import os
import struct
from pathlib import Path
from typing import Literal, NamedTuple

from rollfit.store.repair.pages import LOG_MAGIC, MAGIC, has_frame, stated_size

# After the first three, the open files are still whole, wherever they are.
Kind = Literal["moved", "deleted", "log_gone", "cut", "overwritten", "damaged"]

# The start of the -shm: the page size, the number of committed frames, and their salt.
_INDEX = struct.Struct("=14xHI12x8s8x")
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
_MOST_SCHEMA_CHANGES = 1000  # by hand, such as an index or a VACUUM; each adds one to the cookie


class Change(NamedTuple):
    kind: Kind
    cause: str


class Watch:
    def __init__(self, named: Path, path: Path, file: int, log: int, index: int) -> None:
        """`named` is the path as it was given, which may lead to `path` by way of links."""
        self._names = dict.fromkeys((path, named))
        self._path = path
        self._file = file
        self._log = log
        self._index = index
        self._last_frame = (b"", 0)  # its salt and its place, at the latest look
        self._companions = {
            name: name.stat() for name in (Path(f"{path}-wal"), Path(f"{path}-shm"))
        }
        self._remember(os.fstat(file).st_size, os.pread(file, 100, 0))

    def look(self) -> Change | None:
        status = os.fstat(self._file)
        for name in self._names:
            if fate := _fate(name, status):
                if status.st_nlink:
                    return Change("moved", f"its file was moved away from {name}")
                if not self._path.parent.is_dir():  # and with it, any copy that was put there
                    return Change("deleted", f"its folder {self._path.parent} was deleted")
                return Change("deleted", f"its file {name} was {fate}")
        for companion, own in self._companions.items():
            if fate := _fate(companion, own):
                return Change("log_gone", f"{companion}, which is part of it, was {fate}")
        return self._look_inside(status.st_size)

    def _look_inside(self, size: int) -> Change | None:
        header = os.pread(self._file, 100, 0)
        cookie = _cookie(header)
        if cookie is not None and not 0 <= cookie - self._cookie <= _MOST_SCHEMA_CHANGES:
            return Change("overwritten", f"another database was copied over its file {self._path}")
        if size < self._size and cookie in (None, self._cookie):
            cause = f"its file {self._path} was truncated, from {self._size} bytes to {size}"
            return Change("cut", cause)
        if os.pread(self._log, len(LOG_MAGIC), 0) not in (LOG_MAGIC, b"") or self._lacks_frames():
            return Change("cut", f"its log {self._path}-wal was truncated or overwritten")
        if cookie is None:
            return Change("damaged", "its header is garbled")
        self._remember(size, header)
        return None

    def _lacks_frames(self) -> bool:
        """A write to a truncated log makes it long again, so an earlier end is looked at too."""
        copies = os.pread(self._index, 2 * _INDEX.size, 0)
        if copies[: _INDEX.size] != copies[_INDEX.size :] or not copies:  # another is writing it
            return False
        page_size, count, salt = _INDEX.unpack_from(copies)
        earlier_salt, earlier_count = self._last_frame
        places = (count, earlier_count if earlier_salt == salt else 0)
        if all(has_frame(self._log, place, page_size, salt) for place in places if place):
            self._last_frame = (salt, count)
            return False
        return os.pread(self._index, len(copies), 0) == copies  # or another has just emptied it

    def _remember(self, size: int, header: bytes) -> None:
        # After a VACUUM, a checkpoint writes the header first, and shortens the file last.
        self._size = min(size, stated_size(header))
        self._cookie = _cookie(header) or 0


def _fate(name: Path, own: os.stat_result) -> str | None:
    try:
        return None if os.path.samestat(name.stat(), own) else "replaced"
    except OSError as error:
        return "deleted or moved" if error.errno in _GONE else None


def _cookie(header: bytes) -> int | None:
    """The schema's version, which starts at random in each store. None if the header is garbled."""
    written_by = int.from_bytes(header[96:100])  # a version of SQLite 3
    if not header.startswith(MAGIC) or written_by // 1_000_000 != 3:
        return None
    return int.from_bytes(header[40:44])
