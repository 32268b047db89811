"""Read a store that may be written, migrated or damaged at the same time.

Each read runs in a short transaction, and so sees one state of the store. Long listings go a page
at a time, since a transaction that stayed open would keep the writer's log from being emptied.
"""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from rollfit.core.errors import StoreError
from rollfit.store import schema
from rollfit.store.damage import DamageError, DamageReport, is_damage
from rollfit.store.repair import causes
from rollfit.store.repair.salvage import check_log, temporary_copy

T = TypeVar("T")

PAGE = 200  # rows

# Given a cursor, which is a row's `seq`, it gives the page of cursors that follow.
Listing = Callable[[sqlite3.Connection, int], list[int]]


class SnapshotReader:
    """A read-only connection, on which `Reader` and `Browser` build their queries.

    At the first sign of damage, what is whole in the file is copied to a temporary store. Reading
    goes on there, and `losses` names what was lost. With `salvages=False` it raises DamageError
    instead, so that the gateway can repair the file itself.
    """

    def __init__(self, path: str | Path, *, salvages: bool = True) -> None:
        self._path = path = Path(path)
        self._salvages = salvages
        self.losses = DamageReport()
        self._first_version: int | None = None
        with self._reading():
            if not path.is_file():
                raise StoreError(f"there is no store at {path}. Give --store the gateway's file.")
            self._db = sqlite3.connect(_read_only_uri(path), uri=True, isolation_level=None)
        try:
            try:
                with self._reading():
                    if salvages:  # otherwise its gateway has done this
                        check_log(self._db, path)
                    schema.view(self._db, path)
                    self._first_version = self._version()
            except DamageError as damage:
                self._salvage(damage)
        except BaseException:
            self._db.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def _each(
        self, listing: Listing, after: int, read: Callable[[int], T | None]
    ) -> Iterator[tuple[int, T]]:
        """Each listed cursor with what `read` makes of it, leaving out None."""
        while True:
            try:
                with self._snapshot():
                    page = listing(self._db, after)
                for seq in page:
                    with self._snapshot():
                        found = read(seq)
                    after = seq
                    if found is not None:
                        yield seq, found
            except DamageError as damage:
                self._salvage(damage)
                continue  # the page itself may have been garbled
            if len(page) < PAGE:
                return

    def _check_removed(self, table: str, seq: int) -> None:
        """Raises DamageError, unless retention can have taken this row that is not there."""
        query = "SELECT ? BETWEEN 1 AND value FROM state WHERE name = ?"
        if mark := self._db.execute(query, (seq, f"{table}_removed")).fetchone():
            is_explained = bool(mark[0])
        else:  # format 1 kept no mark
            is_explained = self._version() != self._first_version
        if not is_explained:
            raise DamageError("a row is missing")

    def _version(self) -> int:
        """Changes whenever a gateway has written."""
        return int(self._db.execute("PRAGMA data_version").fetchone()[0])

    def _read(self, read: Callable[[], T]) -> T:
        """In one snapshot, and once more after a salvage."""
        try:
            with self._snapshot():
                return read()
        except DamageError as damage:
            self._salvage(damage)
        with self._snapshot():
            return read()

    def _salvage(self, damage: DamageError) -> None:
        if not self._salvages:
            raise damage
        self._salvages = False
        # An open read keeps a live gateway from emptying its log while the pages are copied.
        with suppress(sqlite3.Error, UnicodeDecodeError):
            self._db.execute("BEGIN")
            self._db.execute("PRAGMA user_version")
        try:
            copy = temporary_copy(self._path)
            with self._path.open("rb") as file:
                shortfall = causes.shortfall(file.fileno())
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"the store {self._path} is damaged, and what is whole in it cannot be copied to "
                f"the temporary folder: {error}. Set TMPDIR to a folder with room for the store."
            ) from None
        if copy is None and shortfall:
            raise StoreError(
                f"the store {self._path} is {shortfall}, and has no whole record. Copy it again."
            )
        if copy is None:
            raise damage
        self._db.close()
        self._db = copy
        self.losses.cause = f"The store {self._path} is {shortfall or 'damaged'}"

    @contextmanager
    def _snapshot(self) -> Iterator[None]:
        with self._reading():
            self._db.execute("BEGIN")
            try:
                yield
            finally:
                self._db.rollback()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            kind = DamageError if is_damage(error) else StoreError
            if kind is StoreError and not isinstance(error, sqlite3.Error | OSError):
                raise
            cause = causes.explain(error, self._path)
            raise kind(f"cannot read the store {self._path}: {cause}") from None


def page_of_calls(db: sqlite3.Connection, after: int, rollout_id: str | None) -> list[int]:
    if rollout_id is None:
        return _page(db, "calls", after)
    # Without NOTNULL, some versions of SQLite would not use the index.
    return _page(db, "calls", after, "rollout_id = ? AND rollout_id NOTNULL", rollout_id)


def page_of_rollouts(
    db: sqlite3.Connection, after: int, step: int | None, rollout_ids: Sequence[str] = ()
) -> list[int]:
    """`rollout_ids` takes the place of `step`, if it is given."""
    if rollout_ids:
        among = f"rollout_id IN ({', '.join('?' * len(rollout_ids))})"
        return _page(db, "rollouts INDEXED BY rollouts_by_attempt", after, among, *rollout_ids)
    if step is None:
        return _page(db, "rollouts", after)
    page = _page(db, "rollouts", after, "step = ?", step)
    # An index has no checksum. A step's rows lie close together, so the table can confirm them.
    start = max(after, page[0] - PAGE) if page else after
    end = page[-1] if page else after
    if len(page) < PAGE:
        end = min(end + PAGE, 2**63 - 1)
    if page != _page(db, "rollouts", start, "seq <= ? AND +step = ?", end, step):
        raise DamageError("the index of steps differs from the table")
    return page


def ascending(rows: Iterable[Sequence[Any]], after: int = 0) -> list[int]:
    """The `seq` in each of these rows. Raises DamageError unless each is above the last."""
    found = []
    for (seq,) in rows:
        if not isinstance(seq, int) or seq <= after:
            raise DamageError("rows are out of order")
        found.append(after := seq)
    return found


def _page(
    db: sqlite3.Connection, table: str, after: int, condition: str = "1", *arguments: object
) -> list[int]:
    query = f"SELECT seq FROM {table} WHERE seq > ? AND {condition} ORDER BY seq LIMIT {PAGE}"
    return ascending(db.execute(query, (after, *arguments)), after)


def _read_only_uri(path: Path) -> str:
    path = path.resolve()  # the log is beside the file itself, and not beside a link to it
    uri = path.as_uri()
    if os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists():
        return f"{uri}?mode=ro"
    # SQLite needs to create its log files even to read, unless told that nothing is writing.
    return f"{uri}?immutable=1"
