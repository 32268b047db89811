"""Hold new calls during a weight update, and know when those in flight have drained."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rollfit.core.drop import Drop, DropError, failure
from rollfit.gateway.weights import Weights


def shutting_down() -> Drop:
    return failure("aborted", "rollfit is shutting down. Send the call again.")


class Gate:
    def __init__(self) -> None:
        self.weights = Weights()
        self.paused = False
        self.pauses = 0  # lets a call tell whether a pause began while it ran
        self.left_calls_running = False  # this pause has returned before they had drained
        self.in_flight = 0
        self._closing = False
        self._changed = asyncio.Event()
        self._drained = asyncio.Event()

    async def wait_until_open(self) -> None:
        """Raises DropError if the gateway shuts down first."""
        while self.paused:
            if self._closing:
                raise DropError(shutting_down())
            await self._changed.wait()

    @contextmanager
    def passage(self) -> Iterator[None]:
        """Count as in flight, so that a pause waits for the block to end."""
        self.in_flight += 1
        self._drained.clear()
        try:
            yield
        finally:
            self.in_flight -= 1
            if not self.in_flight:
                self._drained.set()

    def pause(self) -> None:
        if not self.paused:
            self.pauses += 1
        self.paused = True

    async def drain(self, timeout: float) -> None:
        if self.in_flight:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)
        self.left_calls_running = self.paused and self.in_flight > 0

    def resume(self) -> None:
        self.paused = False
        self.left_calls_running = False
        self._wake()

    def close(self) -> None:
        """No resume can arrive once the server stops listening, so held calls end now."""
        self._closing = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
