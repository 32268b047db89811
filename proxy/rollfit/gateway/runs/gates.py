"""Each run's pause and weights. They are in the store, so a restart changes neither.

A run gets a gate of its own when it first pauses or resumes. All other calls pass the common gate:
those of a run that only evaluates, and those whose rollout was not opened and so has no run yet.

    who pauses or resumes      the gates that follow
    run "a"                    that of "a", and the common one
    a client with no run       all
"""

import asyncio
import heapq
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from operator import attrgetter

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollfit.core.errors import StoreError
from rollfit.gateway.record.recorder import Recorder
from rollfit.gateway.runs.gate import Gate, GateState
from rollfit.gateway.runs.weights import Version, Weights
from rollfit.store import steps
from rollfit.store.tables import Tables
from rollfit.telemetry.log import SUMMARY_SECONDS, logger, printable

COMMON = ""  # which is no run's name
_MOST_SHOWN = 5  # calls
_SOONEST_SECONDS = 1.0  # between two reminders of a pause


class Gates:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.by_run = {COMMON: Gate(GateState())}
        self._switching = asyncio.Lock()  # so that the store and the gates agree
        self._is_stored = True
        self._renewed_at: dict[Gate, float] = {}  # Unix time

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

    def renewed_after(self, gate: Gate) -> float:
        """The age of its pause when that was last asked for again, with no call in flight.

        The trainer was alive then, so that time does not count toward a long pause.
        """
        if gate.state.paused_at is None:
            return 0.0
        return max(0.0, self._renewed_at.get(gate, 0.0) - gate.state.paused_at)

    async def pause(self, run: str | None, timeout: float) -> None:
        """Waits that long for the calls in flight. It holds calls even if the store fails."""
        async with self._switching:
            self._give_gate(run)
            gates = self.steered_by(run).values()
            for gate in gates:
                if not gate.paused:
                    gate.change(replace(gate.state, paused_at=time.time()))
                elif not gate.in_flight:
                    self._renewed_at[gate] = time.time()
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


# What the log and the status say of a pause that lasts, or that cannot drain


class Running(Struct, frozen=True):
    id: str
    rollout_id: str | None
    seconds: float  # since it arrived


def waiting_for(gates: Iterable[Gate]) -> list[Running]:
    """The oldest of the calls that keep a pause from draining."""
    now = time.perf_counter()
    calls = (call for gate in gates if gate.paused for call in gate.passing.values() if call)
    oldest = heapq.nsmallest(_MOST_SHOWN, calls, attrgetter("started"))
    return [
        Running(each.id, each.identity.rollout_id, round(now - each.started, 3)) for each in oldest
    ]


def why_undrained(gates: list[Gate]) -> str:
    oldest = "".join(
        f" [call {each.id}, rollout {each.rollout_id!r}, {each.seconds:.0f} s]"
        for each in waiting_for(gates)
    )
    in_flight = sum(gate.in_flight for gate in gates)
    return (
        f"The pause is still waiting for {_calls(in_flight)} in flight. Wait, have "
        f"the server abort them, or limit calls with --timeout.{oldest}"
    )


class PauseWatch:
    def __init__(self, gates: Gates, long_pause: float) -> None:
        self._gates = gates
        self._long_pause = long_pause
        self._interval = max(_SOONEST_SECONDS, min(long_pause, SUMMARY_SECONDS))

    async def remind(self) -> float:
        """Warn of a long pause. Returns the seconds until the next look."""
        paused = {run: gate for run, gate in self._gates.by_run.items() if gate.paused}
        if not paused:
            return self._interval
        gates = list(paused.values())
        age = max(gate.paused_seconds for gate in gates)
        unrenewed = max(gate.paused_seconds - self._gates.renewed_after(gate) for gate in gates)
        if unrenewed < self._long_pause:
            return min(self._long_pause - unrenewed, self._interval)
        held = sum(gate.held for gate in gates)
        message = (
            f"Paused for {age:.0f} s, with {_calls(held)} held. If the trainer has died, start it "
            "again or POST /rollfit/resume. If its updates take this long, raise --long-pause."
        )
        if runs := sorted(paused.keys() - {COMMON}):
            message += f" Paused runs: {', '.join(map(repr, runs))}."
        if any(gate.in_flight for gate in gates):
            message += f" {why_undrained(gates)}"
        logger.warning(printable(message))
        return self._interval


def _calls(number: int) -> str:
    return "1 call" if number == 1 else f"{number} calls"
