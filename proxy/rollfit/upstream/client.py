"""Send a request upstream. The only retry here is of a connection that failed before any reply."""

import socket
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from typing import cast

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from rollfit.core.errors import RollfitError
from rollfit.upstream.replicas import Replica, Replicas

# There is no read timeout: it would kill exactly the longest trajectories.
_EXTENSIONS = {"timeout": {"connect": 30.0}}
_IDLE_SECONDS = 3  # vLLM closes an idle connection after 5
_FAILURES = (httpx.TransportError, aiohttp.ClientError, OSError)
_url = lru_cache(maxsize=1024)(httpx.URL)


class ConnectionLostError(RollfitError):
    """No replica could be reached, or one broke off its reply."""


class Reply:
    def __init__(self, replica: Replica, response: httpx.Response) -> None:
        self.url, self.status, self.headers = replica.url, response.status_code, response.headers
        self._stream = cast(httpx.AsyncByteStream, response.stream)

    async def chunks(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield chunk
        except _FAILURES as error:
            message = f"{self.url} broke off its reply ({_name(error)}). See its log."
            raise ConnectionLostError(message) from None

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks()])


class Upstream:
    def __init__(self, urls: Iterable[str], transport: httpx.AsyncBaseTransport | None) -> None:
        self.replicas = Replicas(urls)
        # httpx's own transport costs four times the CPU, and its pool collapses under 1,000 calls.
        self._pooled = transport or AiohttpTransport(client=partial(_session, pooled=True))
        self._fresh = transport or AiohttpTransport(client=partial(_session, pooled=False))

    @asynccontextmanager
    async def request(
        self,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str],
        rollout_id: str | None = None,
        *,
        replica: Replica | None = None,
    ) -> AsyncIterator[Reply]:
        """POST `body`, or GET. Leaving the block closes an unread reply, which aborts it."""
        ranked = [replica] if replica else self.replicas.ranked(rollout_id)
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        if body is not None:
            encoded.append((b"content-type", b"application/json"))
        for chosen in ranked:
            request = httpx.Request(
                "GET" if body is None else "POST",
                _url(chosen.url + path),
                content=body,
                headers=encoded,
                extensions=_EXTENSIONS,
            )
            chosen.in_flight += 1
            try:
                try:
                    response = await self._send(request)
                except _FAILURES as error:
                    chosen.up, cause = False, _name(error)
                    continue
                if path.endswith("completions"):
                    chosen.replied(response.status_code)
                try:
                    yield Reply(chosen, response)
                finally:
                    await response.aclose()
                return
            finally:
                chosen.in_flight -= 1
        urls = ", ".join(replica.url for replica in ranked)
        raise ConnectionLostError(
            f"No reply from {urls} ({cause}). Check that vLLM runs, and check --upstream."
        )

    async def close(self) -> None:
        await self._pooled.aclose()
        await self._fresh.aclose()

    async def _send(self, request: httpx.Request) -> httpx.Response:
        try:
            return await self._pooled.handle_async_request(request)
        except _FAILURES:
            # Upstream may have just closed an idle connection, and after a burst the whole pool
            # is that old. Only a new connection shows whether the replica is down.
            return await self._fresh.handle_async_request(request)


def _name(error: BaseException) -> str:
    # Only the kind: aiohttp's own messages can hold the request's headers.
    return type(error.__cause__ or error).__name__


def _session(*, pooled: bool) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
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
