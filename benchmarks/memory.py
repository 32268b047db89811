"""rollfit's memory over many calls, of new rollouts that are opened and never finished."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import process
from benchmarks.gateways import Rollfit, UnfairRunError
from benchmarks.load import Load
from benchmarks.model import Model
from benchmarks.rollouts import rollouts
from benchmarks.works import Figures

_TURNS = 4
_AGENTS = 64
_READINGS = 30


@dataclass(frozen=True)
class LongRun:
    calls: int

    def measure(self, gateway: Rollfit, model: Model, report: Callable[[Figures], None]) -> Figures:
        """The growth is from the least to the most of the readings over the last third."""
        endless = rollouts(model, "r", first_prompt=0, turns=_TURNS)
        per_reading = -(-self.calls // (_READINGS * _TURNS))
        calls = 0
        readings = []
        for _ in range(_READINGS):
            some = list(itertools.islice(endless, per_reading))
            gateway.announce(some)
            result = Load(_AGENTS, deadline=1800).run(gateway.target, some)
            if result.errors or result.abandoned:
                raise UnfairRunError(f"calls failed: {dict(result.errors)}")
            calls += result.calls
            readings.append(process.rss_megabytes(gateway.server))
            report({"calls": calls, "mb": readings[-1]})
        gateway.audit({each.id for each in some}, result.calls)
        last_third = readings[2 * _READINGS // 3 - 1 :]
        growth = max(last_third) / min(last_third) - 1
        return {"growth_percent": 100 * growth, "mb": readings[-1], "calls": calls}
