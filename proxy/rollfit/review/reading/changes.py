"""What a prompt kept, lost and added, compared with an earlier prompt and its reply.

Usually it only adds. After a cut it has lost some of the middle:

    earlier    task  step 1  step 2  step 3
    now        task  [omitted]       step 3  step 4
    changes    kept, removed (steps 1 and 2), added (the marker), kept, added

Every message begins with the same few ids of the template, so a short match proves little. Long
runs of equal ids are therefore matched first, and shorter ones only in the gaps between those.
difflib is not used, because its time grows with the square of a prompt's length.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from rollfit.episode.matching import shared_bytes
from rollfit.review.reading.as_trained import ID

_ID_BYTES = ID.itemsize
_RUN_LENGTHS = (256, 48, 12)  # in ids
_MOST_BYTES_SEARCHED = 64 << 20  # for one length of run. What lies beyond counts as changed.

ChangeKind = Literal["kept", "removed", "added"]


class PromptChange(NamedTuple):
    kind: ChangeKind
    ids: bytes


def changes(earlier: bytes, now: bytes) -> list[PromptChange]:
    """The kept and the added ids make up `now`. The kept and the removed make up `earlier`."""
    merged: list[PromptChange] = []
    for change in _compare(earlier, now, _RUN_LENGTHS):
        if merged and merged[-1].kind == change.kind:
            merged[-1] = PromptChange(change.kind, merged[-1].ids + change.ids)
        elif change.ids:
            merged.append(change)
    return merged


def _compare(earlier: bytes, now: bytes, run_lengths: tuple[int, ...]) -> Iterator[PromptChange]:
    while True:
        start = _shared_start(earlier, now)
        yield PromptChange("kept", now[:start])
        earlier, now = earlier[start:], now[start:]
        if not (earlier and now and run_lengths):
            yield PromptChange("removed", earlier)
            yield PromptChange("added", now)
            return
        match = _first_match(earlier, now, run_lengths[0] * _ID_BYTES)
        if match is None:
            run_lengths = run_lengths[1:]
            continue
        # The two may agree for a while before the run, too.
        in_earlier, in_now = match
        before = _shared_end(earlier[:in_earlier], now[:in_now])
        in_earlier, in_now = in_earlier - before, in_now - before
        yield from _compare(earlier[:in_earlier], now[:in_now], run_lengths[1:])
        earlier, now = earlier[in_earlier:], now[in_now:]


def _first_match(earlier: bytes, now: bytes, run: int) -> tuple[int, int] | None:
    """The offsets in `earlier` and in `now` of the first `run` bytes that both have.

    Only runs that start at a multiple of `run` are tried. Any match twice as long contains one.
    """
    starts = range(0, len(now) - run + 1, run)
    for in_now in starts[: _MOST_BYTES_SEARCHED // len(earlier)]:
        in_earlier = earlier.find(now[in_now : in_now + run])
        if in_earlier >= 0 and in_earlier % _ID_BYTES == 0:
            return in_earlier, in_now
    return None


def _shared_start(one: bytes, other: bytes) -> int:
    """The length in bytes of the whole ids with which both begin."""
    return shared_bytes(one, other) // _ID_BYTES * _ID_BYTES


def _shared_end(one: bytes, other: bytes) -> int:
    """The length in bytes of the ids with which both end."""
    backwards = [np.frombuffer(ids, ID)[::-1].tobytes() for ids in (one, other)]
    return _shared_start(*backwards)
