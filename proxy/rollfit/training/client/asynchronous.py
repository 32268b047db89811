"""The client for asyncio."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rollfit.training.client.sync import Client

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 64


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
        admin_key: str | None = None,
        timeout: float = 60.0,
        retry_seconds: float = 120.0,
    ) -> None:
        client = Client(urls, admin_key=admin_key, timeout=timeout, retry_seconds=retry_seconds)
        self.urls = client.urls
        self.gateway = client.gateway
        self.base_url = client.base_url
        self._client = client
        self._threads = ThreadPoolExecutor(_THREADS, "rollfit-client")

    finish = _awaited(Client.finish)
    read = _awaited(Client.read)
    rollouts = _awaited(Client.rollouts)
    calls = _awaited(Client.calls)
    batch = _awaited(Client.batch)
    pause = _awaited(Client.pause)
    resume = _awaited(Client.resume)
    set_upstreams = _awaited(Client.set_upstreams)
    status = _awaited(Client.status)

    async def aclose(self) -> None:
        """Also ends the retries of calls that were cancelled."""
        self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
