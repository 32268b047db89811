"""Let go of clients that have stopped sending their request, or reading their reply.

Such a client would hold its call open for ever, and with it every pause and the drain after
SIGTERM. Only the connection knows whether bytes still move, so this extends uvicorn's.
"""

import asyncio
import fcntl
import termios
from collections.abc import Callable, Iterable
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rollfit.telemetry.log import logger

# Two keys of a request's ASGI scope. The first is there once its client has been let go. The second
# has a function, which takes the callback to run if the connection is lost, or None to run none.
STALLED = "rollfit.stalled"
ON_LOSS = "rollfit.on_loss"

# Each connection is looked at this many times within the timeout. Counting looks, and not seconds,
# means that no client is blamed for a time in which rollfit itself stood still.
_LOOKS = 8


class WatchedConnection(HttpToolsProtocol):
    _is_receiving = False
    _moves = 0  # how often bytes have arrived, or the buffer for sending has emptied
    _last_seen = (0, 0, b"")
    _looks_unmoved = 0
    _on_loss: Callable[[], None] | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._on_loss:
            self._on_loss()

    def _call_on_loss(self, call: Callable[[], None] | None) -> None:
        """This spares each call a task that waits for `http.disconnect`."""
        self._on_loss = call
        if call:
            self.flow.resume_reading()  # a large body paused it, and only a read shows a loss

    def data_received(self, data: bytes) -> None:
        self._moves += 1
        super().data_received(data)

    def resume_writing(self) -> None:
        self._moves += 1
        super().resume_writing()

    def on_message_begin(self) -> None:
        self._is_receiving = True
        super().on_message_begin()
        self.scope[ON_LOSS] = self._call_on_loss  # type: ignore[literal-required]

    def on_message_complete(self) -> None:
        self._is_receiving = False
        super().on_message_complete()

    def look(self) -> bool:
        """Whether it has now waited for its client, with no progress, over enough looks."""
        unsent = self.transport.get_write_buffer_size()
        is_waiting = unsent > 0 or (self._is_receiving and self.transport.is_reading())
        seen = (self._moves, unsent, self._in_kernel() if unsent else b"")
        self._looks_unmoved += 1
        if not is_waiting or seen != self._last_seen:
            self._looks_unmoved = 0
        self._last_seen = seen
        return self._looks_unmoved >= _LOOKS

    def _in_kernel(self) -> bytes:
        """How much the kernel has yet to send. Only this shows that a slow reader makes progress.

        Our own buffer shrinks only after the client has read about a megabyte.
        """
        with suppress(OSError, ValueError):  # only Linux tells
            return fcntl.ioctl(self.transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
        return b""

    def let_go(self) -> None:
        if self.scope:
            self.scope[STALLED] = True  # type: ignore[literal-required]
        self.transport.abort()  # `close` would wait for the client to read


async def watch(connections: Iterable[object], timeout: float) -> None:
    """Runs until it is cancelled. `connections` is the server's own set."""
    while True:
        await asyncio.sleep(timeout / _LOOKS)
        watched = [each for each in connections if isinstance(each, WatchedConnection)]
        stalled = [each for each in watched if each.look()]
        for connection in stalled:
            connection.let_go()
        if stalled:
            logger.warning(
                "Let go of %d clients that had not sent or read anything for %g s. "
                "If they were only busy, raise --stall-timeout.",
                len(stalled),
                timeout,
            )
