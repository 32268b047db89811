"""What each replica's sampler does that no reply shows, found with calls of rollfit's own.

- What it fills the sampling fields with that a call leaves out.
- Whether its logprobs are raw, from before a call's sampling is applied.
- Whether it puts every tool call under a grammar.

A question is asked when a training call first depends on the answer, and that call waits for it.
An answer holds until the replica restarts or is replaced.
"""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from cachetools import LRUCache

from rollfit.core.record import Choice, Note
from rollfit.core.reply import gather
from rollfit.core.request import ModelRequest
from rollfit.core.sampling import NEUTRAL, as_recorded, shaping
from rollfit.core.wire import Json
from rollfit.engines import sampler
from rollfit.engines.base import Post
from rollfit.engines.requests import may_have_begun_a_call, offers_tools
from rollfit.engines.sampler import CannotMeasureError, LogprobsKind, Measurement
from rollfit.gateway.runs.gate import Gate
from rollfit.gateway.send.trials import encode_probe, until_paused, watching
from rollfit.gateway.stages import Asked, Send
from rollfit.models.model import Model
from rollfit.prompts.pretrained import stated_defaults
from rollfit.upstream.answers import Answer, UnreachableError, UpstreamError, key_headers
from rollfit.upstream.client import Upstream
from rollfit.upstream.patience import Backoff
from rollfit.upstream.replicas import Replica

T = TypeVar("T")
_MOST_REPLICAS = 4096
_PROBE_SECONDS = 120.0  # a busy server may keep it in its queue
_RETRY_SECONDS = (10, 3600)
_MOST_ERRORS = 3
_GLM_MARKER = "<arg_key>"  # of the tool calls whose parsers have a grammar by default

_Outcome = Literal["ended", "paused"] | UnreachableError


@dataclass(slots=True, eq=False)
class _Question(Generic[T]):
    answer: T | None = None
    is_answered: bool = False
    probe: asyncio.Task[_Outcome] | None = None
    errors: int = 0  # of the server, in probes
    retries: Backoff = field(default_factory=lambda: Backoff(*_RETRY_SECONDS))

    @property
    def is_open(self) -> bool:
        return not self.is_answered and self.retries.is_due


class Findings:
    """About one model on one launch of one replica."""

    def __init__(self) -> None:
        self.defaults = _Question[Json]()
        self.logprobs = _Question[LogprobsKind]()
        self.tool_grammar = _Question[bool]()

    def needed_by(self, asked: Asked, model: Model) -> Iterator[_Question[Any]]:
        """The open questions of a call. Each may depend on the answer to the one before."""
        # A gateway in between states no window, and may change a call's sampling itself.
        if asked.arrival.identity.mode != "train" or model.card.window is None:
            return
        if self.defaults.is_open and _takes_defaults(asked, model):
            yield self.defaults
        if self.logprobs.is_open and self._is_shaped(asked, model):
            yield self.logprobs
        if self.tool_grammar.is_open and _may_meet_tool_grammar(asked, model):
            yield self.tool_grammar

    def default_sampling(self, asked: Asked, model: Model) -> Json | None:
        if not model.engine.applies_model_defaults(asked.request.form):
            return {}
        return self.defaults.answer

    def served(self, asked: Asked, send: Send) -> list[Note]:
        """Returns the sample's notes."""
        for question in (self.defaults, self.logprobs, self.tool_grammar):
            if question.errors >= _MOST_ERRORS:  # so it fails only probes
                question.errors = 0
                question.retries.put_off()
        model = send.prepared.model
        notes: list[Note] = []
        if self.logprobs.answer in ("raw", "logits") and self._is_shaped(asked, model):
            notes.append("raw_logprobs")
        if may_have_begun_a_call(send.reply) and self._has_tool_grammar(asked, model):
            notes.append("forced_tokens")
        return notes

    def _is_shaped(self, asked: Asked, model: Model) -> bool:
        """Whether raw and processed logprobs differ for this call. For a greedy one they do not."""
        sampling = (self.default_sampling(asked, model) or {}) | _named(asked, model)
        return sampling.get("temperature") != 0 and bool(shaping(sampling))

    def _has_tool_grammar(self, asked: Asked, model: Model) -> bool:
        if not (model.vocabulary and _may_meet_tool_grammar(asked, model)):
            return False
        if self.tool_grammar.answer is None:
            return _GLM_MARKER in model.vocabulary.markers.values()
        return self.tool_grammar.answer


class Destination(NamedTuple):
    replica: Replica
    findings: Findings
    unreachable: UnreachableError | None = None  # a probe has just failed to connect to it


