"""Try a failing or silent replica with one token of rollfit's own, so that no call is spent on it.

A call lends its model and its key: one that another replica has just served, or one that is
waiting. So nothing is sampled while the trainer sends no calls, when its servers may be asleep, and
a pause ends a trial.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json
from rollfit.engines.base import Post
from rollfit.gateway.runs.gate import Gate
from rollfit.gateway.stages import Asked
from rollfit.models.model import Model
from rollfit.upstream.answers import UpstreamError, key_headers
from rollfit.upstream.client import Upstream
from rollfit.upstream.replicas import Replica

_TRIAL_SECONDS = 10
_SILENT_SECONDS = 10  # that a call waits on a replica before that is tried
_STEP_SECONDS = 0.1  # between looks at the gate


def start_due(upstream: Upstream, gate: Gate, asked: Asked, model: Model) -> None:
    for replica in upstream.replicas.failing:
        if replica in model.replicas and replica.health.begin_trial():
            upstream.in_background(_hold_trial(upstream, gate, replica, _one_token(asked, model)))


class _Repeating:
    """A function that scheduled itself would be a cycle, which keeps a request after its end."""

    def __init__(self, seconds: float, job: Callable[[], None]) -> None:
        self._seconds, self._job = seconds, job
        self._schedule()

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._run)

    def _run(self) -> None:
        self._schedule()
        self._job()

    def cancel(self) -> None:
        self._timer.cancel()


@contextmanager
def watching(
    upstream: Upstream, gate: Gate, replica: Replica, asked: Asked, model: Model
) -> Iterator[None]:
    """While a call waits, find out whether its replica has hung, which is not its agent's fault."""

    def look() -> None:
        if not gate.paused and replica.health.begin_trial_if_silent(_SILENT_SECONDS):
            post = _one_token(asked, model)
            upstream.in_background(_try_the_silent(upstream, gate, replica, post))

    timer = _Repeating(_SILENT_SECONDS, look)
    replica.health.waiting.append(asked.arrival.identity.rollout_id)
    try:
        yield
    finally:
        timer.cancel()
        replica.health.waiting.remove(asked.arrival.identity.rollout_id)


def encode_probe(asked: Asked, model: Model, request: ModelRequest) -> Post:
    """A request of rollfit's own, for the model of this call and with its key."""
    if name := model.card.called_as or asked.model_name:
        request = request.with_body(request.body | {"model": name})
    headers = key_headers(asked.arrival.headers)
    return model.engine.encode(request, "/v1", headers, f"rollfit-probe-{asked.arrival.id}")


async def until_paused(gate: Gate, probe: asyncio.Task[Any], seconds: float) -> bool:
    """Whether the probe ended within that time, and before a pause. If not, it is cancelled."""
    with gate.passage():
        for _ in range(math.ceil(seconds / _STEP_SECONDS)):
            if probe.done() or gate.paused:
                break
            await asyncio.wait([probe], timeout=_STEP_SECONDS)
        return not probe.cancel()


def _one_token(asked: Asked, model: Model) -> Post:
    # Not a chat, which a template could refuse before it reached the engine.
    body: Json = {"prompt": "Hi.", "max_tokens": 1}
    return encode_probe(asked, model, ModelRequest("completions", body))


async def _hold_trial(upstream: Upstream, gate: Gate, replica: Replica, post: Post) -> None:
    answered = upstream.in_background(_answers(upstream, replica, post))
    has_ended = await until_paused(gate, answered, _TRIAL_SECONDS)
    replica.health.end_trial(passed=has_ended and answered.result())


async def _try_the_silent(upstream: Upstream, gate: Gate, replica: Replica, post: Post) -> None:
    health, began = replica.health, time.monotonic()
    answered = upstream.in_background(_answers(upstream, replica, post))
    if await until_paused(gate, answered, _TRIAL_SECONDS):
        health.gave_output()
    health.end_trial_of_silence(is_hung=not (gate.paused or health.gave_output_since(began)))


async def _answers(upstream: Upstream, replica: Replica, post: Post) -> bool:
    """A refusal passes too: it may be the trial's own fault, and would be repeated for ever."""
    with suppress(UpstreamError):
        async with upstream.open(replica, *post, fresh=True) as response:
            return (await response.read()).status < 500
    return False
