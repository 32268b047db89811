"""What goes to the agent, and when.

A reply is held back at both ends. Until it has a token, a failure can still be a status, a
placeholder or another send. And its end waits for the commit, since clients stop reading there.

A pause may last a whole training step, so a stream gets signs of life meanwhile.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rollfit.apis.base import ReplyWriter, StreamWriter
from rollfit.core.drop import Drop
from rollfit.core.errors import HttpError
from rollfit.core.reply import Chunk, Reply
from rollfit.fitting.fit import Fitted
from rollfit.gateway.reply.lean import Lean
from rollfit.gateway.request import grammars
from rollfit.gateway.runs.gate import Gate
from rollfit.gateway.stages import Arrival, Asked, Prepared

_PING_SECONDS = 5
# A stream with no token yet is begun only this late in a pause, since a failure can then no longer
# be a status that its SDK retries. Proxies commonly wait for a minute.
_PINGS_BEFORE_HEADERS = 9


class Agent(Protocol):
    """The agent's end of a call."""

    has_left: bool

    @property
    def has_stalled(self) -> bool:
        """It did not leave, but was let go."""

    async def read(self) -> bytes:
        """The request's body. Raises HttpError if the request breaks a limit or a rule."""

    async def reply(self, status: int, headers: dict[str, str], body: bytes) -> None: ...

    async def start_stream(self, headers: dict[str, str]) -> None: ...

    async def send(self, data: bytes, *, last: bool = False) -> None: ...


class Outbox:
    def __init__(self, agent: Agent, arrival: Arrival, *, is_lean: bool) -> None:
        self._agent = agent
        self._arrival = arrival
        self.is_lean = is_lean and not arrival.profile.traces_replies
        self._lean: Lean | None = None
        self._takes_one_call = False
        self._writer: ReplyWriter | None = None
        self._stream: StreamWriter | None = None
        self._held: list[Chunk] = []  # the writer sees a chunk only once it is sure to go out
        self._released = 0  # how many of those may go
        self._pinging: asyncio.Task[None] | None = None
        self.has_begun = False  # the status and the headers have gone out
        self.first_token: float | None = None  # seconds from the arrival

    @property
    def has_relayed(self) -> bool:
        """The agent has had some of the reply."""
        return self.first_token is not None

    @property
    def has_released(self) -> bool:
        return self._released > 0

    def start_reply(self, asked: Asked) -> None:
        """Whatever is held of an earlier reply is never sent. One that was relayed goes on."""
        self._held = []
        self._released = 0
        if self.has_relayed:
            return
        api = self._arrival.api
        if asked.request.stream:
            self._writer = self._stream = api.stream(asked.document)
        else:
            self._writer = api.plain(asked.document)
        if self.is_lean:
            self._lean = Lean(asked.request)
        self._takes_one_call = asked.takes_one_call

    def hold(self, chunk: Chunk) -> None:
        self._held.append(chunk)

    def release(self) -> None:
        """What is held now may go out with the next `relay`."""
        self._released = len(self._held)

    async def relay(self, headers: dict[str, str]) -> None:
        data = b"".join(map(self._written, self._held[: self._released]))
        del self._held[: self._released]
        self._released = 0
        if not self.has_relayed:
            self.first_token = time.perf_counter() - self._arrival.started
        await self._begin_once(headers)
        if data:
            await self._agent.send(data)

    def rest(self, reply: Reply) -> bytes:
        """All that the agent has still to get."""
        assert self._writer is not None
        self._stop_pinging()
        held = list(map(self._written, self._held))
        if self._takes_one_call:
            reply = grammars.reply_with_first_call(reply)
        if self._lean:
            reply = self._lean.reply(reply)
        return b"".join(filter(None, [*held, self._writer.end(reply)]))  # one is not copied

    async def finish(self, rest: bytes, headers: dict[str, str]) -> None:
        if self._stream is None:
            await self._agent.reply(200, headers, rest)
            return
        await self._begin_once(headers)
        await self._agent.send(rest, last=True)

    async def fail(self, error: HttpError, headers: dict[str, str]) -> None:
        if self._stream and self.has_begun:
            await self._agent.send(self._stream.error(error), last=True)
        else:
            body = self._arrival.api.error(error)
            await self._agent.reply(error.status, headers | error.headers, body)

    @contextmanager
    def kept_alive(self, asked: Asked, gate: Gate) -> Iterator[None]:
        """During the block, keep a stream's client from timing out on a pause."""
        if asked.request.stream:
            self._pinging = asyncio.create_task(self._ping_in_pauses(asked, gate))
        try:
            yield
        finally:
            self._stop_pinging()

    async def _ping_in_pauses(self, asked: Asked, gate: Gate) -> None:
        missed = 0
        while True:
            await asyncio.sleep(_PING_SECONDS)
            missed = missed + 1 if gate.paused else 0
            if gate.paused and (self.has_begun or missed >= _PINGS_BEFORE_HEADERS):
                if self._stream is None:
                    self.start_reply(asked)
                assert self._stream is not None
                await self._begin_once(id_headers(self._arrival))
                await self._agent.send(self._stream.ping())

    def _stop_pinging(self) -> None:
        if self._pinging:
            self._pinging.cancel()
        self._pinging = None  # the task refers back to this call, and would keep it in memory

    async def _begin_once(self, headers: dict[str, str]) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self._agent.start_stream(headers)

    def _written(self, chunk: Chunk) -> bytes:
        assert self._writer is not None
        if self._takes_one_call:
            chunk = grammars.chunk_with_first_call(chunk)
        if self._lean and self._arrival.api.relays_bytes:
            chunk = self._lean.chunk(chunk)
        return self._writer.chunk(chunk)


def id_headers(arrival: Arrival) -> dict[str, str]:
    return dict.fromkeys(arrival.api.id_headers, arrival.id)


def outcome_headers(
    arrival: Arrival, prepared: Prepared | None, drop: Drop | None = None
) -> dict[str, str]:
    """They tell an agent what became of its call."""
    headers = id_headers(arrival)
    if drop:
        headers["x-rollfit-outcome"] = "dropped"
        headers["x-rollfit-drop-reason"] = drop.reason
        headers |= drop.error.headers
    elif prepared and isinstance(prepared.fit, Fitted):
        headers["x-rollfit-outcome"] = prepared.fit.outcome
    if prepared and prepared.forwarded_tokens:
        headers["x-rollfit-prompt-tokens"] = str(sum(prepared.forwarded_tokens))
    return headers
