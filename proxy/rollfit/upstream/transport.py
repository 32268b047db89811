"""The httpx transport to the servers. aiohttp speaks HTTP and keeps the connections.

httpx's own transport collapses under 1,000 calls at once. The ready-made adapter, httpx-aiohttp,
reports a lost connection as one that was never made, and only the second is safe to send again.
"""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import aiohttp
import httpx
from aiohttp.client_proto import ResponseHandler

from rollfit.upstream.patience import Patience

_CONNECT_SECONDS = 30
_IDLE_SECONDS = 3  # vLLM and SGLang close an idle connection after 5
_CONNECTING_AT_ONCE = 256  # to one server
_SECONDS_TO_WAIT_FOR_A_FILE = 0.5
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)


class OutOfFilesError(httpx.TransportError):
    """This process has no file descriptor left, which is no fault of the server."""


class Transport(httpx.AsyncBaseTransport):
    """Sends each request once. It follows no redirect, and uses no cookie and no proxy."""

    def __init__(self, *, reuses_connections: bool) -> None:
        self._reuses_connections = reuses_connections
        self._session: aiohttp.ClientSession | None = None  # it needs a running event loop

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._session = self._session or self._new_session()
        try:
            response = await self._session.request(
                request.method,
                str(request.url),
                headers=request.headers.multi_items(),
                data=request.stream,
                allow_redirects=False,
            )
        except ValueError as error:
            raise httpx.LocalProtocolError("The request is not valid HTTP.") from error
        return httpx.Response(response.status, headers=response.raw_headers, stream=Body(response))

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _new_session(self) -> aiohttp.ClientSession:
        if self._reuses_connections:
            connector = _Connector(keepalive_timeout=_IDLE_SECONDS)
        else:
            connector = _Connector(force_close=True)
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(),  # none: it would end exactly the longest replies
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["accept-encoding", "content-type"],
            auto_decompress=False,  # httpx does that
            middlewares=[_send_once],
        )


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would send a GET again after an error of its own, but not after one of httpx's."""
    try:
        return await send(request)
    except _NETWORK_ERRORS as error:
        raise httpx.ReadError("The connection broke before any answer.") from error


class Body(httpx.AsyncByteStream):
    """The body of a response. Each piece is all that has arrived since the last."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        connection = response.connection  # None once the whole body is here
        protocol = connection.protocol if connection else None
        self._closed = None if protocol is None else protocol.closed
        if self._closed:
            self._closed.add_done_callback(self._stop_waiting)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while piece := await self._response.content.readany():
                yield piece
        except (*_NETWORK_ERRORS, RuntimeError) as error:  # the last if it had closed already
            raise httpx.ReadError("The connection broke during the answer.") from error

    async def linger(self, seconds: float) -> None:
        """Wait with the socket unread, so that the tokens that arrive meanwhile cost no CPU."""
        connection = self._response.connection
        if connection and (socket_transport := connection.transport):
            socket_transport.pause_reading()
            await asyncio.sleep(seconds)
            socket_transport.resume_reading()

    async def aclose(self) -> None:
        if self._closed:
            self._closed.remove_done_callback(self._stop_waiting)
        self._response.close()  # a connection whose answer was whole is back in the pool by now

    def _stop_waiting(self, _: object) -> None:
        """After a malformed chunk, aiohttp closes the connection but lets its reader wait on."""
        content = self._response.content
        if not content.is_eof() and not content.exception():
            content.set_exception(aiohttp.ClientPayloadError())


class _Connector(aiohttp.TCPConnector):
    """A pool of any size, whose new connections wait in one line for each server."""

    def __init__(self, **options: Any) -> None:
        super().__init__(limit=0, socket_factory=_keepalive_socket, **options)
        self._lines: WeakValueDictionary[object, _ConnectingLine] = WeakValueDictionary()

    async def _create_connection(
        self, req: aiohttp.ClientRequest, *args: Any, **kwargs: Any
    ) -> ResponseHandler:
        line = self._lines.setdefault(req.connection_key, _ConnectingLine())
        connect = partial(super()._create_connection, req, *args, **kwargs)
        protocol = await line.wait_and(connect)
        if protocol.closed:  # asyncio would log each reset that this future held and nobody read
            protocol.closed.add_done_callback(asyncio.Future.exception)
        return protocol


class _ConnectingLine:
    """The calls that want a new connection to one server. Only a few connect at a time.

    If thousands connected in one turn of the event loop, the first connections would be idle for
    seconds before their requests were written, and the last would overflow the server's backlog.
    """

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_CONNECTING_AT_ONCE)
        self._successes = 0
        self._timeouts = 0
        self._lacks_files = False

    async def wait_and(self, connect: Callable[[], Awaitable[ResponseHandler]]) -> ResponseHandler:
        """When one call times out, those behind it fail with it, and do not each wait as long."""
        timeouts_before = self._timeouts
        async with self._turns:
            if self._timeouts == timeouts_before:
                try:
                    async with Patience(_CONNECT_SECONDS, progress=lambda: self._successes):
                        return await self._connect_once_a_file_is_free(connect)
                except TimeoutError:
                    self._timeouts += 1
        if self._lacks_files:
            raise OutOfFilesError("No file descriptor is left.")
        raise httpx.ConnectTimeout("No connection was made in time.")

    async def _connect_once_a_file_is_free(
        self, connect: Callable[[], Awaitable[ResponseHandler]]
    ) -> ResponseHandler:
        while True:
            try:
                connection = await connect()
            except aiohttp.ClientConnectorError as error:
                self._lacks_files = error.errno in (errno.EMFILE, errno.ENFILE)
                if not self._lacks_files:
                    raise _not_connected(error) from error.__cause__
                await asyncio.sleep(_SECONDS_TO_WAIT_FOR_A_FILE)  # each call that ends frees one
            else:
                self._successes += 1
                self._lacks_files = False
                return connection


def _not_connected(error: OSError) -> httpx.TransportError:
    # A server can accept a connection and reset it before a stalled gateway has seen it made.
    if error.errno in (errno.ECONNRESET, errno.EPIPE):
        return httpx.WriteError("The server reset the connection.")
    return httpx.ConnectError("No connection was made.")


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """With no read timeout, only TCP's own probes notice a node that has vanished."""
    family, kind, protocol, _, _ = address
    sock = socket.socket(family, kind, protocol)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 8)):
        if hasattr(socket, name):  # macOS lacks the first
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock
