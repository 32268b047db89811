"""HTTP to the replicas. A call is sent exactly once here: only the gateway may send it again."""

import asyncio
import errno
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakSet

import httpx

from rollfit.core.wire import dumps, loads
from rollfit.upstream.answers import (
    TRANSPORT_ERRORS,
    Answer,
    ConnectionLostError,
    InterceptedError,
    Response,
    SentLateError,
    UnreachableError,
    UpstreamError,
    no_answer,
)
from rollfit.upstream.patience import Patience
from rollfit.upstream.replicas import Replica, Replicas, choose, has_others
from rollfit.upstream.transport import Transport

T = TypeVar("T")

_logger = logging.getLogger("rollfit")

MOST_LATE_SENDS = 10  # of one request
_LATE_SECONDS = 1  # no server closes a new connection sooner for being idle
_PROBE_SECONDS = 10
_STRAGGLER_SECONDS = 1
_url = lru_cache(maxsize=1024)(httpx.URL)


class _RequestBody(httpx.AsyncByteStream):
    """A body that notes when it is written, and then frees its bytes while the reply is awaited."""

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
        """Whether so much time went by that a server may have closed the connection as idle."""
        return (self._written or time.monotonic()) - self.made > _LATE_SECONDS


class Upstream:
    """All the replicas, and every kind of request to them."""

    def __init__(self, urls: Iterable[str], transport: httpx.AsyncBaseTransport | None) -> None:
        self.replicas = Replicas(urls)
        self._pooled = transport or Transport(reuses_connections=True)
        self._fresh = transport or Transport(reuses_connections=False)
        self._intercepted: WeakSet[Replica] = WeakSet()  # those of which the log has said so
        self._tasks: set[asyncio.Task[Any]] = set()
        self._rechecks: dict[Replica, asyncio.Task[Answer | None]] = {}

    def in_background(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a request of rollfit's own. It outlives whoever asked for it, and `close` ends it."""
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
        """POST `body`, or GET if it is None. To leave the block early aborts the reply.

        `fresh` asks for a new connection, since the server may be closing one from the pool.
        """
        stream = _RequestBody(body)
        request = _request(replica.url + path, body, headers, stream)
        del body  # so that `stream` can free it
        transport = self._fresh if fresh else self._pooled
        replica.in_flight += 1
        try:
            try:
                response = await transport.handle_async_request(request)
            except TRANSPORT_ERRORS as error:
                raise _judge(replica, error, stream, fresh=fresh) from None
            replica.answered(stream.made)
            try:
                yield Response(replica.url, response)
            finally:
                await response.aclose()
        finally:
            replica.in_flight -= 1

    async def probe(self, replica: Replica, headers: Mapping[str, str]) -> Answer | None:
        """Ask a replica for its models, and learn by that whether it is up.

        /health would not do: a gateway may lack it, and LiteLLM's runs a completion on every model.
        """
        began = time.monotonic()
        try:
            answer = await self._get(replica, "/v1/models", headers)
        except InterceptedError as error:
            if replica not in self._intercepted:
                self._intercepted.add(replica)
                _logger.warning("%s", error)
            replica.lists_slowly = False
            replica.up = False
            return None
        except UpstreamError:  # `open` has marked the replica down, if that was its fault
            replica.lists_slowly = False
            return None
        except TimeoutError:
            replica.lists_slowly = True
            replica.up = replica.health.gave_output_since(began)
            return None
        self._intercepted.discard(replica)
        replica.lists_slowly = False
        replica.up = answer.status < 500
        return answer

    async def get(self, replica: Replica, path: str, headers: Mapping[str, str]) -> Answer | None:
        """Ask a replica about itself. None if it does not answer in time."""
        try:
            return await self._get(replica, path, headers)
        except InterceptedError as error:  # some servers redirect /metrics, and are well
            return error.answer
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
        """Find out, after a lost connection, whether the replica is still up.

        If it is, the rollout stays on it, and so keeps its prefix cache.
        """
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
            await wait_for_most(tasks, lambda task: not task.exception())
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
        return good[0]._replace(data=_merged_lists([answer.data for answer in good]))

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
    encoded.append((b"content-length", b"%d" % len(body or b"")))
    if body is None:
        return httpx.Request("GET", _url(url), headers=encoded, stream=stream)
    encoded.append((b"content-type", b"application/json"))
    return httpx.Request("POST", _url(url), headers=encoded, stream=stream)


def _judge(
    replica: Replica, error: BaseException, body: _RequestBody, *, fresh: bool
) -> UpstreamError:
    """Note what a request with no answer shows about its replica, and give the error to raise."""
    failure = no_answer(replica.url, error, was_sent_late=fresh and body.was_late)
    is_unreachable = isinstance(failure, UnreachableError)
    broke_a_new_connection = fresh and type(failure) is ConnectionLostError
    if is_unreachable or broke_a_new_connection:
        replica.up = False
    was_refused = getattr(error.__cause__, "errno", None) == errno.ECONNREFUSED
    if was_refused and replica.refused_at is None:
        # Keep the first refusal: a call that is made after it may only connect after the last.
        replica.refused_at = body.made
    return failure


# The lists of models of several replicas


async def wait_for_most(
    tasks: Collection[asyncio.Task[T]], has_answer: Callable[[asyncio.Task[T]], bool]
) -> None:
    """Wait until one task has an answer, and then only briefly for the rest. None is cancelled."""
    pending = set(tasks)
    while pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if any(map(has_answer, done)):
            break
    if pending:
        with suppress(TimeoutError):
            async with Patience(_STRAGGLER_SECONDS):
                await asyncio.wait(pending)


def _merged_lists(answers: list[bytes]) -> bytes:
    """The first answer, plus the models that only the others have. Unchanged if any is no list."""
    if len(answers) == 1:
        return answers[0]
    models: dict[str, Any] = {}
    try:
        documents: list[Any] = [loads(answer) for answer in answers]
        for document in documents:
            for model in document["data"]:
                models.setdefault(model["id"], model)
    except (ValueError, TypeError, KeyError):
        return answers[0]
    return dumps(documents[0] | {"data": list(models.values())})
