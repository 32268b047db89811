"""The client for asyncio."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from rollfit.training.client.connection import AdminKey
from rollfit.training.client.opened import OpenedRollout, OpenKeywords, leave, open_rollout
from rollfit.training.client.sync import Client

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 64
_GRACE_SECONDS = 10  # for finishes whose tasks were cancelled; a gateway that is up needs far less


def _awaited(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def run(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        job = functools.partial(method, self._client, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._threads, job)

    return run


class AsyncClient:
    """Client, with every method that does I/O awaited.

    The work runs on threads of its own: decoding a step and building its batch take long enough to
    stall the agents on the same loop, and retries must not use up the loop's default threads.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        run: str | None = None,
        admin_key: AdminKey = None,
        timeout: float = 60.0,
        retry_seconds: float = 120.0,
    ) -> None:
        client = Client(
            urls, run=run, admin_key=admin_key, timeout=timeout, retry_seconds=retry_seconds
        )
        self.urls = client.urls
        self.run = client.run
        self.gateway = client.gateway
        self.base_url = client.base_url
        self._client = client
        self._threads = ThreadPoolExecutor(_THREADS, "rollfit-client")
        self._finishing: set[asyncio.Future[None]] = set()

    @asynccontextmanager
    async def rollout(
        self, rollout_id: str | None = None, **opening: Unpack[OpenKeywords]
    ) -> AsyncIterator[OpenedRollout]:
        """Open a rollout. Leaving the block finishes it, even by an exception or a cancellation."""
        opened = self._threads.submit(open_rollout, self._client, rollout_id, opening)
        try:
            # Shielded: a thread cannot be stopped, so the rollout opens whatever happens here.
            yield await asyncio.shield(asyncio.wrap_future(opened))
        except BaseException as raised:
            await self._leave(opened, raised)
            raise
        await self._leave(opened, None)

    open = _awaited(Client.open)
    finish = _awaited(Client.finish)
    discard = _awaited(Client.discard)
    read = _awaited(Client.read)
    rollouts = _awaited(Client.rollouts)
    calls = _awaited(Client.calls)
    batch = _awaited(Client.batch)
    samples = _awaited(Client.samples)
    record_step = _awaited(Client.record_step)
    validation = _awaited(Client.validation)
    pause = _awaited(Client.pause)
    progress = _awaited(Client.progress)
    resume = _awaited(Client.resume)
    set_upstreams = _awaited(Client.set_upstreams)
    status = _awaited(Client.status)

    async def aclose(self) -> None:
        """Also ends the retries of calls that were cancelled."""
        try:
            if self._finishing:
                await asyncio.wait(self._finishing, timeout=_GRACE_SECONDS)
        finally:
            self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _leave(self, opened: Future[OpenedRollout], raised: BaseException | None) -> None:
        """A cancellation shortens the wait for the finish, and never stops it."""

        # An agent can also let out the cancellation of a task of its own.
        task = asyncio.current_task()
        is_cancelling = task is not None and task.cancelling() > 0
        cancelled = isinstance(raised, KeyboardInterrupt) or (
            is_cancelling and isinstance(raised, asyncio.CancelledError)
        )

        def finish_once_open() -> None:
            if opened.exception() is None:
                leave(self._client, opened.result(), raised, cancelled=cancelled)

        finishing = asyncio.wrap_future(self._threads.submit(finish_once_open))
        self._finishing.add(finishing)
        finishing.add_done_callback(self._finishing.discard)
        try:
            await asyncio.shield(finishing)
        except asyncio.CancelledError:
            # Whoever cancels a step's stragglers reads the step next.
            await asyncio.wait([finishing], timeout=_GRACE_SECONDS)
            raise
