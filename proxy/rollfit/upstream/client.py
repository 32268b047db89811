"""HTTP to the replicas. A call is sent exactly once here: only the gateway may send it again."""

import asyncio
import errno
import os
import ssl
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import httpx

from rollfit.core.errors import RollfitError
from rollfit.upstream import lists
from rollfit.upstream.connections import OutOfFilesError
from rollfit.upstream.patience import Patience
from rollfit.upstream.replicas import Replica, Replicas, choose, has_others
from rollfit.upstream.transport import Body, Transport

T = TypeVar("T")

MOST_LATE_SENDS = 10  # of one request
_LATE_SECONDS = 1  # no server closes a new connection sooner for being idle
_PROBE_SECONDS = 10
_FAILURES = (httpx.TransportError, OSError)
_url = lru_cache(maxsize=1024)(httpx.URL)


class UpstreamError(RollfitError):
    """A request got no whole answer."""


class UnreachableError(UpstreamError):
    """No connection was made, so the server never saw the request."""


class ConnectionLostError(UpstreamError):
    """The connection broke before any answer.

    The server may have been closing it as idle, or may have died of the request.
    """


class SentLateError(ConnectionLostError):
    """A new connection broke, and rollfit was so busy that it had left it idle for a while."""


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

    async def linger(self, seconds: float) -> None:
        """Let the next piece grow for so long."""
        if isinstance(self._stream, Body):
            await self._stream.linger(seconds)

    async def read(self) -> Answer:
        data = b"".join([piece async for piece in self.pieces()])
        retry_after = None
        if self.status != 200:
            retry_after = self._headers.get("retry-after")
        return Answer(self.url, self.status, retry_after, data)


class _RequestBody(httpx.AsyncByteStream):
    """It knows when it was written, and then lets go of its bytes, which no reply waits for."""

    def __init__(self, data: bytes | None) -> None:
        self._data = data or b""
        self.made = time.monotonic()
        self._written: float | None = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._written = time.monotonic()
        data, self._data = self._data, b""
        yield data

    @property
    def was_late(self) -> bool:
        return (self._written or time.monotonic()) - self.made > _LATE_SECONDS


