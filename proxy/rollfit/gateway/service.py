"""The gateway as a whole: its parts, their upkeep, and the way in for a call."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import httpx
from msgspec.structs import replace

from rollfit.core.errors import HttpError, StoreError
from rollfit.core.profiles import PROFILES, Profile
from rollfit.core.record import Opening, Progress, Rollout
from rollfit.core.step import Taken
from rollfit.gateway.episodes import Episodes
from rollfit.gateway.fit.fitter import Fitter
from rollfit.gateway.fit.mismatches import Mismatches
from rollfit.gateway.flow import Flow, Services
from rollfit.gateway.record.recorder import Recorder
from rollfit.gateway.reply.outbox import Agent
from rollfit.gateway.reply.refusals import Refusals
from rollfit.gateway.request import admission, asking
from rollfit.gateway.request.admission import NotOpenError
from rollfit.gateway.runs.gates import Gates, PauseWatch, why_undrained
from rollfit.gateway.runs.restarts import Restarts
from rollfit.gateway.runs.tenancy import Tenancy
from rollfit.gateway.runs.weights import Version
from rollfit.gateway.send.samplers import Samplers
from rollfit.gateway.stages import Arrival
from rollfit.gateway.token_in.service import TokenIn, plain_obstacle
from rollfit.models.catalogue import Models
from rollfit.models.model import UNLISTED, Model
from rollfit.settings import Settings
from rollfit.store import lifecycle, steps
from rollfit.store.lifecycle import Discarded, Finished
from rollfit.telemetry.log import SUMMARY_SECONDS, Warnings, logger
from rollfit.telemetry.metrics import Metrics
from rollfit.upstream.client import Upstream

_UPKEEP_SECONDS = 2.0
_SEARCH_SECONDS = 0.25  # between probes while no upstream answers


class Gateway:
    def __init__(self, settings: Settings, transport: httpx.AsyncBaseTransport | None) -> None:
        """Raises ConfigError or StoreError."""
        self.settings = settings
        self.metrics = Metrics()
        self._warnings = Warnings()
        self.in_flight = 0
        self._spans = None
        if settings.otlp_endpoint:
            from rollfit.telemetry.spans import Spans  # needs the otel extra

            self._spans = Spans(settings.otlp_endpoint)
        self.upstream = Upstream(settings.upstream, transport)
        self.models = Models(settings, self.upstream, self._warnings, self.metrics.series)
        self.recorder = Recorder(settings, self.metrics, self._warnings)
        self.gates = Gates(self.recorder)
        self._pause_watch = PauseWatch(self.gates, settings.long_pause)
        replicas = self.upstream.replicas
        self.tenancy = Tenancy(settings.upstream, replicas, self.models, self.recorder)
        self._restarts = Restarts(self.upstream, self.recorder)
        self.episodes = Episodes(self.recorder, require_open=settings.require_open)
        self.refusals = Refusals(settings, self._warnings)
        fitter = Fitter(self.upstream, settings.truncate, self._warnings)
        self.token_in = None
        if settings.token_in is not False:
            self.token_in = TokenIn(
                self.upstream,
                fitter,
                self.episodes,
                self._warnings,
                only_opened=settings.token_in is None,
                keep_reasoning=settings.keep_reasoning,
            )
        self._services = Services(
            upstream=self.upstream,
            models=self.models,
            fitter=fitter,
            mismatches=Mismatches(self._warnings),
            samplers=Samplers(self.upstream, settings.timeout),
            token_in=self.token_in,
            gates=self.gates,
            tenancy=self.tenancy,
            episodes=self.episodes,
            refusals=self.refusals,
            recorder=self.recorder,
            settings=settings,
        )
        self._advised: set[Profile] = set()
        self._wire_gauges()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for line in _advice_at_start(self.settings):
            self._warnings.once(line, line)
        await self.recorder.write(lifecycle.note_end_of_outage)
        for part in (self.gates, self.episodes, self.tenancy, self._restarts):
            await part.restore()
        jobs = (
            self._pause_watch.remind,
            self._watch_upstream,
            self._restarts.watch,
            self._keep_store,
            self._summarise,
        )
        loops = [asyncio.create_task(_repeat(job)) for job in jobs]
        try:
            yield
        finally:
            for loop in loops:
                loop.cancel()
            await self._let_calls_record()
            await asyncio.to_thread(self.recorder.writer.close)
            await self.upstream.close()
            self._warnings.summarise()
            if self._spans:
                await asyncio.to_thread(self._spans.close)

    def not_ready(self) -> str | None:
        return self.recorder.failure or self.models.not_ready()

    def scrape(self) -> bytes:
        self._show_models()
        return self.metrics.render()

    def token_in_obstacle(self, model: Model) -> str | None:
        return self.token_in.obstacle(model) if self.token_in else plain_obstacle(model)

    def profile(self, by_url: Profile) -> Profile:
        """The profile in force for a call whose URL has this trainer's shape."""
        if by_url not in self._advised:
            self._advised.add(by_url)
            for line in by_url.advice(self.settings.setup):
                self._warnings.once(line, line)
        if self.settings.trainer == "auto":
            return by_url
        return PROFILES[self.settings.trainer]

    async def handle(self, arrival: Arrival, agent: Agent) -> None:
        span = None
        if self._spans:
            headers = arrival.headers
            span = self._spans.start(headers.get("traceparent"), headers.get("tracestate"))
            arrival = replace(arrival, headers=headers | span.headers)
        flow = Flow(self._services, arrival, agent)
        self.in_flight += 1
        try:
            await flow.run()
        finally:
            self.in_flight -= 1
            if span and flow.record:
                span.end(flow.record, self.models.engine.name)

    async def count(self, arrival: Arrival, data: bytes) -> int:
        """The exact size of a prompt as asked. It is no call, so it has no record."""
        opened = await self.episodes.opened(arrival.identity.rollout_id)
        arrival = admission.as_decided(arrival, opened, self.settings.sampling)
        received = await asking.receive(data)
        engine = self.models.engine_for(received.model_name, arrival.opened_model)
        asked = await asking.translate(arrival, received, engine)
        asked = asking.for_its_model(asked, self.models)
        model = await self.models.get(asked.model_name, arrival.headers)
        count = await self._services.fitter.count(asked, model)
        if count is None:
            raise HttpError(
                400,
                "Neither the tokenizer nor the server could count this request. Check the model's "
                "name and the messages, or give rollfit --tokenizer.",
            )
        return count

    async def pause(self, run: str | None, timeout: float) -> None:
        """Waits that long for the calls in flight."""
        await self.gates.pause(run, timeout)
        gates = list(self.gates.steered_by(run).values())
        if timeout and any(gate.left_calls_running for gate in gates):
            self._warnings.warn("undrained", why_undrained(gates))

    async def resume(self, run: str | None, version: Version, cache_salt: str | None) -> bool:
        """Returns whether it ended a pause."""
        if run is not None:
            await self.tenancy.use(run)
        await self._restarts.forgive(has_trained=version not in (None, 0))
        paused_seconds = self.gates.of(run).paused_seconds
        was_paused = await self.gates.resume(run, version, cache_salt)
        if paused_seconds >= self.settings.long_pause:
            logger.info("Resumed after %.0f s.", paused_seconds)
        return was_paused

    async def open(self, opening: Opening) -> None:
        if opening.mode == "train":
            await self.tenancy.use(opening.run)
        pause_clock = self.gates.of(opening.run).pause_clock
        await self.episodes.open(replace(opening, pause_clock=pause_clock))

    async def progress(self, rollout_id: str) -> Progress:
        """A rollout that was never opened has none.

        A restart, and the wait for a tokenizer that follows it, hold an agent as a pause does.
        When they began is not known, so all of the rollout's time until their end is added.
        """
        with suppress(NotOpenError):
            if opened := await self.episodes.opened(rollout_id):
                now = self.gates.of(opened.opening.run).pause_clock
                paused = max(0.0, now - opened.opening.pause_clock)
                paused += max(0.0, self.models.ready_since - opened.opening.at)
                return replace(await self.episodes.progress(opened), paused_seconds=paused)
        return Progress()

    async def finish(self, rollout: Rollout, *, was_opened: bool) -> Finished:
        hung = [each.health for each in self.upstream.replicas.all if each.health.is_hung]
        is_stranded = any(rollout.rollout_id in health.waiting for health in hung)
        finished = await self.episodes.finish(
            rollout, was_opened=was_opened, is_stranded=is_stranded
        )
        if not finished.is_repeat:
            self.metrics.observe_finish(finished.mode, rollout.reward)
        return finished

    async def discard(self, run: str | None, from_step: int, cache_salt: str | None) -> Discarded:
        """The trainer has gone back to a checkpoint, so its weights have too."""
        await self.gates.salt_anew(run, cache_salt)
        return await self.episodes.discard(run, from_step)

    async def record_step(self, run: str | None, step: int | None, taken: Taken) -> None:
        await self.recorder.write(partial(steps.record, run=run, step=step, taken=taken))
        if not self.gates.of(run).weights.is_announced:  # an update follows, and nobody will say so
            await self.gates.salt_anew(run, taken.cache_salt)

    def _wire_gauges(self) -> None:
        metrics, replicas, gates = self.metrics, self.upstream.replicas, self.gates
        metrics.series(UNLISTED)
        metrics.in_flight.set_function(lambda: self.in_flight)
        metrics.breaker_open.set_function(lambda: self.refusals.breaker.is_open)
        metrics.paused.set_function(lambda: any(gate.paused for gate in gates.by_run.values()))
        metrics.paused_seconds.set_function(
            lambda: max(gate.paused_seconds for gate in gates.by_run.values())
        )
        metrics.long_pause.set_function(
            lambda: self.settings.long_pause + max(map(gates.renewed_after, gates.by_run.values()))
        )
        metrics.upstreams.labels("up").set_function(lambda: len(replicas.all) - len(replicas.down))
        metrics.upstreams.labels("down").set_function(lambda: len(replicas.down))
        metrics.upstreams_failing.set_function(lambda: len(replicas.failing))
        metrics.upstreams_restarted.set_function(
            lambda: sum(replica.has_restarted for replica in replicas.all)
        )

    def _show_models(self) -> None:
        models = self.models.known
        self.metrics.count_models((model.label, model.counted_by) for model in models)
        self.metrics.keep_only({UNLISTED, *(model.label for model in models)})

    async def _watch_upstream(self) -> float:
        await self.models.refresh()
        self._show_models()
        down = [replica.url for replica in self.upstream.replicas.down]
        for url in down:
            self._warnings.warn(url, f"Waiting for upstream {url}, which does not answer.")
        problem = self.models.not_ready()
        if len(down) == len(self.upstream.replicas.all):
            return _SEARCH_SECONDS
        if problem and all(model.settled for model in self.models.known):
            self._warnings.once(problem, f"Not ready: {problem}.")
        return _UPKEEP_SECONDS

    async def _keep_store(self) -> float:
        with suppress(StoreError):  # the recorder has counted and logged it
            await self.recorder.maintain()
        await self.gates.store_pauses()
        return _UPKEEP_SECONDS

    async def _summarise(self) -> float:
        self._warnings.summarise()
        self.refusals.remind()
        return SUMMARY_SECONDS

    async def _let_calls_record(self) -> None:
        """Calls that the drain cancelled need a turn of the loop to hand in their records."""
        deadline = time.monotonic() + 1
        while self.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.01)


def _advice_at_start(settings: Settings) -> list[str]:
    """What the settings leave unprotected, said before it costs a run."""
    advice = []
    if not settings.max_prompt_tokens:
        advice.append(
            "No --max-prompt-tokens: prompts are fitted to the window only, so one that is over "
            "the trainer's own prompt limit is not protected."
        )
    if not settings.max_response_tokens:
        advice.append(
            "No --max-response-tokens: a reply that is over the trainer's own response limit is "
            "not protected."
        )
    if settings.trainer != "auto":
        advice += PROFILES[settings.trainer].advice(settings.setup)
    return advice


async def _repeat(job: Callable[[], Awaitable[float]]) -> None:
    """Run `job` again after the seconds that it returns, whatever goes wrong in it."""
    while True:
        delay = _UPKEEP_SECONDS
        try:
            delay = await job()
        except Exception:
            logger.exception("A fault in rollfit's own upkeep. Please report it.")
        await asyncio.sleep(delay)
