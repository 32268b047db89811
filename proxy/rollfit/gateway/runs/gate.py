"""Hold one run's new calls during a weight update, and know when those in flight have drained."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from rollfit.core.drop import Drop, DropError, failure
from rollfit.gateway.runs.weights import Weights
from rollfit.gateway.stages import Arrival


def shutting_down() -> Drop:
    return failure("aborted", "rollfit is shutting down. Send the call again.")


class GateState(Struct, frozen=True):
    """What a restart keeps of a gate."""

    weights: Weights = Weights()
    paused_at: float | None = None  # Unix time
    earlier_pauses: float = 0.0  # seconds, of those that have ended
    resume_ended_pause: bool = False  # the latest one did; its retry must get the same answer


class Gate:
    def __init__(self, state: GateState) -> None:
        self.state = state
        self.pauses = 0  # lets a call tell whether a pause began while it ran
        self.left_calls_running = False  # the pause returned before they had drained
        self.held = 0
        self.passing: dict[object, Arrival | None] = {}  # calls in flight, or trials of replicas
        self._closing = False
        self._changed = asyncio.Event()
        self._drained = asyncio.Event()

    @property
    def weights(self) -> Weights:
        return self.state.weights

    @property
    def paused(self) -> bool:
        return self.state.paused_at is not None

    @property
    def in_flight(self) -> int:
        return len(self.passing)

    @property
    def paused_seconds(self) -> float:
        """The age of the present pause."""
        if self.state.paused_at is None:
            return 0.0
        return max(0.0, time.time() - self.state.paused_at)

    @property
    def pause_clock(self) -> float:
        """Seconds on a clock that runs only during pauses."""
        return self.state.earlier_pauses + self.paused_seconds

    def change(self, state: GateState) -> None:
        was_paused = self.paused
        self.state = state
        if self.paused and not was_paused:
            self.pauses += 1
        if not self.paused:
            self.left_calls_running = False
            self._wake()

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

    async def drain(self, timeout: float) -> None:
        if self.in_flight:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)
        self.left_calls_running = self.paused and self.in_flight > 0

    def close(self) -> None:
        """No resume can arrive once the server stops listening, so held calls end now."""
        self._closing = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
