"""One HTTP/1.1 connection to a server: a request goes out, and httptools parses what comes back."""

import asyncio
from typing import cast

import httptools
import httpx

_MOST_UNREAD = 512 << 10  # bytes, after which the server is made to wait


class Connection(asyncio.Protocol):
    """It has no read timeout, which would kill exactly the longest trajectories."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._error: httpx.TransportError | None = None
        self._pieces: list[bytes] = []
        self._unread = 0
        self._is_complete = True  # no answer is due
        self._is_kept_alive = False
        self._ends_by_closing = False
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []  # only those that rollfit reads

    @property
    def is_reusable(self) -> bool:
        """A server may answer before it has read the whole request."""
        transport = self._transport
        is_clear = not (self._pieces or transport.is_closing() or transport.get_write_buffer_size())
        return self._is_complete and self._is_kept_alive and is_clear

    def send(self, request: bytes) -> None:
        self._is_complete = False
        self.status = 0
        self._transport.write(request)

    async def wait_for_headers(self) -> None:
        while not self.status:
            await self._wait()

    async def read(self) -> bytes:
        """All of the body that has come since the last read, and b"" at its end."""
        while not (self._pieces or self._is_complete):
            await self._wait()
        data = b"".join(self._pieces)
        self._pieces.clear()
        if self._unread > _MOST_UNREAD:
            self._transport.resume_reading()
        self._unread = 0
        return data

    async def linger(self, seconds: float) -> None:
        """Leave what comes meanwhile with the kernel, so that no piece of it wakes the process."""
        if self._is_complete or self._error or self._pieces:
            return
        self._transport.pause_reading()
        await asyncio.sleep(seconds)
        self._transport.resume_reading()

    def close(self) -> None:
        self._transport.abort()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._waiter = self._loop.create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, error: httpx.TransportError, cause: BaseException | None) -> None:
        error.__cause__ = cause
        self._error = self._error or error
        self._wake()

    # Called by asyncio

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(httpx.RemoteProtocolError("The answer is not HTTP."), error)
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        del self._parser  # which refers to this object
        if self.status and self._ends_by_closing and not (error or self._error):
            self._is_complete = True
        self._fail(httpx.RemoteProtocolError("The server closed the connection."), error)

    # Called by the parser

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise ValueError("an answer to no request")
        self.headers = []
        self._is_kept_alive = False
        self._ends_by_closing = True

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        is_chunked = name == b"transfer-encoding" and b"chunked" in value.lower()
        if is_chunked or name == b"content-length":
            self._ends_by_closing = False
        elif name == b"retry-after":
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:  # a lower one only announces the answer
            self.status = status
            self._is_kept_alive = self._parser.should_keep_alive()
            self._wake()

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._unread += len(piece)
        if self._unread > _MOST_UNREAD:
            self._transport.pause_reading()
        self._wake()

    def on_message_complete(self) -> None:
        if self.status:
            self._is_complete = True
            self._wake()
