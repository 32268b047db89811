"""Whether rollfit's own counts of one base model are the server's."""

import asyncio

from rollfit.upstream.backoff import Backoff

# It grows with each mismatch, since one may show in only one kind of request.
_DISTRUST_SECONDS = (2, 300)
_AGREEMENTS = 3


class Trust:
    def __init__(self) -> None:
        self.is_lost = False
        self.test: asyncio.Task[None] | None = None
        self._agreements = 0  # in a row
        self._tests = Backoff(*_DISTRUST_SECONDS)

    @property
    def is_due_for_a_test(self) -> bool:
        return self.is_lost and self._tests.is_due and (self.test is None or self.test.done())

    def lose(self) -> None:
        self.is_lost = True
        self._agreements = 0
        self._tests.put_off()

    def agreed(self) -> None:
        self._agreements += 1
        if self._agreements >= _AGREEMENTS:
            self.is_lost = False