class Samplers:
    def __init__(self, upstream: Upstream, timeout: float | None) -> None:
        self._upstream = upstream
        self._seconds = min(timeout or _PROBE_SECONDS, _PROBE_SECONDS)
        self._findings: LRUCache[Hashable, Findings] = LRUCache(_MOST_REPLICAS)

    async def study(
        self, choose: Callable[[], Replica], asked: Asked, model: Model, gate: Gate
    ) -> Destination:
        """The call's replica, and all that its record needs to know of it. A pause ends the wait.

        After a wait it chooses again, since the load and the replicas' health have moved on.
        """
        waited_for: list[_Question[Any]] = []
        while True:
            replica = choose()
            findings = self._of(replica, model)
            needed = (each for each in findings.needed_by(asked, model) if each not in waited_for)
            question = next(needed, None)
            if question is None or gate.paused:
                return Destination(replica, findings)
            # All calls that need the answer share one probe, which goes on if they leave.
            if question.probe is None or question.probe.done():
                prober = _Prober(self._upstream, replica, asked, model)
                ask = partial(prober.ask, findings, question)
                question.probe = self._upstream.in_background(self._probe(gate, question, ask))
            with watching(self._upstream, gate, replica, asked, model):
                outcome = await asyncio.shield(question.probe)
            if isinstance(outcome, UnreachableError):
                return Destination(replica, findings, outcome)
            if outcome == "ended":  # a pause may have been another run's
                waited_for.append(question)

    def _of(self, replica: Replica, model: Model) -> Findings:
        # One that has refused a connection is another launch by the time that it serves a call.
        launch = (replica, replica.launches, replica.refused_at is None)
        key = (launch, model.engine, model.card.base_model, model.loading)
        if key not in self._findings:
            self._findings[key] = Findings()
        return self._findings[key]

    async def _probe(
        self, gate: Gate, question: _Question[T], ask: Callable[[], Coroutine[Any, Any, T | None]]
    ) -> _Outcome:
        pauses = gate.pauses
        if gate.paused:
            return "paused"
        asking = self._upstream.in_background(ask())
        has_ended = await until_paused(gate, asking, self._seconds)
        error = asking.exception() if has_ended else TimeoutError()
        if gate.pauses != pauses:
            return "paused"  # the weights may have changed between two of its calls
        if isinstance(error, UnreachableError):
            return error
        if isinstance(error, UpstreamError):
            question.errors += 1  # and the next call asks again, as it may be the first one served
        elif isinstance(error, CannotMeasureError | TimeoutError):
            question.retries.put_off()
        else:
            question.answer, question.is_answered = asking.result(), True
        return "ended"


class _Prober:
    """Asks one replica. A call lends its model and its key."""

    def __init__(self, upstream: Upstream, replica: Replica, asked: Asked, model: Model) -> None:
        self._upstream = upstream
        self._replica = replica
        self._asked = asked
        self._model = model

    async def ask(self, findings: Findings, question: _Question[Any]) -> Any:
        """Raises UpstreamError or CannotMeasureError."""
        if question is findings.defaults:
            return await self._defaults(question)
        if question is findings.logprobs:
            return await self._measure(sampler.logprobs())
        vocabulary = self._model.vocabulary
        return await self._measure(sampler.tool_grammar(vocabulary.markers if vocabulary else {}))

    async def _defaults(self, question: _Question[Json]) -> Json | None:
        model = self._model
        stated = await asyncio.to_thread(stated_defaults, model.card.base_model or "")
        if stated is None and model.counter:
            stated = model.counter.stated_defaults
        stated = None if stated is None else shaping(stated)
        question.answer = stated  # should the server not answer
        headers = key_headers(self._asked.arrival.headers)
        if post := model.engine.encode_defaults_query(headers):
            answer = await self._send(post)
            if (told := model.engine.decode_defaults(answer.status, answer.data)) is not None:
                return shaping(told)
        if stated and model.engine.hides_its_flags:
            return await self._measure(sampler.defaults(stated))
        if stated is None and not (model.counter or model.loading is None):
            raise CannotMeasureError("The model's files may still be loaded.")
        return stated

    async def _measure(self, measurement: Measurement[T]) -> T:
        try:
            fields = next(measurement)
            while True:
                fields = measurement.send(await self._sample(fields))
        except StopIteration as end:
            found: T = end.value
            return found

    async def _sample(self, fields: Json) -> list[Choice]:
        """In the form of the call, since a base model may have no chat template."""
        engine, form = self._model.engine, self._asked.request.form
        prompt: Json = {"prompt": sampler.PROMPT}
        if form == "chat":
            prompt = {"messages": [{"role": "user", "content": sampler.PROMPT}]}
        request = ModelRequest(form, prompt | fields)
        answer = await self._send(encode_probe(self._asked, self._model, request))
        if answer.status >= 500 or answer.status in (401, 403, 404, 429):
            raise UpstreamError(f"A probe got status {answer.status}.")  # as the call itself will
        chunk = None
        with suppress(ValueError):
            if answer.status == 200:
                chunk = engine.decode(*engine.reshaper(request)([answer.data]))
        if chunk is None:
            raise CannotMeasureError("The server refused a probe.")
        generations = engine.settle(request, gather([chunk])).generations
        if any(each.finish_reason == "abort" for each in generations):
            raise UpstreamError("A probe was aborted.")
        self._replica.health.gave_output()
        return [
            Choice(token_ids=each.token_ids, logprobs=[one.logprob or 0 for one in each.logprobs])
            for each in generations
        ]

    async def _send(self, post: Post) -> Answer:
        async with self._upstream.open(self._replica, *post, fresh=True) as response:
            return await response.read()


def _takes_defaults(asked: Asked, model: Model) -> bool:
    names_all = NEUTRAL.keys() <= _named(asked, model).keys()
    return model.engine.applies_model_defaults(asked.request.form) and not names_all


def _may_meet_tool_grammar(asked: Asked, model: Model) -> bool:
    is_possible = model.engine.may_hide_tool_grammar and model.vocabulary is not None
    return is_possible and offers_tools(asked.request.body)


def _named(asked: Asked, model: Model) -> Json:
    return as_recorded(asked.request.body, model.engine.sampling_fields)
