"""Which user messages outlive their exchanges. Like `plan`, this is arithmetic on sizes."""

from heapq import heappop, heappush

# Beside tool messages, user messages are a person's words, and may take all the room of a cut but
# this share, which is kept for the exchanges that must stay.
_SHARE_OF_PROTECTED = 1 / 4
# Without tool messages they may be observations, which must not crowd out the recent exchanges.
_SHARE_OF_OBSERVATIONS = 1 / 2
# There, only one that is clearly shorter than the mean is spared. Among equals, the recent ones
# are worth more, and those are kept with their replies.
_SHORT = 0.8


class Spared:
    """The user messages of removed exchanges, for as long as there is room for them."""

    def __init__(self, *, from_person: bool) -> None:
        self._from_person = from_person
        self._longest_first: list[tuple[float, int]] = []  # a heap of negated sizes and indices
        self.size = 0.0

    @property
    def indices(self) -> frozenset[int]:
        return frozenset(index for _, index in self._longest_first)

    def offer(self, index: int, size: float, mean: float) -> None:
        """An exchange is being removed, whose user messages would take `size` without it."""
        if not size:
            return
        if self._from_person or size <= mean * _SHORT:
            heappush(self._longest_first, (-size, index))
            self.size += size

    def fit(self, room: float, protected: float) -> None:
        """Give up the longest, and of equals the oldest, until the rest have their share."""
        if self._from_person:
            most = room - min(protected, room * _SHARE_OF_PROTECTED)
        else:
            most = room * _SHARE_OF_OBSERVATIONS
        while self._longest_first and self.size > most:
            negated_size, _ = heappop(self._longest_first)
            self.size += negated_size
