"""Whose the servers are. A gateway has one set, and no run's calls may go to another run's.

So a run cannot replace servers that still answer and that another run has used of late. Once they
are gone or idle it can, and the runs that had trained them are displaced: their calls are refused
until they name servers of their own again. A client with no run is the operator's, and may always
replace them.
"""

import time

import msgspec
from msgspec import Struct

from rollfit.core.errors import ConflictError
from rollfit.gateway.record.recorder import Recorder
from rollfit.models.catalogue import Models
from rollfit.upstream.replicas import Replicas

_IDLE_SECONDS = 3600  # after which a run no longer holds its servers
_PRECISION = 60  # seconds; a use is stored no more often


class _State(Struct):
    flags: list[str]  # --upstream. A start with others forgets the rest.
    servers: list[str]
    owner: str | None = None  # the run that named them
    used_at: dict[str, float] = {}  # Unix time, by run; '' stands for none
    displaced: set[str] = set()


class Tenancy:
    def __init__(
        self, flags: list[str], replicas: Replicas, models: Models, recorder: Recorder
    ) -> None:
        self._state = _State(flags, flags)
        self._replicas = replicas
        self._models = models
        self._recorder = recorder

    async def restore(self) -> None:
        stored = await self._recorder.query(lambda tables: tables.state("servers"))
        if stored and stored["flags"] == self._state.flags:
            self._state = msgspec.convert(stored, _State)
            self._replicas.replace(self._state.servers)

    def objection(self, run: str | None) -> str | None:
        """Why this run may not use the present servers."""
        if run not in self._state.displaced:
            return None
        return (
            f"Another job has replaced the servers of run {run!r} on this gateway. Give each job "
            "its own gateways, or name this run's servers again with set_upstreams."
        )

    async def use(self, run: str | None) -> None:
        """A run trains on the present servers. Raises ConflictError if they are not its own."""
        if objection := self.objection(run):
            raise ConflictError(objection)
        if time.time() - self._state.used_at.get(run or "", 0) > _PRECISION:
            self._state.used_at[run or ""] = time.time()
            await self._store()

    async def name(self, run: str | None, servers: list[str]) -> None:
        """Raises ConflictError."""
        state = self._state
        if run is None:
            state.displaced.clear()
        else:
            if set(servers) != set(state.servers):
                await self._take_over(run)
            if not self._others(run):
                state.owner = run
            state.displaced.discard(run)
            state.used_at[run] = time.time()
        state.servers = servers
        self._replicas.replace(servers)
        await self._store()
        await self._models.refresh(anew=True)

    async def _take_over(self, run: str) -> None:
        state = self._state
        if run != state.owner and self._others(run):
            await self._models.refresh(anew=True)
        others = self._others(run)  # again, since another may have come during that wait
        is_alive = any(replica.up for replica in self._replicas.all)
        if run != state.owner and others and is_alive:
            whose = f"run {others[0]!r}" if others[0] else "a job with no run"
            raise ConflictError(
                f"This gateway's servers are in use by {whose}, whose calls would go to the "
                f"servers of run {run!r}. Give each job its own gateways. If that job has ended, "
                "stop its servers, or replace them with the set_upstreams of a client with no run."
            )
        state.displaced |= state.used_at.keys() - {run, ""}
        state.used_at = {}

    def _others(self, run: str) -> list[str]:
        """The other runs that have used the servers of late."""
        since = time.time() - _IDLE_SECONDS
        return [name for name, at in self._state.used_at.items() if name != run and at > since]

    async def _store(self) -> None:
        copy = msgspec.to_builtins(self._state)  # the writer's thread must see no later change
        await self._recorder.write(lambda tables: tables.set_state("servers", copy))
