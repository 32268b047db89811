"""Each run's pause and weights. They are in the store, so a restart changes neither.

A run gets a gate of its own when it first pauses or resumes. All other calls pass the common gate:
those of a run that only evaluates, and those whose rollout was not opened and so has no run yet.

    who pauses or resumes      the gates that follow
    run "a"                    that of "a", and the common one
    a client with no run       all
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from rollfit.core.errors import StoreError
from rollfit.gateway.gate import Gate, GateState
from rollfit.gateway.recorder import Recorder
from rollfit.gateway.weights import Version, Weights
from rollfit.store import steps
from rollfit.store.tables import Tables

COMMON = ""  # which is no run's name


class Gates:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.by_run = {COMMON: Gate(GateState())}
        self._switching = asyncio.Lock()  # so that the store and the gates agree
        self._is_stored = True

    async def restore(self) -> None:
        states = await self._recorder.write(_load)
        self.by_run = {run: Gate(state) for run, state in states.items()}

    def of(self, run: str | None) -> Gate:
        """The one that this run's calls pass."""
        return self.by_run.get(run or COMMON) or self.by_run[COMMON]

    def steered_by(self, run: str | None) -> dict[str, Gate]:
        if run is None:
            return dict(self.by_run)
        return {name: self.by_run[name] for name in (COMMON, run) if name in self.by_run}

    async def pause(self, run: str | None, timeout: float) -> None:
        """Waits that long for the calls in flight. It holds calls even if the store fails."""
        async with self._switching:
            self._give_gate(run)
            gates = self.steered_by(run).values()
            for gate in gates:
                if not gate.paused:
                    gate.change(replace(gate.state, paused_at=time.time()))
            self._is_stored = False
        await self.store_pauses()
        await asyncio.gather(*(gate.drain(timeout) for gate in gates))

    async def store_pauses(self) -> None:
        """Call this again and again: the store may have been failing when one began."""
        async with self._switching:
            if not self._is_stored:
                with suppress(StoreError):
                    await self._change({})

    async def resume(self, run: str | None, version: Version, offer: str | None) -> bool:
        """Returns whether it ended a pause."""
        async with self._switching:
            self._give_gate(run)
            own = self.of(run)
            if _is_retry(own, version, offer):
                return own.state.resume_ended_pause
            if own.weights.go_back_to(version):
                await self._recorder.write(partial(steps.note_rewind, run=run))
            was_paused = own.paused
            offer = own.weights.salted_anew(offer).cache_salt  # one salt for all that follow
            gates = self.steered_by(run)
            await self._change({name: _resumed(gates[name], version, offer) for name in gates})
            return was_paused

    async def salt_anew(self, run: str | None, offer: str | None) -> None:
        async with self._switching:
            offer = Weights().salted_anew(offer).cache_salt
            states = {}
            for name, gate in self.steered_by(run).items():
                states[name] = replace(gate.state, weights=gate.weights.salted_anew(offer))
            await self._change(states)

    def close(self) -> None:
        for gate in self.by_run.values():
            gate.close()

    def _give_gate(self, run: str | None) -> None:
        if run is not None and run not in self.by_run:
            common = self.by_run[COMMON]
            # The clock goes on, since the run's open rollouts have read it.
            self.by_run[run] = Gate(GateState(common.weights, earlier_pauses=common.pause_clock))

    async def _change(self, states: Mapping[str, GateState]) -> None:
        """The store is told first, so that no call runs on a state that a restart would lose."""
        every = {run: gate.state for run, gate in self.by_run.items()} | dict(states)
        await self._recorder.write(lambda tables: tables.set_state("gates", every))
        self._is_stored = True
        for run, state in states.items():
            self.by_run[run].change(state)


def _is_retry(gate: Gate, version: Version, offer: str | None) -> bool:
    """A resume that offers the salt in force was made before, and its answer went astray."""
    weights = gate.weights
    is_same = version in (None, weights.version) and offer == weights.cache_salt
    return is_same and weights.is_announced and not gate.paused


def _resumed(gate: Gate, version: Version, offer: str | None) -> GateState:
    weights = gate.weights
    if version is not None and version == weights.version and not gate.paused:
        return gate.state
    if version is None:
        version = weights.version
    return GateState(
        weights=Weights(version, offer, is_announced=True),
        earlier_pauses=gate.pause_clock,
        resume_ended_pause=gate.paused,
    )


def _load(tables: Tables) -> dict[str, GateState]:
    if stored := tables.state("gates"):
        return msgspec.convert(stored, dict[str, GateState])
    # A new store, or one of a release that had one gate for all runs.
    version = tables.state("weight_version")
    weights = Weights(version, tables.state("cache_salt"), is_announced=version is not None)
    if weights.is_announced and weights.cache_salt is None:
        weights = weights.salted_anew(None)
    paused_at = time.time() if tables.state("update_expected") else None
    states = {COMMON: GateState(weights, paused_at)}
    tables.set_state("gates", states)
    return states
