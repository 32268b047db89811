"""When to try again something that has failed, for callers that poll and must not sleep."""

import time


class Backoff:
    def __init__(self, first: float, longest: float) -> None:
        self._first = self._delay = first
        self._longest = longest
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def put_off(self) -> None:
        """Put the next try off, by twice as long as the last time."""
        self._due = time.monotonic() + self._delay
        self._delay = min(2 * self._delay, self._longest)

    def reset(self) -> None:
        self._delay = self._first
