"""What the log and the status say of a pause that lasts, cannot drain, or was lost in a restart."""

import heapq
import time
from operator import attrgetter

from msgspec import Struct

from rollfit.gateway.gate import Gate
from rollfit.telemetry.log import SUMMARY_SECONDS, logger, printable

_MOST_SHOWN = 5
_SOONEST_SECONDS = 1.0
_LOST = (
    "rollfit was paused when it last stopped, and a restart ends a pause. The trainer may be "
    "loading weights, so until it resumes, calls are served with the note spans_update. If no "
    "update is under way, POST /rollfit/resume."
)


class Running(Struct, frozen=True):
    id: str
    rollout_id: str | None
    seconds: float  # since it arrived


def waiting_for(gate: Gate) -> list[Running]:
    """The oldest of the calls that keep a pause from draining."""
    if not gate.paused:
        return []
    now = time.perf_counter()
    oldest = heapq.nsmallest(
        _MOST_SHOWN, filter(None, gate.passing.values()), attrgetter("started")
    )
    return [
        Running(each.id, each.identity.rollout_id, round(now - each.started, 3)) for each in oldest
    ]


class PauseWatch:
    def __init__(self, gate: Gate, long_pause: float) -> None:
        self._gate = gate
        self._long_pause = long_pause
        self._interval = max(_SOONEST_SECONDS, min(long_pause, SUMMARY_SECONDS))

    async def remind(self) -> float:
        """Warn of whatever is wrong now. Returns the seconds until the next look."""
        gate = self._gate
        if not gate.paused:
            if gate.pause_lost:
                logger.warning(_LOST)
            return self._interval
        left = self._long_pause - gate.paused_seconds
        if left > 0:
            return min(left, self._interval)
        message = (
            f"Paused for {gate.paused_seconds:.0f} s, with {_calls(gate.held)} held. If the "
            "trainer has died, start it again or POST /rollfit/resume. If its updates take this "
            "long, raise --long-pause."
        )
        if gate.in_flight:
            message += f" {self.why_undrained()}"
        logger.warning(printable(message))
        return self._interval

    def why_undrained(self) -> str:
        oldest = "".join(
            f" [call {each.id}, rollout {each.rollout_id!r}, {each.seconds:.0f} s]"
            for each in waiting_for(self._gate)
        )
        return (
            f"The pause is still waiting for {_calls(self._gate.in_flight)} in flight. Wait, have "
            f"the server abort them, or limit calls with --timeout.{oldest}"
        )

    def announce_resume(self) -> None:
        """Call this before the gate opens."""
        gate = self._gate
        if gate.pause_lost:
            logger.warning("Resumed after a lost pause. Calls have a known weight version again.")
        elif gate.paused_seconds >= self._long_pause:
            logger.info("Resumed after %.0f s.", gate.paused_seconds)


def _calls(number: int) -> str:
    return "1 call" if number == 1 else f"{number} calls"
