"""The steps that have been read, and the reading that goes on between requests.

A step's figures take a pass over its calls, which for a large store is far longer than a page may
wait. So reading is done a rollout at a time on the event loop: by a request for as long as it can
spare, and otherwise in the background, newest step first. A thread would slow every request, which
would wait for the GIL after each query. Figures are published only for a whole step.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from cachetools import LRUCache

from rollfit.core.errors import RollfitError, StoreError
from rollfit.review.figures import StepFigures
from rollfit.review.steps import Step
from rollfit.review.stores import Stores
from rollfit.store.browser import StepKey, StepSize

_PATIENCE = 0.45  # seconds that a request reads before it answers with what there is
_SLICE = 0.01
_IDLE = 1.0
_MOST_LINES = 50_000  # of the steps that were used last; the figures of all are kept


class _Job(NamedTuple):
    size: StepSize  # when it began
    step: Step
    work: Iterator[None]


class Library:
    def __init__(self, stores: Stores) -> None:
        self.stores = stores
        self.sizes: dict[StepKey, StepSize] = {}
        self.figures: dict[StepKey, StepFigures] = {}
        self.failures: dict[StepKey, str] = {}
        self._revision: list[tuple[int, bool]] | None = None
        self._read_at: dict[StepKey, StepSize] = {}
        self._steps: LRUCache[StepKey, Step] = LRUCache(_MOST_LINES, _weight)
        self._as_finished: dict[StepKey, float | None] = {}
        self._jobs: dict[StepKey, _Job] = {}
        self._wanted: StepKey | None = None
        self._requests = 0

    def as_finished(self, keys: Sequence[StepKey], seconds: float) -> dict[StepKey, float | None]:
        """The mean rewards that stand in until steps are read, as many as there is time for."""
        deadline = time.monotonic() + seconds
        for key in reversed(keys):
            if key not in self._as_finished:
                self._as_finished[key] = self.stores.mean_reward(key)
                if time.monotonic() >= deadline:
                    break
        return self._as_finished

    def refresh(self) -> None:
        revision = self.stores.revision()
        if revision == self._revision:
            return
        self.sizes = self.stores.steps()
        self._revision = revision
        for kept in (self.figures, self.failures, self._read_at, self._steps, self._jobs):
            for key in kept.keys() - self.sizes.keys():  # retention took them
                del kept[key]

    def unread(self, keys: Sequence[StepKey]) -> list[StepKey]:
        """Those that have changed since they were read, or never were."""
        return [key for key in keys if self._read_at.get(key) != self.sizes[key]]

    def catch_up(self, keys: Sequence[StepKey], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for key in reversed(self.unread(keys)):
            if not self._read(key, deadline):
                self._wanted = self._wanted or key
                return

    def step(self, key: StepKey, seconds: float = _PATIENCE) -> Step | None:
        """None while its first reading goes on. A later one leaves it as it was, until it ends."""
        is_due = bool(self.unread([key])) or not (key in self._steps or key in self.failures)
        if is_due and not self._read(key, time.monotonic() + seconds):
            self._wanted = key
        return self._steps.get(key)

    def progress(self, key: StepKey) -> int:
        return self._jobs[key].step.progress if key in self._jobs else 0

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    async def keep_reading(self) -> None:
        while True:
            with suppress(StoreError):  # the next request meets it too, and says so
                self.refresh()
            newest_last = sorted(self.sizes, key=lambda key: self.sizes[key].last_finished_at)
            queue = self.unread(newest_last)
            until = time.monotonic() + _IDLE
            while time.monotonic() < until:
                is_busy = self._requests == 0 and self._read_a_slice(queue)
                await asyncio.sleep(0.001 if is_busy else 0.05)

    def _read_a_slice(self, queue: list[StepKey]) -> bool:
        deadline = time.monotonic() + _SLICE
        if self._wanted is not None:
            if self._read(self._wanted, deadline):
                self._wanted = None
            return True
        while queue:
            key = queue[-1]
            if key in self.sizes and self.unread([key]) and not self._read(key, deadline):
                return True
            queue.pop()
        return False

    def _read(self, key: StepKey, deadline: float) -> bool:
        """Whether the reading has ended."""
        if key not in self.sizes:
            return True
        job = self._jobs.pop(key, None)  # one that has raised must not seem to have ended
        try:
            job = job or self._new_job(key)
            if any(time.monotonic() >= deadline for _ in job.work):
                self._jobs[key] = job
                return False
            self._steps[key] = job.step
            self.figures[key] = job.step.figures()
            self.failures.pop(key, None)
        except RollfitError as error:
            self.failures[key] = str(error)
            self.figures.pop(key, None)
            self._steps.pop(key, None)
        self._read_at[key] = job.size if job else self.sizes[key]
        return True

    def _new_job(self, key: StepKey) -> _Job:
        step = self._steps.get(key) or Step(self.stores, key)
        return _Job(self.sizes[key], step, step.read(self.stores.places(key)))


def _weight(step: Step) -> int:
    return min(step.progress + 1, _MOST_LINES)
