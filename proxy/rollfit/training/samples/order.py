"""Which calls of a rollout began after which had ended."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rollfit.core.record import Call

_JITTER = 0.01  # seconds; a call's start and its length are read from the clock at two moments


class Span(NamedTuple):
    start: float
    end: float


def spans_of(calls: Sequence[Call]) -> list[Span]:
    """On one clock that never goes back. `calls` are in the order of the record.

    Calls are recorded as they end. One that seems to end before an earlier record shows that the
    clock was set back, or that the machine restarted. It is then taken to follow all before it.
    """
    spans = []
    shift = 0.0
    latest_end = -math.inf
    for call in calls:
        timing = call.timing
        start = shift + (timing.started_at if timing.started is None else timing.started)
        if start + timing.total < latest_end - _JITTER:
            shift += latest_end + _JITTER - start
            start = latest_end + _JITTER
        spans.append(Span(start, start + timing.total))
        latest_end = max(latest_end, spans[-1].end)
    return spans
