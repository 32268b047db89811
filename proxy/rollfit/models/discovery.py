"""Ask each replica what it serves and what it is. The same request shows whether it is up.

Each is asked on its own, and its answer counts as soon as it comes, so none waits for another.
"""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from rollfit import engines
from rollfit.core import middleware
from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json
from rollfit.engines.base import Card, Engine
from rollfit.models.counting import test_counting
from rollfit.telemetry.log import logger, printable
from rollfit.upstream.client import Upstream, wait_for_most
from rollfit.upstream.patience import Backoff
from rollfit.upstream.replicas import Replica

# An engine is asked again at the longer interval even when all is well, since a server may be
# upgraded between two looks at its list.
_RETRY_SECONDS = (1, 60)


class DiscoveredServer:
    """What one replica has said of itself. That is kept while it is down."""

    def __init__(
        self,
        replica: Replica,
        upstream: Upstream,
        choice: str,
        key: dict[str, str],
        on_change: Callable[[], None],
    ) -> None:
        self.replica = replica
        self.cards: dict[str, Card] = {}
        self.engine = engines.undiscovered(choice)
        self.key = key  # the latest with which it gave its list
        self.wants_key = False
        self.may_have_restarted = True
        self._upstream = upstream
        self._choice = choice
        self._on_change = on_change
        self._running: asyncio.Task[bool] | None = None
        self._next: asyncio.Task[bool] | None = None
        self._engine_retries = Backoff(*_RETRY_SECONDS)
        self._count_retries = Backoff(*_RETRY_SECONDS)
        self._retrying: dict[str, asyncio.Task[None]] = {}
        self._lacks_version = False
        self._launches = replica.launches  # when it was last asked what it is
        self._reported: object = None

    def look(self, *, anew: bool) -> asyncio.Task[bool]:
        """Callers share one request. With `anew`, one that has already begun does not count."""
        if self._running and not self._running.done() and not anew:
            return self._running
        if self._next is None:
            self._next = self._upstream.in_background(self._look_next())
        return self._next

    async def read(self, key: dict[str, str]) -> bool:
        """Whether it said what it serves, be that nothing."""
        answer = await self._upstream.probe(self.replica, key)
        self.wants_key = answer is not None and answer.status in (401, 403)
        cards = None
        if answer and answer.status == 200:
            kind = engines.kind_of(answer.data, self._choice)
            cards = kind.cards(answer.data)
        if cards is None:
            self.may_have_restarted = True
        else:
            self.key = key
            await self._take(kind, cards)
        has_said = cards is not None or (answer is not None and answer.status in (200, 404, 405))
        if has_said:
            self.replica.lists_none = not self.cards
        self._retry_what_failed()
        self._report()
        return has_said

    def _report(self) -> None:
        state = (self.cards, self.engine, self.replica.up, self.replica.lists_none)
        if state != self._reported:
            self._reported = state
            self._on_change()

    async def _look_next(self) -> bool:
        if self._running and not self._running.done():
            await asyncio.wait([self._running])
        self._running, self._next = self._next, None
        return await self.read(self.key)

    async def _take(self, kind: type[Engine], cards: dict[str, Card]) -> None:
        is_the_same = isinstance(self.engine, kind) and _bases(cards) == _bases(self.cards)
        if self.may_have_restarted or not is_the_same:
            self.may_have_restarted = False
            self.replica.launches += 1
        if self._launches != self.replica.launches:  # a call or its metrics may have shown that too
            self._launches = self.replica.launches
            self._engine_retries.reset()
            engine = await self._find_engine(kind, cards)
            if engine.version or not is_the_same:  # else what it said before is the best guess
                self.engine = engine
        self.cards = cards
        self.replica.models = cards.keys()

    async def _find_engine(self, kind: type[Engine], cards: Mapping[str, Card]) -> Engine:
        failed: list[str] = []
        unanswered: list[str] = []

        async def get(path: str) -> bytes | None:
            answer = None
            if not unanswered:  # one wait is enough
                answer = await self._upstream.get(self.replica, path, self.key)
            if answer and answer.status == 200:
                return answer.data
            failed.append(path)
            if answer is None or answer.status >= 500:
                unanswered.append(path)
            return None

        engine = await kind.discover(cards, get)
        self._engine_retries.put_off()
        if engine.may_have_middleware:
            await self._ask_for_middleware()
        elif not unanswered:
            self.replica.has_middleware = False
        if engine.version and unanswered and engine.version == self.engine.version:
            return self.engine  # which may know what was left out this time
        self._say_of_version(engine, failed)
        return engine

    async def _ask_for_middleware(self) -> None:
        answer = await self._upstream.get(self.replica, middleware.PATH, self.key)
        if answer and answer.status < 500:  # else what it said before is the best guess
            self.replica.has_middleware = middleware.is_announced(answer.data)

    def _retry_what_failed(self) -> None:
        replica = self.replica
        if not replica.up:
            return
        self._retrying = {name: task for name, task in self._retrying.items() if not task.done()}
        if self.cards and self._engine_retries.is_due and "engine" not in self._retrying:
            self._retrying["engine"] = self._upstream.in_background(self._retry_engine())
        is_in_doubt = replica.count_is_doubted or not replica.counts
        if is_in_doubt and self._count_retries.is_due and "count" not in self._retrying:
            self._retrying["count"] = self._upstream.in_background(self._retry_count())

    async def _retry_engine(self) -> None:
        known = self.engine
        found = await self._find_engine(type(known), self.cards)
        if self.engine is known and found.version and found.improves_on(known):
            self.engine = found
            self._report()

    async def _retry_count(self) -> None:
        """With a prompt of rollfit's own, so that no call waits, and none is to blame."""
        body: Json = {"prompt": "Hi."}
        if self.cards:
            body["model"] = next(iter(self.cards))
        request = ModelRequest("completions", body)
        await test_counting(self._upstream, self.replica, self.engine, request, self.key)
        self.replica.count_is_doubted = False
        if self.replica.counts:
            self._count_retries.reset()
        self._count_retries.put_off()

    def _say_of_version(self, engine: Engine, failed: list[str]) -> None:
        url = self.replica.url
        if failed and not engine.version and not self.engine.version and not self._lacks_version:
            self._lacks_version = True
            logger.warning(
                "%s%s gave no version, so the newest is assumed. It will be asked again.",
                *(url, failed[0]),
            )
        elif engine.version and self._lacks_version:
            self._lacks_version = False
            logger.info("Upstream %s now gives its version: %s.", url, printable(engine.version))


