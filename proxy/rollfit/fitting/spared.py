"""Which user messages outlive their exchanges. Like `plan`, this is arithmetic on sizes."""

from heapq import heappop, heappush
from typing import NamedTuple

# Beside tool messages, user messages are a person's words, and may take all the room of a cut but
# this share, which is kept for the exchanges that must stay.
_SHARE_OF_PROTECTED = 1 / 4
# Without tool messages they may be observations, which must not crowd out the recent exchanges.
_SHARE_OF_OBSERVATIONS = 1 / 2
# There, only one that is clearly shorter than the mean is spared. Among equals, the recent ones
# are worth more, and those are kept with their replies.
_SHORT = 0.8
# A person's first few messages say who they are and what they want, and are not said again. So
# they rank as if they were this much shorter, which still lets a long paste go before the rest.
_INTRODUCTIONS = 3
_INTRODUCTION_WEIGHT = 1 / 3


class _Entry(NamedTuple):
    """Ordered so that the longest goes first, and of equals the oldest."""

    rank: float
    exchange: int
    size: float


class Spared:
    """The user messages of removed exchanges, for as long as there is room for them."""

    def __init__(self, *, from_person: bool) -> None:
        self._from_person = from_person
        self._heap: list[_Entry] = []
        self._offers = 0
        self.size = 0.0

    @property
    def exchanges(self) -> frozenset[int]:
        return frozenset(entry.exchange for entry in self._heap)

    def offer(self, exchange: int, size: float, mean: float) -> None:
        """An exchange is being removed, whose user messages would take `size` without it."""
        if not size:
            return
        if not self._from_person and size > mean * _SHORT:
            return
        self._offers += 1
        rank = -size
        if self._from_person and self._offers <= _INTRODUCTIONS:
            rank *= _INTRODUCTION_WEIGHT
        heappush(self._heap, _Entry(rank, exchange, size))
        self.size += size

    def fit(self, room: float, protected: float) -> None:
        """Give some up, until the rest are within their share of the room that a cut leaves."""
        if self._from_person:
            most = room - min(protected, room * _SHARE_OF_PROTECTED)
        else:
            most = room * _SHARE_OF_OBSERVATIONS
        while self._heap and self.size > most:
            self.size -= heappop(self._heap).size
