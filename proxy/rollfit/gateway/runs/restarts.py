"""Notice replicas that have restarted since the trainer last resumed.

Such a server has loaded the weights that it was launched with, and not the trainer's. Two things
count as evidence: it answers after it had refused connections, which upstream/client.py sees, or
its metrics give a later start of its process. A timeout is none, since a busy server has those too.
"""

import asyncio
import re
from contextlib import suppress

from rollfit.core.errors import StoreError
from rollfit.gateway.record.recorder import Recorder
from rollfit.upstream.client import Upstream
from rollfit.upstream.replicas import Replica

_START = re.compile(rb"^process_start_time_seconds (\d+\.?\d*(?:e\+?\d+)?)\s*$", re.MULTILINE)
_PATIENCE = 2.0  # seconds that a resume, or a start, waits for a replica's metrics
_LEAST_SECONDS = 2.0  # between looks


class Restarts:
    def __init__(self, upstream: Upstream, recorder: Recorder) -> None:
        self._upstream = upstream
        self._replicas = upstream.replicas
        self._recorder = recorder
        self._stored: dict[str, list[float | bool | None]] | None = None
        self._without_metrics: set[Replica] = set()

    async def restore(self) -> None:
        """A replica may have restarted while the gateway was down."""
        self._stored = await self._recorder.query(lambda tables: tables.state("replicas"))
        if self._stored is None:
            return
        for replica in self._replicas.all:
            if replica.url in self._stored:
                started_at, has_restarted = self._stored[replica.url]
                replica.has_answered = True
                replica.started_at = started_at
                replica.has_restarted = bool(has_restarted)
        await self.watch()

    async def forgive(self, *, has_trained: bool) -> None:
        """The trainer has given its weights to all that are up. One that is down missed them."""
        self._without_metrics.clear()
        await self._look()
        for replica in self._replicas.all:
            replica.is_watched = True
            replica.has_restarted = has_trained and replica.refused_at is not None
        await self._store()

    async def watch(self) -> float:
        """Returns the seconds until the next look."""
        if self._stored is not None:  # else no trainer has spoken of weights
            for replica in self._replicas.all:
                replica.is_watched = True
            await self._look()
            with suppress(StoreError):  # the recorder has counted and logged it
                await self._store()
        # A server takes a while to write its metrics, and more replicas come with more sidecars.
        return max(_LEAST_SECONDS, len(self._replicas.all))

    async def _look(self) -> None:
        asked = [each for each in self._replicas.all if each not in self._without_metrics]
        if reads := [self._upstream.in_background(self._read_start(each)) for each in asked]:
            await asyncio.wait(reads, timeout=_PATIENCE)

    async def _read_start(self, replica: Replica) -> None:
        answer = await self._upstream.get(replica, "/metrics", {})
        if answer is None or answer.status >= 500:
            return
        found = _START.search(answer.data)
        if found is None:
            self._without_metrics.add(replica)
            return
        started_at = float(found[1])
        if replica.started_at is not None and started_at > replica.started_at:
            replica.restarted()
        replica.started_at = max(started_at, replica.started_at or 0)

    async def _store(self) -> None:
        state: dict[str, list[float | bool | None]] = {
            replica.url: [replica.started_at, replica.has_restarted]
            for replica in self._replicas.all
            if replica.has_answered
        }
        if state != self._stored:
            await self._recorder.write(lambda tables: tables.set_state("replicas", state))
            self._stored = state
