"""Whether a replica runs the ids that it is sent. One that does not says nothing of it."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

from cachetools import LRUCache
from msgspec import Raw

from rollfit.core.gather import gather
from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json, compact_ids, dumps
from rollfit.gateway.models import Model
from rollfit.gateway.stages import Asked
from rollfit.upstream.client import Answer, Upstream, UpstreamError
from rollfit.upstream.keys import key_headers
from rollfit.upstream.replicas import Replica

_MOST_REPLICAS = 4096
_PROBE_SECONDS = 20


@dataclass(slots=True)
class _Finding:
    probe: asyncio.Task[None] | None = None
    fault: str | None = None  # a clause that names the replica


class Probes:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._findings: LRUCache[Hashable, _Finding] = LRUCache(_MOST_REPLICAS)

    def known_fault(self, replica: Replica, model: Model) -> str | None:
        return self._finding(replica, model).fault

    async def fault(self, replica: Replica, asked: Asked, model: Model) -> str | None:
        """Why this replica must not be sent ids. The first call lends its key to the one probe."""
        finding = self._finding(replica, model)
        if finding.probe is None:
            finding.probe = asyncio.create_task(self._probe(finding, replica, asked, model))
        if not finding.probe.done():
            await asyncio.shield(finding.probe)
        return finding.fault

    def found_ignoring(self, replica: Replica, model: Model) -> str:
        finding = self._finding(replica, model)
        finding.fault = _ignores(replica)
        return finding.fault

    def close(self) -> None:
        for finding in self._findings.values():
            if finding.probe:
                finding.probe.cancel()

    def _finding(self, replica: Replica, model: Model) -> _Finding:
        # A server that comes back as another version is another engine.
        return self._findings.setdefault((replica.url, model.engine), _Finding())

    async def _probe(self, finding: _Finding, replica: Replica, asked: Asked, model: Model) -> None:
        # With no verdict the ids are sent, since every reply's prompt is compared with them.
        with suppress(UpstreamError, TimeoutError, ValueError):
            async with asyncio.timeout(_PROBE_SECONDS):
                finding.fault = await self._ask(replica, asked, model)

    async def _ask(self, replica: Replica, asked: Asked, model: Model) -> str | None:
        """Sample one token from ids that no message renders to."""
        assert model.counter
        engine = model.engine
        ids = dumps([model.counter.filler_id] * 3)
        body: Json = {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 1}
        if name := model.card.called_as or asked.model_name:
            body["model"] = name
        request = ModelRequest("chat", engine.with_prompt_ids(body, Raw(ids)))
        answer = await self._send(replica, asked, model, request)
        if answer.status in (400, 422):
            # The verdict lasts, and the cause may be another, such as an adapter that has gone.
            without_ids = await self._send(replica, asked, model, request.with_body(body))
            if without_ids.status != 200:
                return None
            return f"{replica.url} refuses a chat whose prompt is given as ids"
        if answer.status != 200 or (chunk := engine.decode(answer.data)) is None:
            return None
        ran = engine.settle(request, gather([chunk])).prompt_ids
        if ran is None or compact_ids(ran) == ids:
            return None
        return _ignores(replica)

    async def _send(
        self, replica: Replica, asked: Asked, model: Model, request: ModelRequest
    ) -> Answer:
        headers = key_headers(asked.arrival.headers)
        post = model.engine.encode(request, "/v1", headers, f"rollfit-probe-{asked.arrival.id}")
        async with self._upstream.open(replica, *post, fresh=True) as response:
            return await response.read()


def _ignores(replica: Replica) -> str:
    return f"{replica.url} ignores a chat's prompt ids, and renders its messages"
