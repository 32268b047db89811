"""The connections under the client: how they are opened in a burst, and how long they may idle."""

import asyncio
import errno
import socket
from collections import defaultdict
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

from rollfit.upstream.patience import Patience

_CONNECT_SECONDS = 30
_IDLE_SECONDS = 3  # vLLM and SGLang close an idle connection after 5
# If thousands are opened in one turn of the loop, the first are idle for seconds before their
# requests are written, and the rest overflow the server's backlog.
_OPENING_AT_ONCE = 256
_SECONDS_FOR_A_FILE = 0.5


class OutOfFilesError(aiohttp.ClientError):
    """This process has no file descriptor left, which is no fault of the server."""


class _Door:
    """To one server."""

    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(_OPENING_AT_ONCE)
        self.entries = 0
        self.timeouts = 0
        self.lacks_files = False


class _Connector(aiohttp.TCPConnector):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._doors: defaultdict[str, _Door] = defaultdict(_Door)

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **kwargs: Any) -> Connection:
        """Those that wait their turn have no timers, of which thousands would fill a slow loop."""
        door = self._doors[req.url.raw_authority]
        timeouts = door.timeouts
        async with door.turns:
            if door.timeouts == timeouts:  # else one ahead of it has waited in vain
                try:
                    return await super().connect(req, *args, **kwargs)
                except TimeoutError:
                    door.timeouts += 1
        raise OutOfFilesError if door.lacks_files else TimeoutError

    async def _create_connection(
        self, req: aiohttp.ClientRequest, *args: Any, **kwargs: Any
    ) -> ResponseHandler:
        """aiohttp's documented hook for a new one. It waits for as long as others get in."""
        door = self._doors[req.url.raw_authority]
        async with Patience(_CONNECT_SECONDS, progress=lambda: door.entries):
            while True:
                try:
                    connection = await super()._create_connection(req, *args, **kwargs)
                    break
                except OSError as error:
                    door.lacks_files = error.errno in (errno.EMFILE, errno.ENFILE)
                    if not door.lacks_files:
                        raise
                await asyncio.sleep(_SECONDS_FOR_A_FILE)  # each call that ends frees one
        door.entries += 1
        door.lacks_files = False
        return connection


def session(*, pooled: bool) -> aiohttp.ClientSession:
    connector = _Connector(
        limit=0,
        force_close=not pooled,
        keepalive_timeout=_IDLE_SECONDS if pooled else None,
        socket_factory=_keepalive_socket,
    )
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """With no read timeout, only TCP's own probes notice a node that has vanished."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 8)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock
