"""A request as the gateway has it on a later turn: most of it is the previous turn's objects."""

import asyncio
import json
from contextlib import suppress

from rollfit.core.errors import UncountableError
from rollfit.gateway.request import histories


class Turns:
    """Reads one episode's requests."""

    def __init__(self):
        self._earlier = None

    def read(self, data, field="messages"):
        parsed = asyncio.run(histories.parse(data, field, self._earlier))
        if parsed:
            self._earlier = parsed.history
        return parsed


def as_later_turn(body, counter):
    """The turn before it, which lacks its last message, has been counted."""
    turns = Turns()
    earlier = body | {"messages": body["messages"][:-1]}
    if first := turns.read(json.dumps(earlier).encode()):
        with suppress(UncountableError):
            counter.count_chat(first.document)
    second = turns.read(json.dumps(body).encode())
    assert second.known_bytes or not first
    return second.document
