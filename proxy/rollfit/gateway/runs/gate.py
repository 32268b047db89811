"""Hold one run's new calls during a weight update, and know when those in flight have drained."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress

from msgspec import Struct

from rollfit.core.drop import Drop, DropError, failure
from rollfit.gateway.runs.weights import Version, Weights
from rollfit.gateway.stages import Arrival

_SHORTEST_WAIT = 0.05  # seconds between two looks at a clock that may be standing still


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
        self.versions: list[Version] = [state.weights.version]  # one more for each new salt
        self.held = 0
        self.passing: dict[object, Arrival | None] = {}  # calls in flight, or trials of replicas
        self._stopped_at: float | None = None  # the `call_clock`
        self._earlier_stops = 0.0  # seconds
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

    @property
    def call_clock(self) -> float:
        """Seconds on a clock that stands still while a server may have suspended its calls.

        It runs while a pause waits for them, or a hung server could hold that pause for ever.
        """
        return time.perf_counter() - self.stopped_seconds

    @property
    def stopped_seconds(self) -> float:
        """For how long the `call_clock` has stood still in all."""
        if self._stopped_at is None:
            return self._earlier_stops
        return self._earlier_stops + time.perf_counter() - self._stopped_at

    def timeout(self, seconds: float | None) -> AbstractAsyncContextManager[object]:
        """As `asyncio.timeout`, by the `call_clock`."""
        if seconds is None:
            return asyncio.timeout(None)
        return self._timeout_at(self.call_clock + seconds)

    @asynccontextmanager
    async def _timeout_at(self, deadline: float) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if (left := deadline - self.call_clock) > 0:
                timer = loop.call_later(max(left, _SHORTEST_WAIT), look)
            else:
                limit.reschedule(0)

        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(deadline - self.call_clock, look)
            try:
                yield
            finally:
                timer.cancel()

    def change(self, state: GateState) -> None:
        was_paused = self.paused
        if state.weights != self.weights:
            self.versions.append(state.weights.version)
        self.state = state
        if self.paused and not was_paused:
            self.pauses += 1
        if not self.paused:
            self.left_calls_running = False
            self._run_clock()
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
        self._run_clock()
        if self.in_flight:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)
        self.left_calls_running = self.paused and self.in_flight > 0
        if self.left_calls_running:
            self._stopped_at = self._stopped_at or time.perf_counter()

    def close(self) -> None:
        """No resume can arrive once the server stops listening, so held calls end now."""
        self._closing = True
        self._wake()

    def _run_clock(self) -> None:
        self._earlier_stops = self.stopped_seconds
        self._stopped_at = None

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