class Upstream:
    def __init__(self, urls: Iterable[str], transport: httpx.AsyncBaseTransport | None) -> None:
        self.replicas = Replicas(urls)
        self._pooled = transport or Transport(reuses=True)
        self._fresh = transport or Transport(reuses=False)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._rechecks: dict[Replica, asyncio.Task[Answer | None]] = {}

    def in_background(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """For requests of rollfit's own, which outlive whoever asked and end with `close`."""
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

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
        stream = _RequestBody(body)
        request = _request(replica.url + path, body, headers, stream)
        del body
        transport = self._fresh if fresh else self._pooled
        replica.in_flight += 1
        try:
            try:
                response = await transport.handle_async_request(request)
            except _FAILURES as error:
                failure = _no_answer(replica, error, was_late=fresh and stream.was_late)
                kind = type(failure)
                if kind is UnreachableError or (fresh and kind is ConnectionLostError):
                    replica.up = False
                if getattr(error.__cause__, "errno", None) == errno.ECONNREFUSED:
                    # The first counts: a call that is made after it may connect after the last.
                    replica.refused_at = replica.refused_at or stream.made
                raise failure from None
            replica.answered(stream.made)
            try:
                yield Response(replica, response)
            finally:
                await response.aclose()
        finally:
            replica.in_flight -= 1

    async def probe(self, replica: Replica, headers: Mapping[str, str]) -> Answer | None:
        """Ask a replica for its models, and learn by that whether it is up."""
        # Not /health: a gateway may lack it, and LiteLLM's runs a completion on every model.
        began = time.monotonic()
        try:
            answer = await self._get(replica, "/v1/models", headers)
        except UpstreamError:  # and `open` has judged whose fault that was
            replica.lists_slowly = False
            return None
        except TimeoutError:
            replica.lists_slowly = True
            replica.up = replica.health.gave_output_since(began)
            return None
        replica.lists_slowly = False
        replica.up = answer.status < 500
        return answer

    async def get(self, replica: Replica, path: str, headers: Mapping[str, str]) -> Answer | None:
        """Ask a replica about itself. None if it does not answer in time."""
        try:
            return await self._get(replica, path, headers)
        except (UpstreamError, TimeoutError):
            return None

    async def fetch(
        self, path: str, body: bytes | None, headers: Mapping[str, str], rollout_id: str | None
    ) -> Answer:
        """Relay a request that generates nothing, and so needs no record and no pause.

        With no body it is for the list of models, and gets those of all replicas. Otherwise it
        passes over replicas that cannot be reached, as a call does. Raises UpstreamError.
        """
        if body is None:
            return await self._list_models(path, headers)
        replicas = self.replicas.serving(None)
        unreachable: list[Replica] = []
        while True:
            replica = choose(replicas, rollout_id, avoid=unreachable)
            try:
                return await self.ask(replica, path, body, headers)
            except UpstreamError:
                unreachable.append(replica)
                if replica.up or not has_others(replicas, unreachable):
                    raise

    async def ask(
        self, replica: Replica, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> Answer:
        """A request that generates nothing, sent again after a lost connection as a call is."""
        try:
            return await self._ask(replica, path, body, headers, fresh=False)
        except ConnectionLostError:
            return await self._ask_afresh(replica, path, body, headers)

    async def recheck(self, replica: Replica, headers: Mapping[str, str]) -> None:
        """After a lost connection: a rollout should leave its prefix cache only if that is gone."""
        if replica.lists_slowly or not has_others(self.replicas.all, [replica]):
            return
        if replica not in self._rechecks:  # thousands of calls may have lost theirs together
            self._rechecks[replica] = self.in_background(self.probe(replica, headers))
            self._rechecks[replica].add_done_callback(lambda _: self._rechecks.pop(replica))
        await asyncio.shield(self._rechecks[replica])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._pooled.aclose()
        await self._fresh.aclose()

    async def _list_models(self, path: str, headers: Mapping[str, str]) -> Answer:
        replicas = self.replicas.all
        asked = [each for each in replicas if each.up and not each.lists_slowly] or replicas
        tasks = [self.in_background(self._get(each, path, headers)) for each in asked]
        try:
            await lists.wait_for_most(tasks, lambda task: not task.exception())
            done = [task for task in tasks if task.done()]
        finally:
            for task in tasks:
                task.cancel()
        answers = [task.result() for task in done if not task.exception()]
        if not answers:
            error = done[0].exception()
            if isinstance(error, TimeoutError):
                raise UpstreamError(f"{asked[0].url} does not list its models. See its log.")
            return done[0].result()
        good = [answer for answer in answers if answer.status == 200] or answers[:1]
        return good[0]._replace(data=lists.merged([answer.data for answer in good]))

    async def _get(self, replica: Replica, path: str, headers: Mapping[str, str]) -> Answer:
        async with Patience(_PROBE_SECONDS):
            return await self._ask_afresh(replica, path, None, headers)

    async def _ask_afresh(
        self, replica: Replica, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> Answer:
        for _ in range(MOST_LATE_SENDS - 1):
            with suppress(SentLateError):
                return await self._ask(replica, path, body, headers, fresh=True)
        return await self._ask(replica, path, body, headers, fresh=True)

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


def _request(
    url: str, body: bytes | None, headers: Mapping[str, str], stream: _RequestBody
) -> httpx.Request:
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    if body is None:
        return httpx.Request("GET", _url(url), headers=encoded, stream=stream)
    encoded += [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    return httpx.Request("POST", _url(url), headers=encoded, stream=stream)


def _no_answer(replica: Replica, error: BaseException, *, was_late: bool) -> UpstreamError:
    if isinstance(error, OutOfFilesError):
        return UpstreamError(
            f"rollfit has no file descriptor left for a connection to {replica.url}. Each call "
            "takes two: raise the hard limit of `ulimit -n`, or lower --max-in-flight."
        )
    if isinstance(error, httpx.LocalProtocolError):
        return UpstreamError("A header for upstream holds a line break. Check --upstream-key.")
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return UnreachableError(
            f"No reply from {replica.url} ({_name(error)}). Check that the server runs, and "
            "check --upstream."
        )
    if was_late:
        return SentLateError(
            f"{replica.url} closed a new connection while rollfit was too busy to write to it. "
            "Give rollfit more CPU, or lower --max-in-flight."
        )
    return ConnectionLostError(
        f"No reply from {replica.url}, which closed the connection ({_name(error)}). See its log."
    )


def _name(error: BaseException) -> str:
    # Only the kind: a transport's own messages can hold the request's headers.
    cause = error.__cause__ or error
    if (
        isinstance(cause, OSError)
        and (cause.errno or 0) > 0
        and not isinstance(cause, ssl.SSLError)
    ):
        return os.strerror(cause.errno or 0)
    return type(cause).__name__
