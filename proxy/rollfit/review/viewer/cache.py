"""The steps that have been read, and the reading that goes on between requests.

A step's figures take a pass over its calls, which for a large store is far longer than a page may
wait. So steps are read one rollout at a time, on the event loop. A request reads for as long as it
can spare, and the rest is read in the background, newest step first. A step's figures appear only
once it is whole.

A background thread would slow every request, which would wait for the GIL after each query.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from cachetools import LRUCache

from rollfit.core.errors import RollfitError, StoreError
from rollfit.review.reading.steps import StepFigures, StepRollouts
from rollfit.review.reading.stores import Stores
from rollfit.review.viewer.surveys import Surveys
from rollfit.store.browser import StepKey, StepSize

_REQUEST_SECONDS = 0.45  # for so long a request reads, before it answers with what there is
_SLICE_SECONDS = 0.01  # for so long the background reads, before it lets requests in
_REFRESH_SECONDS = 1.0  # so often the background looks for new rollouts
_MOST_SUMMARIES = 50_000  # of the steps that were used last. The figures of all steps are kept.


class _StepReading(NamedTuple):
    """A reading that has begun and not ended."""

    size: StepSize  # the step's, when it began
    step: StepRollouts
    work: Iterator[None]


class StepCache:
    def __init__(self, stores: Stores) -> None:
        self.stores = stores
        self._requests = 0
        self._forget_all()

    def _forget_all(self) -> None:
        self.sizes: dict[StepKey, StepSize] = {}  # of every step in the stores
        self.figures: dict[StepKey, StepFigures] = {}
        self.failures: dict[StepKey, str] = {}  # why a step has no figures
        self.surveys = Surveys(lambda: self.sizes)
        self._revision: list[tuple[int, bool]] | None = None
        self._sizes_when_read: dict[StepKey, StepSize] = {}
        self._steps: LRUCache[StepKey, StepRollouts] = LRUCache(_MOST_SUMMARIES, _weight)
        self._quick_rewards: dict[StepKey, float | None] = {}
        self._readings: dict[StepKey, _StepReading] = {}
        self._wanted: StepKey | None = None  # a page waits for this one, so it is read first

    def refresh(self) -> None:
        """Find out which steps the stores have now."""
        is_same = False
        try:
            is_same = not self.stores.reopen_if_replaced()
        finally:
            if not is_same:
                self._forget_all()
        revision = self.stores.revision()
        if revision == self._revision:
            return
        self.sizes = self.stores.steps()
        self._revision = revision
        tables = (self.figures, self.failures, self._sizes_when_read, self._steps, self._readings)
        for table in tables:
            for key in table.keys() - self.sizes.keys():  # retention has removed these
                del table[key]

    def step(self, key: StepKey, seconds: float = _REQUEST_SECONDS) -> StepRollouts | None:
        """None until its first reading has ended. During a later one, it is as it was before."""
        is_at_hand = key in self._steps or key in self.failures
        is_due = self._is_outdated(key) or not is_at_hand
        if is_due and not self._read(key, time.monotonic() + seconds):
            self._wanted = key
        return self._steps.get(key)

    def catch_up(self, keys: Sequence[StepKey], seconds: float) -> None:
        """Read these steps, from the last to the first, until the time is up."""
        deadline = time.monotonic() + seconds
        for key in reversed(keys):
            if self._is_outdated(key) and not self._read(key, deadline):
                self._wanted = self._wanted or key
                return

    def quick_rewards(self, keys: Sequence[StepKey], seconds: float) -> dict[StepKey, float | None]:
        """Mean rewards that stand in for steps not yet read, for as many as there is time for."""
        deadline = time.monotonic() + seconds
        for key in reversed(keys):
            if key not in self._quick_rewards:
                self._quick_rewards[key] = self.stores.mean_reward(key)
                if time.monotonic() >= deadline:
                    break
        return self._quick_rewards

    def progress(self, key: StepKey) -> int:
        """How many rollouts of a step have been read, while its reading goes on."""
        return self._readings[key].step.progress if key in self._readings else 0

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Nothing is read in the background meanwhile."""
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    async def keep_reading(self) -> None:
        while True:
            with suppress(StoreError):  # the next request meets this error too, and shows it
                self.refresh()
            queue = list(filter(self._is_outdated, self.sizes))
            queue.sort(key=lambda key: self.sizes[key].last_finished_at)
            until = time.monotonic() + _REFRESH_SECONDS
            while time.monotonic() < until:
                is_busy = self._requests == 0 and self._read_a_slice(queue)
                await asyncio.sleep(0.001 if is_busy else 0.05)

    def _is_outdated(self, key: StepKey) -> bool:
        """Whether the step has changed since it was read, or never was read."""
        return key in self.sizes and self._sizes_when_read.get(key) != self.sizes[key]

    def _read_a_slice(self, queue: list[StepKey]) -> bool:
        """Takes steps off the end of the queue. Returns whether there may be more to read."""
        deadline = time.monotonic() + _SLICE_SECONDS
        if self._wanted is not None:
            if self._read(self._wanted, deadline):
                self._wanted = None
            return True
        if self.surveys.go_on(deadline):
            return True
        while queue:
            if self._is_outdated(queue[-1]) and not self._read(queue[-1], deadline):
                return True
            queue.pop()
        return False

    def _read(self, key: StepKey, deadline: float) -> bool:
        """Begin the reading of a step, or go on with it. Returns whether it has ended."""
        if key not in self.sizes:
            return True
        # It is taken out, because a generator that has raised would later seem to have ended.
        reading = self._readings.pop(key, None)
        try:
            reading = reading or self._begin_reading(key)
            for _ in reading.work:
                if time.monotonic() >= deadline:
                    self._readings[key] = reading
                    return False
            self._steps[key] = reading.step
            self.figures[key] = reading.step.figures()
            self.failures.pop(key, None)
        except RollfitError as error:
            self.failures[key] = str(error)
            self.figures.pop(key, None)
            self._steps.pop(key, None)
        self._sizes_when_read[key] = reading.size if reading else self.sizes[key]
        return True

    def _begin_reading(self, key: StepKey) -> _StepReading:
        step = self._steps.get(key) or StepRollouts(self.stores, key)
        return _StepReading(self.sizes[key], step, step.read(self.stores.locations(key)))


def _weight(step: StepRollouts) -> int:
    """Capped, since the cache would refuse a step that is larger than all of it."""
    return min(step.progress + 1, _MOST_SUMMARIES)
