"""Hold new calls during a weight update, and know when those in flight have drained."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from rollfit.core.errors import HttpError
from rollfit.gateway.draft import Draft, DropError


def shutting_down() -> DropError:
    return DropError("aborted", HttpError(503, "rollfit is shutting down. Send the call again."))


class Gate:
    def __init__(self) -> None:
        self.weight_version: str | int | None = None
        self.paused = False
        self.pauses = 0  # lets a call tell whether a pause began while it ran
        self.in_flight = 0
        self._closing = False
        self._changed = asyncio.Event()
        self._drained = asyncio.Event()

    @asynccontextmanager
    async def passage(self, draft: Draft) -> AsyncIterator[int]:
        """Wait out any pause, then count as in flight. Gives the number of pauses so far."""
        if self.paused:
            await self._hold(draft)
        self.in_flight += 1
        self._drained.clear()
        try:
            yield self.pauses
        finally:
            self.in_flight -= 1
            if not self.in_flight:
                self._drained.set()

    async def pause(self, timeout: float) -> None:
        self.pauses += not self.paused
        self.paused = True
        if self.in_flight:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)

    def resume(self) -> None:
        self.paused = False
        self._wake()

    def close(self) -> None:
        """No resume can arrive once the server stops listening, so held calls end now."""
        self._closing = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _hold(self, draft: Draft) -> None:
        since = time.perf_counter()
        try:
            while self.paused:
                if self._closing:
                    raise shutting_down()
                await self._changed.wait()
        finally:
            draft.paused_seconds += time.perf_counter() - since
