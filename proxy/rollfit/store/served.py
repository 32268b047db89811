"""The store's files while a gateway serves them: it locks them, watches them and repairs them.

Once they are open, only the writer's thread calls this.
"""

import errno
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from rollfit import private
from rollfit.core.errors import StoreError
from rollfit.store import schema
from rollfit.store.damage import LOST, is_damage
from rollfit.store.repair import causes, rescue
from rollfit.store.repair.pages import STORE_SUFFIXES, Pages, log_of
from rollfit.store.repair.salvage import check_log, salvage
from rollfit.store.repair.watch import Change, Watch
from rollfit.store.tables import Tables

_OWN_BYTE = 1 << 31  # SQLite's own locks are on bytes near 1 << 30
_RETRY_SECONDS = 10  # after a repair or a rescue that failed, each of which reads the whole file


class ServedStore:
    def __init__(self, named: Path, alert: Callable[[str], None]) -> None:
        """Open or create the store, and prove that it can be written. Raises StoreError."""
        self._named = named.absolute()
        self.path = Path(os.path.realpath(named))
        self.repairs = 0
        self._alert = alert
        self._change: Change | None = None  # the latest that was found and dealt with
        self._refusal: str | None = None  # why nothing may be written
        self._unrepaired: str | None = None  # why damage is still there
        self._retry_at = 0.0
        self._lock = ExitStack()
        self._files = ExitStack()
        try:
            self._start()
        except Exception as error:
            self.close()
            if not (is_damage(error) or isinstance(error, OSError | sqlite3.Error)):
                raise
            cause = causes.explain(error, self.path)
            raise StoreError(f"cannot write the store {named}: {cause}") from None

    def close(self) -> None:
        self._files.close()
        self._lock.close()

    def check(self) -> None:
        """Raises StoreError if the latest look found that the files are no longer the store."""
        if self._refusal:
            raise StoreError(self._refusal)

    def look(self) -> None:
        if self._change and self._change.kind in ("cut", "overwritten"):
            return  # nothing can undo those
        change = self._watch.look()
        if change is None:
            self._change = self._refusal = None
        elif change.kind == "damaged":
            with suppress(StoreError):  # it is tried again at a later look
                self.repair()
        elif change != self._change and time.monotonic() >= self._retry_at:
            self._rescue(change)

    def look_for_the_last_time(self) -> None:
        """A deleted file is gone for good once it is closed, so it must be rescued now."""
        known = self._refusal
        self._retry_at = 0.0
        self.look()
        if self._refusal and self._refusal != known:
            self._alert(self._refusal)

    def empty_log(self) -> None:
        """SQLite does this as it closes, but not while a reader such as the viewer is open.

        The store's file alone would then lack records, and a file put in its place would get them.
        """
        if not self._refusal:
            with suppress(sqlite3.Error):
                self.tables.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def failure(self, error: BaseException) -> StoreError:
        return StoreError(_unwritable(causes.explain(error, self.path)))

    def probe(self, size: int) -> None:
        """Write as much as real records need, through the log into the file. Raises StoreError."""
        if self._unrepaired:
            self.repair()
        db = self.tables.db
        db.execute("PRAGMA wal_checkpoint")
        db.execute("REPLACE INTO state VALUES ('probe', randomblob(?))", (size,))
        self.tables.set_state("probe", True)
        db.execute("PRAGMA wal_checkpoint")

    def repair(self) -> None:
        """Put a salvaged copy in the place of the damaged file. Raises StoreError."""
        if self._unrepaired and time.monotonic() < self._retry_at:
            raise StoreError(self._unrepaired)
        self._alert(f"The store {self.path} is damaged. Calls wait while it is repaired.")
        try:
            self._salvage()
            self._replace()
        except (OSError, sqlite3.Error) as error:
            cause = causes.explain(error, self.path)
            self._unrepaired = _unwritable(f"it is damaged, and to repair it takes a copy: {cause}")
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            raise StoreError(self._unrepaired) from None
        self._unrepaired = None

    def _start(self) -> None:
        if self.path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "")
        # A repair swaps the store's file, and this lock on a file beside it lasts through that.
        lock = self._lock.enter_context(open(f"{self.path}-lock", "w", opener=private.opener))  # noqa: SIM115
        self._take(lambda: fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB))
        if self._repaired.exists():  # a kill came in the middle of a swap
            self._swap()
            return
        if not self.path.exists():
            for copy in rescue.earlier_copies(self.path):
                self._alert(
                    f"The store {self.path} is new and empty, and an earlier one of that name was "
                    f"saved as {copy}. To go on with that one, give it to --store."
                )
        try:
            self._open()
        except Exception as error:
            if not is_damage(error):
                raise
            if shortfall := causes.shortfall(self._file):
                raise StoreError(
                    f"the store {self._named} is {shortfall}. Copy it again, whole, or give "
                    "--store another file. `rollfit export` reads what is left of it."
                ) from None
            if not self._salvage():  # so nothing says that the file is ours
                self._draft.unlink()
                raise
            self._replace()

    def _open(self) -> None:
        """If this fails, the files that it has opened stay open, so that they can be salvaged."""
        # Closing any descriptor of the file drops all of this process's locks on it, SQLite's too.
        self._file = self._keep_open(self.path, os.O_RDWR | os.O_CREAT)
        self._lock_file()
        after_db = self._files.enter_context(ExitStack())
        db = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        self._files.enter_context(closing(db))
        check_log(db, self.path)
        schema.prepare(db, self.path)
        for suffix in STORE_SUFFIXES:  # an earlier release let anyone read them
            private.restrict(Path(f"{self.path}{suffix}"))
            private.restrict(Path(self._damaged + suffix))
        self.tables = Tables(db)
        self.tables.set_state("probe", True)
        self._lock_file()  # SQLite lets go of the whole file until it has a log
        self._log = self._keep_open(f"{self.path}-wal", os.O_RDWR)
        index = os.open(f"{self.path}-shm", os.O_RDONLY)
        after_db.callback(os.close, index)  # SQLite has locks on this one too
        self._watch = Watch(self._named, self.path, self._file, self._log, index)

    def _keep_open(self, name: str | Path, flags: int) -> int:
        descriptor = os.open(name, flags, 0o600)  # SQLite gives its other files the same mode
        self._files.callback(os.close, descriptor)
        return descriptor

    def _lock_file(self) -> None:
        """This lock is on the store's own file, so it holds under any name that the file has."""
        self._take(lambda: fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _OWN_BYTE))

    def _take(self, lock: Callable[[], object]) -> None:
        """Stored prompts point at earlier rows, which a second writer could remove."""
        try:
            lock()
        except (BlockingIOError, PermissionError):
            raise StoreError(
                f"another rollfit is serving from {self._named}, under this name or another. Give "
                "each its own --store."
            ) from None

    @property
    def _draft(self) -> Path:
        return Path(f"{self.path}-repairing")

    @property
    def _repaired(self) -> Path:
        """The draft once it is whole. It has this name only until the swap ends."""
        return Path(f"{self.path}-repaired")

    @property
    def _damaged(self) -> str:
        return f"{self.path}-damaged"

    def _salvage(self) -> int:
        """Returns the number of whole records."""
        self._draft.unlink(missing_ok=True)
        try:
            self._draft.touch(0o600)
            with closing(sqlite3.connect(self._draft, isolation_level=None)) as copy:
                return salvage(Pages(self._file, log_of(self.path)), copy)
        except BaseException:
            self._draft.unlink(missing_ok=True)
            raise

    def _replace(self) -> None:
        for suffix in STORE_SUFFIXES:
            Path(self._damaged + suffix).unlink(missing_ok=True)
        self._draft.rename(self._repaired)
        self._swap()

    def _swap(self) -> None:
        """Put the repaired file in place. After a kill at any point, this can be run again."""
        for suffix in STORE_SUFFIXES:
            with suppress(FileNotFoundError):
                Path(f"{self.path}{suffix}").rename(self._damaged + suffix)
        self._repaired.rename(self.path)
        self._files.close()
        self.repairs += 1
        try:
            self._open()
        except (OSError, sqlite3.Error) as error:
            cause = f"after a repair, {causes.explain(error, self.path)} Then restart rollfit."
            self._change = Change("cut", cause)
            self._refusal = _unwritable(cause)
            raise
        query = f"SELECT count(*) FROM {{}} WHERE checksum = {LOST}"
        calls, finishes = (
            self.tables.db.execute(query.format(table)).fetchone()[0]
            for table in ("calls", "rollouts")
        )
        self._alert(
            f"The store {self.path} was damaged, and is repaired. Calls lost: {calls}. Finishes "
            f"lost: {finishes}. `rollfit export` names their rollouts, which are not trained on. "
            f"Check the disk. The damaged file is kept as {self._damaged}."
        )

    def _rescue(self, change: Change) -> None:
        try:
            remedy = rescue.rescue(change.kind, self.tables.db, self.path, self._file, self._log)
            self._change = change
        except (OSError, sqlite3.Error) as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            remedy = (
                f"Its calls exist only in this process, and a copy of them failed: {error}. Leave "
                "rollfit running, and make room in the store's folder or in the temporary one."
            )
        self._refusal = _unwritable(f"{change.cause}. {remedy}")


def _unwritable(cause: str) -> str:
    return f"The store cannot be written: {cause}"
