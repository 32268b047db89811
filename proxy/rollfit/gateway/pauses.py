"""What the log and the status say of a pause that lasts, or cannot drain."""

import heapq
import time
from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

from rollfit.gateway.gate import Gate
from rollfit.gateway.gates import COMMON, Gates
from rollfit.telemetry.log import SUMMARY_SECONDS, logger, printable

_MOST_SHOWN = 5
_SOONEST_SECONDS = 1.0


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
        if age < self._long_pause:
            return min(self._long_pause - age, self._interval)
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
