"""The one thread that writes. Whatever queues up during a commit shares the next one."""

import asyncio
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rollfit.core.errors import StoreError
from rollfit.store.damage import is_damage
from rollfit.store.served import ServedStore
from rollfit.store.tables import Tables

T = TypeVar("T")
_MOST_PER_COMMIT = 256
_LOOK_SECONDS = 0.25  # between looks at the files, so that a busy store pays nothing for them


class _Job(NamedTuple):
    run: Callable[[Tables], Any]
    future: "asyncio.Future[Any]"
    is_upkeep: bool  # it runs alone, and in no transaction
    is_one_statement: bool = False  # so that alone it needs no transaction either


class Writer:
    def __init__(self, path: Path, alert: Callable[[str], None] = lambda _: None) -> None:
        """Raises StoreError. `alert` is told of repairs, on any thread."""
        self._store = ServedStore(path, alert)
        self.path = self._store.path
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._look_at = 0.0
        self._thread = threading.Thread(target=self._commit_until_closed, name="store", daemon=True)
        self._thread.start()

    @property
    def repairs(self) -> int:
        return self._store.repairs

    def submit(
        self, job: Callable[[Tables], T], *, is_one_statement: bool = False
    ) -> "asyncio.Future[T]":
        """The future resolves after the commit. Cancelling it does not cancel the write."""
        return self._queue(job, is_upkeep=False, is_one_statement=is_one_statement)

    def look(self) -> "asyncio.Future[None]":
        """Fails if the path now leads to another file. It waits for no lock."""
        return self._queue(lambda _: None, is_upkeep=True)

    def probe(self, size: int) -> "asyncio.Future[None]":
        """Fails unless records of this many bytes can be written."""
        return self._queue(lambda _: self._store.probe(size), is_upkeep=True)

    def repair(self, repairs: int) -> "asyncio.Future[None]":
        """For damage that a reader met after that many repairs."""

        def job(_: Tables) -> None:
            if self.repairs == repairs:
                self._store.repair()

        return self._queue(job, is_upkeep=True)

    def close(self) -> None:
        """Commit what is queued, then close."""
        self._jobs.put(None)
        self._thread.join()
        self._store.empty_log()
        self._store.close()

    def _queue(
        self, run: Callable[[Tables], T], *, is_upkeep: bool, is_one_statement: bool = False
    ) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put(_Job(run, future, is_upkeep, is_one_statement))
        return future

    def _commit_until_closed(self) -> None:
        while True:
            taken = [self._jobs.get()]
            while not self._jobs.empty() and len(taken) < _MOST_PER_COMMIT:
                taken.append(self._jobs.get())
            if jobs := [job for job in taken if job and not job.is_upkeep]:
                self._settle(jobs, partial(self._commit, jobs))
            for job in taken:
                if job and job.is_upkeep:
                    self._look_at = 0.0
                    self._settle([job], partial(self._run_alone, job))
            if None in taken:
                self._store.look_for_the_last_time()
                return

    def _settle(self, jobs: list[_Job], work: Callable[[], list[Any]]) -> None:
        try:
            results = self._despite_damage(work)
        except Exception as error:
            if not isinstance(error, StoreError) or is_damage(error):
                error = self._store.failure(error)
            results = [StoreError(str(error)) for _ in jobs]
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            jobs[0].future.get_loop().call_soon_threadsafe(_resolve, jobs, results)

    def _despite_damage(self, work: Callable[[], list[Any]]) -> list[Any]:
        store = self._store
        if time.monotonic() >= self._look_at:
            store.look()
            self._look_at = time.monotonic() + _LOOK_SECONDS
        store.check()
        repairs = store.repairs
        try:
            return work()
        except Exception as error:
            store.look()  # which may know the true cause
            store.check()
            if not is_damage(error):
                raise
        if store.repairs == repairs:
            store.repair()
        return work()

    def _commit(self, jobs: list[_Job]) -> list[Any]:
        tables = self._store.tables
        try:
            if len(jobs) == 1 and jobs[0].is_one_statement:
                return [_run(jobs[0], tables)]
            # SQLite does not wait for another's lock once a transaction has read.
            tables.db.execute("BEGIN IMMEDIATE")
            results = [_run(job, tables) for job in jobs]
            tables.db.execute("COMMIT")
        except Exception:
            tables.forget_counts()
            with suppress(sqlite3.Error):
                tables.db.rollback()
            raise
        return results

    def _run_alone(self, job: _Job) -> list[Any]:
        return [job.run(self._store.tables)]


def _run(job: _Job, tables: Tables) -> Any:
    try:
        return job.run(tables)
    except Exception as error:
        if isinstance(error, sqlite3.Error) or is_damage(error):
            raise
        return error  # one job's own failure must not fail its neighbours


def _resolve(jobs: list[_Job], results: list[Any]) -> None:
    for job, result in zip(jobs, results, strict=True):
        if job.future.cancelled():
            continue
        if isinstance(result, Exception):
            job.future.set_exception(result)
        else:
            job.future.set_result(result)
