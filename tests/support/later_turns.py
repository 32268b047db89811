"""A request as the gateway has it on a later turn: most of it is the previous turn's objects."""

import asyncio
import json
from contextlib import suppress

from rollfit.core.errors import UncountableError
from rollfit.gateway.histories import Histories


def read(histories, data, field="messages"):
    return asyncio.run(histories.read(("rollout", None), data, field))


def as_later_turn(body, counter):
    """The turn before it, which lacks its last message, has been counted."""
    histories = Histories()
    earlier = body | {"messages": body["messages"][:-1]}
    if first := read(histories, json.dumps(earlier).encode()):
        with suppress(UncountableError):
            counter.count_chat(first.document)
    second = read(histories, json.dumps(body).encode())
    assert second.known_bytes or not first
    return second.document
