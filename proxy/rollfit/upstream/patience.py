"""How long to wait for a server, and when to try again."""

import asyncio
import time
from collections.abc import Callable
from types import TracebackType

_STEPS = 40


class Patience:
    """A time limit that does not blame a server for the time in which rollfit was not looking.

    Say that the event loop stalls for 20 s, and the server answers in the first of them. asyncio's
    own 10 s limit then cancels the wait before the answer is read. This limit is counted off in 40
    steps instead, and a stall costs one step however long it is.

    Use it as `asyncio.timeout`. It starts over whenever `progress` returns another value.
    """

    __slots__ = ("_limit", "_progress", "_step", "_timer")

    def __init__(self, seconds: float, progress: Callable[[], object] = lambda: None) -> None:
        self._step = seconds / _STEPS
        self._progress = progress
        self._limit = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._limit.__aenter__()
        self._wait(_STEPS, self._progress())

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._timer.cancel()
        await self._limit.__aexit__(kind, error, traceback)

    def _wait(self, steps: int, seen: object) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._step, self._look, steps, seen)

    def _look(self, steps: int, seen: object) -> None:
        if (progress := self._progress()) != seen:
            self._wait(_STEPS, progress)
        elif steps > 1:
            self._wait(steps - 1, seen)
        else:
            self._limit.reschedule(0)


class Backoff:
    """When to try again something that has failed, for callers that poll and must not sleep."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._delay = first
        self._longest = longest
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def put_off(self) -> None:
        """Put the next try off, by twice as long as the last time."""
        self._due = time.monotonic() + self._delay
        self._delay = min(2 * self._delay, self._longest)

    def reset(self) -> None:
        self._delay = self._first