class Discovery:
    def __init__(
        self, upstream: Upstream, choice: str, key: dict[str, str], on_change: Callable[[], None]
    ) -> None:
        self._upstream = upstream
        self._new_server = partial(
            DiscoveredServer, upstream=upstream, choice=choice, key=key, on_change=on_change
        )
        self._servers: dict[Replica, DiscoveredServer] = {}
        self._accepted: dict[str, str] = {}  # a lent key, kept for replicas that come later

    @property
    def servers(self) -> list[DiscoveredServer]:
        """In the order of --upstream."""
        known = self._servers
        self._servers = {
            replica: known.get(replica) or self._new_server(replica)
            for replica in self._upstream.replicas.all
        }
        return list(self._servers.values())

    async def look(self, lent: dict[str, str], *, anew: bool) -> None:
        """Read the lists again. A replica that wants a key gets the one that a call lends."""
        await _wait({server: server.look(anew=anew) for server in self.servers})
        await self._lend(lent or self._accepted)

    async def start_over(self) -> None:
        """The trainer has just named the replicas, so they may all be new, and it can wait."""
        servers = self.servers
        for server in servers:
            server.may_have_restarted = True
        looks = {server: server.look(anew=True) for server in servers}
        if prompt := [look for server, look in looks.items() if not server.replica.lists_slowly]:
            await asyncio.wait(prompt)
        await self._lend(self._accepted)

    async def _lend(self, key: dict[str, str]) -> None:
        if not key:
            return
        locked = [server for server in self.servers if server.wants_key]
        await _wait({each: self._upstream.in_background(each.read(key)) for each in locked})
        if any(server.key == key and not server.wants_key for server in locked):
            self._accepted = key


async def _wait(looks: dict[DiscoveredServer, asyncio.Task[bool]]) -> None:
    awaited = {look: server for server, look in looks.items() if not server.replica.lists_slowly}
    await wait_for_most(awaited, asyncio.Task.result)
    for look, server in awaited.items():
        if not look.done():
            server.replica.lists_slowly = True


def _bases(cards: Mapping[str, Card]) -> dict[str, Card]:
    """Adapters come and go while a server runs. These change only if it was started again."""
    return {name: card for name, card in cards.items() if not card.is_adapter}
