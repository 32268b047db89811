"""The connections to one server: how they are opened in a burst, and how long they may idle."""

import asyncio
import errno
import functools
import socket
import ssl
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import httpx
from aiohappyeyeballs import AddrInfoType, start_connection

from rollfit.upstream.http1 import Connection
from rollfit.upstream.patience import Patience

_CONNECT_SECONDS = 30
_IDLE_SECONDS = 3  # vLLM and SGLang close an idle connection after 5
# If thousands are opened in one turn of the loop, the first are idle for seconds before their
# requests are written, and the rest overflow the server's backlog.
_OPENING_AT_ONCE = 256
_SECONDS_FOR_A_FILE = 0.5
_SECONDS_FOR_AN_ADDRESS = 0.25  # before the host's next one is tried as well
_LOOKUP_SECONDS = 10  # for which a host's addresses are believed

_tls = functools.cache(ssl.create_default_context)


class OutOfFilesError(httpx.TransportError):
    """This process has no file descriptor left, which is no fault of the server."""


class Pool:
    def __init__(self, url: httpx.URL) -> None:
        self._host = url.raw_host.decode()
        self._is_secure = url.scheme == "https"
        self._port = url.port or (443 if self._is_secure else 80)
        self._idle: deque[tuple[float, Connection]] = deque()  # each since when, oldest first
        self._sweep: asyncio.TimerHandle | None = None
        self._turns = asyncio.Semaphore(_OPENING_AT_ONCE)
        self._lookup: asyncio.Task[Sequence[AddrInfoType]] | None = None
        self._looked_up = 0.0
        self._opened = 0
        self._timeouts = 0
        self._lacks_files = False

    def take(self) -> Connection | None:
        while self._idle:
            since, connection = self._idle.pop()
            if connection.is_reusable and time.monotonic() - since < _IDLE_SECONDS:
                return connection
            connection.close()
        return None

    def keep(self, connection: Connection) -> None:
        self._idle.append((time.monotonic(), connection))
        if self._sweep is None:
            self._close_expired()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    async def open(self) -> Connection:
        """Those that wait their turn have no timers, of which thousands would fill a slow loop."""
        timeouts = self._timeouts
        async with self._turns:
            if self._timeouts == timeouts:  # else one ahead of it has waited in vain
                try:
                    return await self._open_patiently()
                except TimeoutError:
                    self._timeouts += 1
                except OSError as error:
                    # A connection can be made and reset before a stalled loop has seen it made.
                    if error.errno in (errno.ECONNRESET, errno.EPIPE):
                        raise httpx.WriteError("The server reset the connection.") from error
                    raise httpx.ConnectError("No connection was made.") from error
        if self._lacks_files:
            raise OutOfFilesError("No file descriptor is left.")
        raise httpx.ConnectTimeout("No connection was made in time.")

    async def _open_patiently(self) -> Connection:
        """It waits for as long as others get in."""
        async with Patience(_CONNECT_SECONDS, progress=lambda: self._opened):
            while True:
                try:
                    connection = await self._connect()
                    break
                except OSError as error:
                    self._lacks_files = error.errno in (errno.EMFILE, errno.ENFILE)
                    if not self._lacks_files:
                        raise
                await asyncio.sleep(_SECONDS_FOR_A_FILE)  # each call that ends frees one
        self._opened += 1
        self._lacks_files = False
        return connection

    async def _connect(self) -> Connection:
        sock = await start_connection(
            await self._look_up(),
            happy_eyeballs_delay=_SECONDS_FOR_AN_ADDRESS,
            socket_factory=_keepalive_socket,
        )
        _, connection = await asyncio.get_running_loop().create_connection(
            Connection,
            sock=sock,
            ssl=_tls() if self._is_secure else None,
            server_hostname=self._host if self._is_secure else None,
        )
        return connection

    async def _look_up(self) -> Sequence[AddrInfoType]:
        """A burst shares one look-up. An address needs none, and so waits for no thread."""
        place, stream = (self._host, self._port), socket.SOCK_STREAM
        with suppress(socket.gaierror):
            return socket.getaddrinfo(*place, type=stream, flags=socket.AI_NUMERICHOST)
        lookup = self._lookup
        is_old = time.monotonic() - self._looked_up > _LOOKUP_SECONDS
        if lookup is None or (lookup.done() and (is_old or lookup.exception())):
            addresses = asyncio.get_running_loop().getaddrinfo(*place, type=stream)
            lookup = self._lookup = asyncio.create_task(addresses)
            self._looked_up = time.monotonic()
        return await asyncio.shield(lookup)

    def _close_expired(self) -> None:
        while self._idle and time.monotonic() - self._idle[0][0] >= _IDLE_SECONDS:
            self._idle.popleft()[1].close()
        self._sweep = None
        if self._idle:
            self._sweep = asyncio.get_running_loop().call_later(1, self._close_expired)


def _keepalive_socket(address: AddrInfoType) -> socket.socket:
    """With no read timeout, only TCP's own probes notice a node that has vanished."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 8)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock
