"""HTTP to the replicas. A call is sent exactly once here: only the gateway may send it again."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from typing import NamedTuple, cast

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from rollfit.core.errors import RollfitError
from rollfit.upstream.replicas import Replica, Replicas

# There is no read timeout: it would kill exactly the longest trajectories.
_EXTENSIONS = {"timeout": {"connect": 30.0}}
_IDLE_SECONDS = 3  # vLLM and SGLang close an idle connection after 5
_PROBE_SECONDS = 10
_FAILURES = (httpx.TransportError, aiohttp.ClientError, OSError)
_url = lru_cache(maxsize=1024)(httpx.URL)


class UpstreamError(RollfitError):
    """A request got no whole answer."""


class UnreachableError(UpstreamError):
    """No connection was made, so the server never saw the request."""


class ConnectionLostError(UpstreamError):
    """The connection broke before any answer.

    The server may have been closing it as idle, or may have died of the request.
    """


class Answer(NamedTuple):
    """A response that has been read whole."""

    url: str
    status: int
    retry_after: str | None
    data: bytes


class Response:
    def __init__(self, replica: Replica, response: httpx.Response) -> None:
        self.url = replica.url
        self.status = response.status_code
        self._headers = response.headers
        self._stream = cast(httpx.AsyncByteStream, response.stream)

    async def pieces(self) -> AsyncIterator[bytes]:
        try:
            async for piece in self._stream:
                yield piece
        except _FAILURES as error:
            message = f"{self.url} broke off its reply ({_name(error)}). See its log."
            raise UpstreamError(message) from None

    async def read(self) -> Answer:
        data = b"".join([piece async for piece in self.pieces()])
        retry_after = None
        if self.status != 200:
            retry_after = self._headers.get("retry-after")
        return Answer(self.url, self.status, retry_after, data)


class Upstream:
    def __init__(self, urls: Iterable[str], transport: httpx.AsyncBaseTransport | None) -> None:
        self.replicas = Replicas(urls)
        # httpx's own transport costs four times the CPU, and its pool collapses under 1,000 calls.
        self._pooled = transport or AiohttpTransport(client=partial(_session, pooled=True))
        self._fresh = transport or AiohttpTransport(client=partial(_session, pooled=False))

    @asynccontextmanager
    async def open(
        self,
        replica: Replica,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str],
        *,
        fresh: bool,
    ) -> AsyncIterator[Response]:
        """POST `body`, or GET, once. Leaving the block closes an unread response, which aborts it.

        `fresh` takes a new connection, where one from the pool may be one that upstream is closing.
        """
        request = _request(replica.url + path, body, headers)
        transport = self._fresh if fresh else self._pooled
        replica.in_flight += 1
        try:
            try:
                response = await transport.handle_async_request(request)
            except _FAILURES as error:
                failure = _no_answer(replica, error)
                if fresh or isinstance(failure, UnreachableError):
                    replica.up = False
                raise failure from None
            try:
                yield Response(replica, response)
            finally:
                await response.aclose()
        finally:
            replica.in_flight -= 1

    async def probe(self, replica: Replica, headers: Mapping[str, str]) -> Answer | None:
        """Ask a replica for its models, and learn by that whether it is up."""
        # Not /health: a gateway may lack it, and LiteLLM's runs a completion on every model.
        answer = await self.get(replica, "/v1/models", headers)
        replica.up = answer is not None and answer.status < 500
        return answer

    async def get(self, replica: Replica, path: str, headers: Mapping[str, str]) -> Answer | None:
        """Ask a replica about itself. None if it does not answer in time."""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                return await self._ask(replica, path, None, headers, fresh=True)
        except (UpstreamError, TimeoutError):
            return None

    async def fetch(
        self, path: str, body: bytes | None, headers: Mapping[str, str], rollout_id: str | None
    ) -> Answer:
        """A request that generates nothing, and so needs no record and no pause.

        It follows the rules for a call: it passes over replicas that cannot be reached, and is
        sent once more after a lost connection. Raises UpstreamError.
        """
        unreachable: list[Replica] = []
        was_lost = False
        while True:
            replica = self.replicas.choose(rollout_id, avoid=unreachable)
            try:
                return await self._ask(replica, path, body, headers, fresh=was_lost)
            except UnreachableError:
                unreachable.append(replica)
                if not self.replicas.has_others(unreachable):
                    raise
            except ConnectionLostError:
                if was_lost:
                    raise
                was_lost = True
                await self.recheck(replica, headers)

    async def recheck(self, replica: Replica, headers: Mapping[str, str]) -> None:
        """After a lost connection: a rollout should leave its prefix cache only if that is gone."""
        if self.replicas.has_others([replica]):
            await self.probe(replica, headers)

    async def close(self) -> None:
        await self._pooled.aclose()
        await self._fresh.aclose()

    async def _ask(
        self,
        replica: Replica,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str],
        *,
        fresh: bool,
    ) -> Answer:
        async with self.open(replica, path, body, headers, fresh=fresh) as response:
            return await response.read()


def _request(url: str, body: bytes | None, headers: Mapping[str, str]) -> httpx.Request:
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    if body is None:
        return httpx.Request("GET", _url(url), headers=encoded, extensions=_EXTENSIONS)
    encoded.append((b"content-type", b"application/json"))
    return httpx.Request("POST", _url(url), content=body, headers=encoded, extensions=_EXTENSIONS)


def _no_answer(replica: Replica, error: BaseException) -> UpstreamError:
    # aiohttp's transport calls every broken connection a ConnectError, so its own error decides.
    if isinstance(error.__cause__, aiohttp.ClientError):
        never_connected = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
        is_unreachable = isinstance(error.__cause__, never_connected)
    else:
        is_unreachable = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
    if is_unreachable:
        return UnreachableError(
            f"No reply from {replica.url} ({_name(error)}). Check that the server runs, and "
            "check --upstream."
        )
    return ConnectionLostError(
        f"No reply from {replica.url}, which closed the connection ({_name(error)}). See its log."
    )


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
