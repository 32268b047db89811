"""What a prompt kept, lost and added, compared with an earlier prompt and its reply.

Usually it only adds. After a cut it has lost some of the middle:

    earlier    task  step 1  step 2  step 3
    now        task  [omitted]       step 3  step 4
    changes    kept, removed (steps 1 and 2), added (the marker), kept, added

Whole messages are compared first, so that a new message is never taken for an edit of an old one
that is like it. Only a message that was itself edited is compared id by id, as is a prompt with no
messages. There a short match proves little, so long runs of equal ids are matched first, and
shorter ones only in the gaps between those. difflib would take the square of a prompt's length.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from difflib import SequenceMatcher
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

import numpy as np

from rollfit.episode.matching import shared_bytes
from rollfit.review.reading.as_trained import ID

_ID_BYTES = ID.itemsize
_HEADER_BYTES = 2 * _ID_BYTES  # a message's first two ids tell its role
_RUN_LENGTHS = (256, 48, 12)  # in ids
_MOST_BYTES_SEARCHED = 64 << 20  # for one length of run. What lies beyond counts as changed.

ChangeKind = Literal["kept", "removed", "added"]


class PromptChange(NamedTuple):
    kind: ChangeKind
    ids: bytes


def changes(
    earlier: bytes, now: bytes, starts: Collection[int] = (), *, has_reply: bool = False
) -> list[PromptChange]:
    """The kept and the added ids make up `now`. The kept and the removed make up `earlier`.

    `starts` are the ids with which a message begins. `has_reply` says that the last reply in `now`
    is the one with which `earlier` ends, so that all the messages after it are new.
    """
    before, after = _messages(earlier, starts), _messages(now, starts)
    if not before or len(after) < 2:
        found = list(_compare(earlier, now, _RUN_LENGTHS))
    else:
        old = _through_last_reply(after) if has_reply else len(after)
        new = PromptChange("added", b"".join(after[old:]))
        found = [*_compare_messages(before, after[:old]), new]
    runs = groupby((change for change in found if change.ids), key=lambda change: change.kind)
    return [PromptChange(kind, b"".join(change.ids for change in run)) for kind, run in runs]


def _messages(ids: bytes, starts: Collection[int]) -> list[bytes]:
    places = np.flatnonzero(np.isin(np.frombuffer(ids, ID), list(starts))) * _ID_BYTES
    bounds = [0, *places.tolist(), len(ids)]
    return [ids[start:stop] for start, stop in pairwise(bounds) if start < stop]


def _through_last_reply(messages: list[bytes]) -> int:
    """How many messages there are up to the end of the last reply.

    A prompt ends with the header of the reply to come, so that shows how a reply begins.
    """
    *history, next_reply = messages
    header = next_reply[:_HEADER_BYTES]
    return 1 + max(range(len(history)), key=lambda at: (_shared_start(history[at], header), at))


def _compare_messages(before: list[bytes], after: list[bytes]) -> Iterator[PromptChange]:
    # A message that occurs several times, such as a marker, matches only beside one that does not.
    counts = Counter(before) | Counter(after)
    matcher = SequenceMatcher(lambda message: counts[message] > 1, before, after, autojunk=False)
    for tag, old_start, old_stop, start, stop in matcher.get_opcodes():
        gone, come = before[old_start:old_stop], after[start:stop]
        if tag == "equal":
            yield PromptChange("kept", b"".join(come))
            continue
        # A cut removes the oldest, so the last messages on both sides may be the same ones.
        edits = []
        while gone and come and (edit := _as_edit(gone[-1], come[-1])):
            edits.append(edit)
            del gone[-1], come[-1]
        yield PromptChange("removed", b"".join(gone))
        yield PromptChange("added", b"".join(come))
        for edit in reversed(edits):
            yield from edit


def _as_edit(earlier: bytes, now: bytes) -> list[PromptChange] | None:
    """The changes within one message, or None if these are two different ones."""
    if earlier[:_HEADER_BYTES] != now[:_HEADER_BYTES]:
        return None
    # A sampled reply ends with its end token, and in a prompt a line break may follow that.
    tail = b""
    if now[-2 * _ID_BYTES : -_ID_BYTES] == earlier[-_ID_BYTES:] != now[-_ID_BYTES:]:
        now, tail = now[:-_ID_BYTES], now[-_ID_BYTES:]
    start = _shared_start(earlier, now)
    end = _shared_end(earlier[start:], now[start:])
    found = list(_compare(earlier[: len(earlier) - end], now[: len(now) - end], _RUN_LENGTHS))
    found += [PromptChange("kept", now[len(now) - end :]), PromptChange("added", tail)]
    kept = sum(len(change.ids) for change in found if change.kind == "kept")
    return found if 3 * kept >= min(len(earlier), len(now)) else None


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
