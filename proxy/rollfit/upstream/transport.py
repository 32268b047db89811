"""httpx's way to the network, for requests whose bodies are at hand and whose length is stated.

httpx's own pool collapses under 1,000 calls, and aiohttp's transport takes a sixth of a call's CPU.
"""

import re
from collections.abc import AsyncIterator
from typing import cast

import httpx
from cachetools import LRUCache

from rollfit.upstream.connections import Pool
from rollfit.upstream.http1 import Connection

_MOST_SERVERS = 1024  # a trainer may name new ones after every step
_CONTROL = re.compile(rb"[\0\r\n]")


class Body(httpx.AsyncByteStream):
    def __init__(self, connection: Connection, pool: Pool | None) -> None:
        self._connection = connection
        self._pool = pool
        self.linger = connection.linger

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while piece := await self._connection.read():
            yield piece

    async def aclose(self) -> None:
        if self._pool and self._connection.is_reusable:
            self._pool.keep(self._connection)
        else:
            self._connection.close()


class Transport(httpx.AsyncBaseTransport):
    def __init__(self, *, reuses: bool) -> None:
        self._reuses = reuses
        self._pools: LRUCache[tuple[str, bytes], Pool] = LRUCache(_MOST_SERVERS)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        server = (url.scheme, url.netloc)
        try:
            pool = self._pools[server]
        except KeyError:
            pool = self._pools[server] = Pool(url)
        head = _head(request, host=server[1])
        body = cast(httpx.AsyncByteStream, request.stream)
        connection = pool.take() or await pool.open()
        try:
            connection.send(b"".join([head, *[part async for part in body]]))
            await connection.wait_for_headers()
        except BaseException:
            connection.close()
            raise
        stream = Body(connection, pool if self._reuses else None)
        return httpx.Response(connection.status, headers=connection.headers or None, stream=stream)

    async def aclose(self) -> None:
        for pool in self._pools.values():
            pool.close()


def _head(request: httpx.Request, host: bytes) -> bytes:
    lines = [
        b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path),
        b"host: " + host,
        *map(b": ".join, request.headers.raw),
    ]
    if _CONTROL.search(b"".join(lines)):
        raise httpx.LocalProtocolError("A header holds a line break.")
    return b"\r\n".join([*lines, b"\r\n"])
