"""Find out whether a replica runs the prompt ids that it is sent. Some silently ignore them."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field

from cachetools import LRUCache

from rollfit.core.reply import gather
from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json, compact_ids, dumps
from rollfit.gateway.send.trials import encode_probe
from rollfit.gateway.stages import Asked
from rollfit.models.model import Model
from rollfit.telemetry.log import logger
from rollfit.upstream.answers import Answer, UpstreamError
from rollfit.upstream.client import Upstream
from rollfit.upstream.patience import Backoff, Patience
from rollfit.upstream.replicas import Replica

_MOST_REPLICAS = 4096
_PROBE_SECONDS = 10
_RETRY_SECONDS = (10, 300)


class _NoVerdictError(Exception):
    """The probe failed for another cause than its ids."""


@dataclass(slots=True)
class _Finding:
    probe: asyncio.Task[None] | None = None
    was_probed: bool = False
    has_passed: bool = False
    fault: str | None = None  # a clause that names the replica
    retries: Backoff = field(default_factory=lambda: Backoff(*_RETRY_SECONDS))

    @property
    def is_due(self) -> bool:
        is_running = self.probe is not None and not self.probe.done()
        return not self.has_passed and not is_running and self.retries.is_due


def does_not_apply(obstacle: str) -> str:
    return (
        f"Token-in does not apply: {obstacle}. Those prompts are rendered from messages, so a "
        "rollout may take more than one row."
    )


class Probes:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._findings: LRUCache[Hashable, _Finding] = LRUCache(_MOST_REPLICAS)
        self._said: LRUCache[str, str] = LRUCache(_MOST_REPLICAS)  # the fault, by its URL

    def known_fault(self, replica: Replica, model: Model) -> str | None:
        return self._finding(replica, model).fault

    async def fault(self, replica: Replica, asked: Asked, model: Model) -> str | None:
        """Why this replica must not be sent ids. If a probe is due, it uses this call's key.

        Every call waits for the first probe. For a later one only the call that began it waits,
        which is enough to make a pause wait for the probe too.
        """
        finding = self._finding(replica, model)
        starts_one = finding.is_due
        if starts_one:
            probe = self._probe(finding, replica, asked, model)
            finding.probe = self._upstream.in_background(probe)
        if finding.probe and (starts_one or not finding.was_probed):
            await asyncio.shield(finding.probe)
        return finding.fault

    def found_ignoring(self, replica: Replica, model: Model) -> None:
        finding = self._finding(replica, model)
        if not finding.fault:
            finding.retries.put_off()
        self._decide(finding, replica, _ignores(replica, model))

    def _finding(self, replica: Replica, model: Model) -> _Finding:
        # A server that comes back as another version is another engine.
        key = (replica.url, model.engine, replica.has_middleware)
        if key not in self._findings:
            self._findings[key] = _Finding()
        return self._findings[key]

    def _decide(self, finding: _Finding, replica: Replica, fault: str | None) -> None:
        finding.fault = fault
        finding.has_passed = fault is None
        if fault is None:
            if self._said.pop(replica.url, None):
                logger.info("Upstream %s now runs prompt ids, so token-in applies.", replica.url)
        elif self._said.get(replica.url) != fault:
            self._said[replica.url] = fault
            logger.warning("%s", does_not_apply(fault))

    async def _probe(self, finding: _Finding, replica: Replica, asked: Asked, model: Model) -> None:
        # With no verdict yet the ids are sent, since every reply's prompt is compared with them.
        with suppress(_NoVerdictError, UpstreamError, TimeoutError, ValueError):
            async with Patience(_PROBE_SECONDS):
                self._decide(finding, replica, await self._ask(replica, asked, model))
        finding.was_probed = True
        finding.retries.put_off()

    async def _ask(self, replica: Replica, asked: Asked, model: Model) -> str | None:
        """Sample one token from ids that no message renders to."""
        assert model.counter
        engine = model.engine
        ids = dumps([model.counter.filler_id] * 3)
        body: Json = {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 1}
        request = ModelRequest("chat", model.with_prompt_ids(body, ids, replica))
        answer = await self._send(replica, asked, model, request)
        if answer.status in (400, 422):
            # The cause may be another, such as an adapter that has gone.
            without_ids = await self._send(replica, asked, model, request.with_body(body))
            if without_ids.status != 200:
                raise _NoVerdictError
            return f"{replica.url} refuses a chat whose prompt is given as ids"
        if answer.status != 200 or (chunk := engine.decode(answer.data)) is None:
            raise _NoVerdictError
        ran = engine.settle(request, gather([chunk])).prompt_ids
        if ran is None:
            raise _NoVerdictError
        return None if compact_ids(ran) == ids else _ignores(replica, model)

    async def _send(
        self, replica: Replica, asked: Asked, model: Model, request: ModelRequest
    ) -> Answer:
        post = encode_probe(asked, model, request)
        async with self._upstream.open(replica, *post, fresh=True) as response:
            return await response.read()


def _ignores(replica: Replica, model: Model) -> str:
    fault = f"{replica.url} ignores a chat's prompt ids, and renders its messages"
    if not replica.has_middleware and (flags := model.engine.flags_for_prompt_ids):
        return f"{fault} unless it is started with {flags}"
    return fault
