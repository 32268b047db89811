"""What a prompt kept, lost and added, against an earlier prompt and its reply.

Usually it only adds. After a cut it has lost some of the middle:

    earlier    task  step 1  step 2  step 3
    now        task  [omitted]       step 3  step 4
    changes    kept, removed (steps 1 and 2), added (the marker), kept, added

Long runs of equal ids are matched first and shorter ones only between them, since every message
has the template's few ids in common. difflib would take the square of a prompt's length.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from rollfit.training.samples.packing import ID, shared_ids

_SIZE = ID.itemsize
_RUNS = (256, 48, 12)  # ids
_MOST_SEARCHED = 64 << 20  # bytes, for one length of run; past it, the rest counts as changed

Kind = Literal["kept", "removed", "added"]


class Change(NamedTuple):
    kind: Kind
    ids: bytes


def changes(earlier: bytes, now: bytes) -> list[Change]:
    """The kept and the added are `now`, and the kept and the removed are `earlier`."""
    merged: list[Change] = []
    for change in _between(earlier, now, _RUNS):
        if merged and merged[-1].kind == change.kind:
            merged[-1] = Change(change.kind, merged[-1].ids + change.ids)
        elif change.ids:
            merged.append(change)
    return merged


def _between(earlier: bytes, now: bytes, runs: tuple[int, ...]) -> Iterator[Change]:
    while True:
        start = shared_ids(earlier, now) * _SIZE
        yield Change("kept", now[:start])
        earlier, now = earlier[start:], now[start:]
        if not (earlier and now and runs):
            yield Change("removed", earlier)
            yield Change("added", now)
            return
        match = _first_match(earlier, now, runs[0] * _SIZE)
        if match is None:
            runs = runs[1:]
            continue
        there, here = match
        back = _shared_end(earlier[:there], now[:here])
        yield from _between(earlier[: there - back], now[: here - back], runs[1:])
        earlier, now = earlier[there - back :], now[here - back :]


def _first_match(earlier: bytes, now: bytes, run: int) -> tuple[int, int] | None:
    """Where a run of `now` is in each. Any match of twice that length has one that is tried."""
    starts = range(0, len(now) - run + 1, run)
    for here in starts[: _MOST_SEARCHED // len(earlier)]:
        there = earlier.find(now[here : here + run])
        if there >= 0 and there % _SIZE == 0:
            return there, here
    return None


def _shared_end(one: bytes, other: bytes) -> int:
    backwards = [np.frombuffer(ids, ID)[::-1].tobytes() for ids in (one, other)]
    return shared_ids(*backwards) * _SIZE
