"""Hold new calls during a weight update, and know when those in flight have drained."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rollfit.core.drop import Drop, DropError, failure
from rollfit.gateway.stages import Arrival
from rollfit.gateway.weights import Weights


def shutting_down() -> Drop:
    return failure("aborted", "rollfit is shutting down. Send the call again.")


class Gate:
    def __init__(self) -> None:
        self.weights = Weights()
        self.paused = False
        self.pauses = 0  # lets a call tell whether a pause began while it ran
        self.pause_lost = False  # a restart ended one, and the trainer has not resumed since
        self.left_calls_running = False  # the pause returned before they had drained, or was lost
        self.held = 0
        self.passing: dict[object, Arrival | None] = {}  # calls in flight, or trials of replicas
        self._paused_at = 0.0
        self._closing = False
        self._changed = asyncio.Event()
        self._drained = asyncio.Event()

    @property
    def in_flight(self) -> int:
        return len(self.passing)

    @property
    def paused_seconds(self) -> float:
        return time.monotonic() - self._paused_at if self.paused else 0.0

    async def wait_until_open(self) -> None:
        """Raises DropError if the gateway shuts down first."""
        self.held += 1
        try:
            while self.paused:
                if self._closing:
                    raise DropError(shutting_down())
                await self._changed.wait()
        finally:
            self.held -= 1

    @contextmanager
    def passage(self, arrival: Arrival | None = None) -> Iterator[None]:
        """Count as in flight, so that a pause waits for the block to end."""
        key = object()
        self.passing[key] = arrival
        self._drained.clear()
        try:
            yield
        finally:
            del self.passing[key]
            if not self.passing:
                self._drained.set()

    def pause(self) -> None:
        if not self.paused:
            self.pauses += 1
            self._paused_at = time.monotonic()
        self.paused = True

    def lose_pause(self) -> None:
        """The trainer takes the gateway to be paused, and may be loading weights at any moment."""
        self.pause_lost = True
        self.left_calls_running = True

    async def drain(self, timeout: float) -> None:
        if self.in_flight:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)
        self.left_calls_running = self.paused and self.in_flight > 0

    def resume(self) -> None:
        self.paused = False
        self.pause_lost = False
        self.left_calls_running = False
        self._wake()

    def close(self) -> None:
        """No resume can arrive once the server stops listening, so held calls end now."""
        self._closing = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
