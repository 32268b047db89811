"""The one thread that writes. Whatever queues up during a commit shares the next one."""

import asyncio
import fcntl
import queue
import sqlite3
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from rollfit.core.errors import StoreError
from rollfit.store import schema
from rollfit.store.tables import Tables

T = TypeVar("T")
_Job = tuple[Callable[[Tables], Any], "asyncio.Future[Any]"]
_MOST_PER_COMMIT = 256


class Writer:
    def __init__(self, path: Path) -> None:
        """Open or create the store, and prove that it can be written. Raises StoreError."""
        self.path = path
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        with ExitStack() as stack:
            try:
                self._tables = self._open(stack)
            except BlockingIOError:
                raise StoreError(
                    f"another rollfit is serving from {path}. Give each its own --store."
                ) from None
            except OSError as error:
                raise _unwritable(path, error.strerror) from None
            except sqlite3.Error as error:
                raise _unwritable(path, error) from None
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._commit_until_closed, name="store", daemon=True)
        self._thread.start()

    def _open(self, stack: ExitStack) -> Tables:
        if self.path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        # Stored prompts point at earlier rows, which a second writer could remove.
        lock = stack.enter_context(open(f"{self.path}-lock", "w"))  # noqa: SIM115
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        db = sqlite3.connect(self.path.absolute(), isolation_level=None, check_same_thread=False)
        stack.enter_context(closing(db))
        schema.prepare(db, self.path)
        tables = Tables(db)
        tables.set_state("probe", True)
        return tables

    def submit(self, job: Callable[[Tables], T]) -> "asyncio.Future[T]":
        """The future resolves after the commit. Cancelling it does not cancel the write."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        """Commit what is queued, then close."""
        self._jobs.put(None)
        self._thread.join()
        self._resources.close()

    def _commit_until_closed(self) -> None:
        while True:
            taken = [self._jobs.get()]
            while not self._jobs.empty() and len(taken) < _MOST_PER_COMMIT:
                taken.append(self._jobs.get())
            if jobs := [job for job in taken if job]:
                results = self._commit(jobs)
                _, future = jobs[0]
                with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                    future.get_loop().call_soon_threadsafe(_resolve, jobs, results)
            if None in taken:
                return

    def _commit(self, jobs: list[_Job]) -> list[Any]:
        db = self._tables.db
        try:
            db.execute("BEGIN")
            results = [self._run(job) for job, _ in jobs]
            db.execute("COMMIT")
        except sqlite3.Error as error:
            self._tables.forget_prefixes()
            with suppress(sqlite3.Error):
                db.rollback()
            message = f"The store cannot be written: {error}. Free some space on its volume."
            return [StoreError(message) for _ in jobs]
        return results

    def _run(self, job: Callable[[Tables], Any]) -> Any:
        try:
            return job(self._tables)
        except sqlite3.Error:
            raise
        except Exception as error:  # one job's own failure must not fail its neighbours
            return error


def _unwritable(path: Path, cause: object) -> StoreError:
    return StoreError(
        f"cannot write the store {path}: {cause}. Give --store a file in a folder "
        "that exists and is writable."
    )


def _resolve(jobs: list[_Job], results: list[Any]) -> None:
    for (_, future), result in zip(jobs, results, strict=True):
        if future.cancelled():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
