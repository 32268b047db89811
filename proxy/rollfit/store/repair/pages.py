"""Rows and index entries, read from the file's pages without SQLite.

SQLite finds a row by way of the header, the schema and a tree's inner pages, so damage to any of
those hides rows that are whole. Here each page is read on its own. The layout is that of
https://www.sqlite.org/fileformat2.html.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

# Of a store's files. The log comes first, so that a move never leaves it beside another database.
STORE_SUFFIXES = ("-wal", "-shm", "")

PAGE_SIZE = 1024  # of every store that rollfit makes; a VACUUM by hand can change it
MAGIC = b"SQLite format 3\0"
LOG_MAGIC = b"\x37\x7f\x06"

_TABLE_LEAF = 13
_INDEX_LEAF = 10
_INDEX_INNER = 2
_PAGES_PER_READ = 256
_LOG_HEADER = 32
_FRAME = struct.Struct(">II8s8x")
_PAGE_SIZES = [1 << power for power in range(9, 17)]
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}
_CONSTANTS = {0: None, 8: 0, 9: 1}
_GARBLED = (ValueError, IndexError, struct.error)


class Cell(NamedTuple):
    rowid: int | None  # None in an index
    values: list[Any]


class Log(NamedTuple):
    """What a write-ahead log has committed, past any damaged frame."""

    pages: dict[int, bytes]  # the latest version of each
    page_count: int  # of the whole store, after its last commit that is not torn
    page_size: int = PAGE_SIZE


class Pages:
    def __init__(self, file: int | None, log: Log) -> None:
        """Takes an open file, since that may have no name any more."""
        self._file = file
        self._logged = log.pages
        header = os.pread(file, 100, 0) if file is not None else b""
        self._size = _page_size(header) or log.page_size
        in_file = -(-os.fstat(file).st_size // self._size) if file is not None else 0
        self._numbers = range(1, in_file + 1)
        self._count = in_file + len(self._logged)
        self._stretch = lru_cache(16)(self._read_stretch)

    def cells(self) -> Iterator[Cell]:
        """All that can be parsed, which is no proof that they are whole."""
        free = self._free_pages()
        added = sorted(number for number in self._logged if number not in self._numbers)
        for numbers in (self._numbers, added):
            for number in numbers:
                if number not in free:
                    yield from self._cells_in(number)

    def _cells_in(self, number: int) -> Iterator[Cell]:
        page = self._page(number)
        kind = page[0]  # the first page has the file's header here, and only the schema
        if kind not in (_TABLE_LEAF, _INDEX_LEAF, _INDEX_INNER):
            return
        first = 12 if kind == _INDEX_INNER else 8
        count = min(int.from_bytes(page[3:5]), (self._size - first) // 2)
        for start in struct.unpack_from(f">{count}H", page, first):
            with suppress(*_GARBLED):
                yield self._cell(page, kind, start)

    def _cell(self, page: bytes, kind: int, at: int) -> Cell:
        if kind == _INDEX_INNER:
            at += 4
        size, at = _varint(page, at)
        rowid = None
        most_here = (self._size - 12) * 64 // 255 - 23
        if kind == _TABLE_LEAF:
            rowid, at = _varint(page, at)
            most_here = self._size - 35
        if size <= most_here:
            return Cell(rowid, _values(page[at : at + size]))
        least_here = (self._size - 12) * 32 // 255 - 23
        here = least_here + (size - least_here) % (self._size - 4)
        if here > most_here:
            here = least_here
        (following,) = struct.unpack_from(">I", page, at + here)
        return Cell(rowid, _values(page[at : at + here] + self._overflow(following, size - here)))

    def _overflow(self, number: int, size: int) -> bytes:
        if size > self._count * self._size:
            raise ValueError("larger than the file")
        pieces = []
        for _ in range(0, size, self._size - 4):
            if not number:
                raise ValueError("its chain ends early")
            page = self._page(number)
            pieces.append(page[4:])
            number = int.from_bytes(page[:4])
        return b"".join(pieces)[:size]

    def _free_pages(self) -> set[int]:
        """They can hold rows that were removed."""
        free: set[int] = set()
        header = self._page(1)
        trunk = int.from_bytes(header[32:36]) if header.startswith(MAGIC) else 0
        while 0 < trunk <= self._count and trunk not in free:
            free.add(trunk)
            trunk, count, *leaves = struct.unpack(f">{self._size // 4}I", self._page(trunk))
            free.update(leaves[:count])
        return free

    def _page(self, number: int) -> bytes:
        if number in self._logged:
            return self._logged[number]
        stretch, place = divmod(number - 1, _PAGES_PER_READ)
        page = self._stretch(stretch)[place * self._size : (place + 1) * self._size]
        return page.ljust(self._size, b"\0")

    def _read_stretch(self, stretch: int) -> bytes:
        if self._file is None:
            return b""
        size = _PAGES_PER_READ * self._size
        return os.pread(self._file, size, stretch * size)


def stated_size(header: bytes) -> int:
    """The bytes that a file has by its header."""
    return int.from_bytes(header[28:32]) * (_page_size(header) or PAGE_SIZE)


def _page_size(header: bytes) -> int | None:
    size = _widened(int.from_bytes(header[16:18]))
    return size if header.startswith(MAGIC) and size in _PAGE_SIZES else None


def _widened(page_size: int) -> int:
    """Where SQLite has two bytes for it, 1 stands for the largest."""
    return _PAGE_SIZES[-1] if page_size == 1 else page_size


def has_frame(log: int, place: int, page_size: int, salt: bytes) -> bool:
    """The first has the place 1."""
    size = _FRAME.size + _widened(page_size)
    frame = os.pread(log, size, _LOG_HEADER + (place - 1) * size)
    return len(frame) == size and _FRAME.unpack_from(frame)[2] == salt


def log_of(path: Path) -> Log:
    try:
        with open(f"{path}-wal", "rb") as file:
            return read_log(file.fileno())
    except FileNotFoundError:
        return Log({}, 0)


def read_log(file: int) -> Log:
    header = os.pread(file, _LOG_HEADER, 0)
    page_size = int.from_bytes(header[8:12])
    if not header.startswith(LOG_MAGIC) or page_size not in _PAGE_SIZES:
        page_size = PAGE_SIZE
    salt = _salt(file, header, page_size)
    committed: dict[int, bytes] = {}
    pending: dict[int, bytes] = {}
    page_count = 0
    last: _Frame | None = None
    for frame in _frames(file, page_size):
        if frame.number and frame.salt == salt:  # others are from before the log last began anew
            pending[frame.number] = frame.page
            if frame.page_count:
                committed |= pending
                pending = {}
                page_count = last.page_count if last else 0
                last = frame
    # A frame's header is written before its page, so a kill can leave the last commit torn.
    if last and _is_whole(file, last):
        page_count = last.page_count
    return Log(committed, page_count, page_size)


class _Frame(NamedTuple):
    number: int
    page_count: int  # 0 unless it ends a commit
    salt: bytes
    page: bytes
    start: int


def _frames(log: int, page_size: int) -> Iterator[_Frame]:
    size = _FRAME.size + page_size
    for start in range(_LOG_HEADER, os.fstat(log).st_size - size + 1, size):
        frame = os.pread(log, size, start).ljust(size, b"\0")
        yield _Frame._make((*_FRAME.unpack_from(frame), frame[_FRAME.size :], start))


def _is_whole(log: int, frame: _Frame) -> bool:
    """Its checksum goes on from that of the frame before it, or from that of the header."""
    before = frame.start if frame.start == _LOG_HEADER else frame.start - len(frame.page)
    first, second = struct.unpack(">II", os.pread(log, 8, before - 8).ljust(8))
    header = os.pread(log, _FRAME.size, frame.start).ljust(_FRAME.size)
    for one, other in struct.iter_unpack("=II", header[:8] + frame.page):
        first = (first + one + second) & 0xFFFFFFFF
        second = (second + other + first) & 0xFFFFFFFF
    return header[16:] == struct.pack(">II", first, second)


def _salt(log: int, header: bytes, page_size: int) -> bytes | None:
    """The header's. If that is garbled, the one on which the first two whole frames agree."""
    if header.startswith(LOG_MAGIC) and any(header[24:]):
        return header[16:24]
    alike = (one for one, other in pairwise(_frames(log, page_size)) if one.salt == other.salt)
    return next((frame.salt for frame in alike if len(set(frame.salt)) > 1), None)


def _values(record: bytes) -> list[Any]:
    body, at = _varint(record, 0)
    header_end = body
    values: list[Any] = []
    while at < header_end:
        kind, at = _varint(record, at)
        value, size = _value(record, body, kind)
        values.append(value)
        body += size
    if body != len(record):
        raise ValueError("its sizes do not add up")
    return values


def _value(record: bytes, at: int, kind: int) -> tuple[Any, int]:
    """With its size."""
    if kind in _CONSTANTS:
        return _CONSTANTS[kind], 0
    if size := _INTEGER_BYTES.get(kind):
        return int.from_bytes(record[at : at + size], signed=True), size
    if kind == 7:
        return struct.unpack_from(">d", record, at)[0], 8
    if kind < 12:
        raise ValueError("no such type")
    size, is_text = divmod(kind - 12, 2)
    data = record[at : at + size]
    return (data.decode() if is_text else data), size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """With the place that follows it. No number in a store needs the ninth byte."""
    value = 0
    for place in range(at, at + 8):
        value = value << 7 | data[place] & 0x7F
        if data[place] < 0x80:
            return value, place + 1
    raise ValueError("too long")
