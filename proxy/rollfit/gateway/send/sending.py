"""Send a prepared call upstream once, gather its reply, and relay a stream as it comes."""

import asyncio
import time

from rollfit.core import middleware
from rollfit.core.drop import Drop, DropError, failure
from rollfit.core.record import Note, Segment
from rollfit.core.reply import Chunk, Gatherer, Reply
from rollfit.core.wire import SSE_DONE, Json, SseParser, compact_ids
from rollfit.engines import events
from rollfit.gateway.fit import adapting
from rollfit.gateway.record import endings
from rollfit.gateway.reply.outbox import Outbox, outcome_headers
from rollfit.gateway.runs.gate import Gate
from rollfit.gateway.send import continuing, flaws, resends, trials
from rollfit.gateway.send.continuing import CannotGoOnError, Replay
from rollfit.gateway.send.experts import RouteFetcher
from rollfit.gateway.send.segments import Timeline
from rollfit.gateway.stages import Asked, CallState, Send, Sendable, Setback
from rollfit.models.model import UNLISTED
from rollfit.upstream.answers import (
    ConnectionLostError,
    Response,
    SentLateError,
    UnreachableError,
    UpstreamError,
    without_keys,
)
from rollfit.upstream.client import Upstream
from rollfit.upstream.replicas import Replica, has_others

# After its first token, a stream is read this often. A wake-up and a write for
# each token would cost more than all else together.
_RELAY_SECONDS = 0.05
_FLOOD_BYTES = 64 << 10  # in one piece; to wait after that would slow the server down


class Sending:
    """One send while it runs. However that ends, by a cancellation too, `result` describes it.

    `earlier` is the send whose reply it goes on with.
    """

    def __init__(
        self,
        call: CallState,
        asked: Asked,
        prepared: Sendable,
        replica: Replica,
        upstream: Upstream,
        gate: Gate,
        outbox: Outbox,
        earlier: Send | None,
    ) -> None:
        self._upstream = upstream
        self._gate = gate
        self._outbox = outbox
        self._arrival = call.arrival
        self._asked = asked
        self._prepared = prepared
        self._earlier = earlier
        self._replica = replica
        self._engine = prepared.model.engine
        self._weights = gate.weights.for_rollout(call.arrival.opening)
        self._request = asked.request.with_body(self._body())
        self._fetcher = None
        if call.asks_for_routes:
            self._fetcher = RouteFetcher(call, prepared, replica, earlier)
            self._request = self._fetcher.asking(self._request)
        self._reshape = self._engine.reshaper(self._request)
        if asked.request.stream and not self._request.stream:
            self._reshape = events.from_plain
        self._decode_chunk = self._engine.decode_numbers
        if asked.request.asks_for_logprobs and not self._arrival.api.relays_bytes:
            self._decode_chunk = self._engine.decode

        self._had_restarted = self._replica.has_restarted
        self._tried = [*resends.passed_over(call.sends, gate.pauses), self._replica]
        self._had_alternative = has_others(prepared.model.replicas, self._tried)
        self._fresh = resends.needs_fresh_connection(call.sends)
        self._pauses = gate.pauses

        self._gatherer = Gatherer(self._request.choices)
        self._timeline = Timeline(gate, earlier.segments[0] if earlier else ())
        self._before_end: Reply | None = None  # a stream, less the chunk that finished it
        self._seconds = 0.0
        self._paused_seconds = 0.0
        self._seconds_before = resends.seconds_on_reply(call.sends) if earlier else 0.0
        self._was_answered = False
        self._was_read = False
        self._is_relaying = False  # so it is the agent who keeps it waiting
        self._drop: Drop | None = None
        self._setback: Setback | None = None
        if earlier:
            self._reshape = Replay(earlier.reply, earlier.relayed)
        if earlier and earlier.relayed:
            self._gatherer.add(continuing.as_one_chunk(earlier.relayed))
        outbox.start_reply(asked)

    def _body(self) -> Json:
        model, earlier = self._prepared.model, self._earlier
        body = self._prepared.fit.body
        if self._weights.cache_salt:
            body = self._engine.salted(body, self._weights.cache_salt)
        if model.card.called_as:
            body = body | {"model": model.card.called_as}
        if ids := earlier.reply.prompt_ids if earlier else self._prepared.prompt_ids:
            body = model.with_prompt_ids(body, ids, self._replica)
        if earlier:
            return continuing.with_reply_so_far(body, earlier.reply)
        return middleware.with_bare_logprobs(body) if self._needs_only_numbers else body

    @property
    def _needs_only_numbers(self) -> bool:
        """Whether the logprobs are for the record alone, and the server can give just those."""
        request = self._asked.request
        if request.asks_for_logprobs or not self._outbox.is_lean:
            return False
        return request.form == "chat" and self._replica.has_middleware

    async def run(self, timeout: float | None, unreachable: UnreachableError | None) -> None:
        """`unreachable` is a failure to connect that the call has already waited for."""
        if unreachable:
            self._drop, self._setback = failure("upstream_error", str(unreachable)), "unreachable"
            return
        arrival = self._arrival
        post = self._engine.encode(self._request, arrival.base_path, arrival.headers, arrival.id)
        exchange = self._upstream.open(self._replica, *post, fresh=self._fresh)
        del post  # a thousand calls in flight would each keep theirs
        health = self._replica.health
        gate = self._gate
        since, stopped = gate.call_clock, gate.stopped_seconds
        seconds_left = timeout and timeout - self._seconds_before
        try:
            with trials.watching(
                self._upstream, gate, self._replica, self._asked, self._prepared.model
            ):
                async with gate.timeout(seconds_left), exchange as response:
                    await self._read(response)
            self._was_read = True
        except CannotGoOnError as error:
            self._drop, self._setback = flaws.could_not_go_on(str(error)), "cannot_go_on"
        except DropError as error:
            self._drop = error.drop
            status = error.drop.error.status
            if status >= 500 and not (status == 503 and self._met_a_pause):
                health.failed(f"failed with {status}")
        except TimeoutError:
            message = f"Upstream took over {timeout:g} s. Raise --timeout, or unset it."
            self._drop = flaws.hung() if health.is_hung else failure("timeout", message)
            if not self._is_relaying:
                health.timed_out(gate.call_clock - since)
        except asyncio.CancelledError:
            if not self._is_relaying:
                health.was_given_up(gate.call_clock - since)
            raise
        except UpstreamError as error:
            self._drop = failure("upstream_error", str(error))
            if isinstance(error, UnreachableError):
                self._setback = "unreachable"
            elif isinstance(error, SentLateError):
                self._setback = "sent_late"
            elif isinstance(error, ConnectionLostError):
                self._setback = "connection_lost"
                if self._fresh:
                    health.failed("lost its connection")
            elif self._was_answered:
                health.failed("was broken off")
        finally:
            self._seconds = gate.call_clock - since
            self._paused_seconds = gate.stopped_seconds - stopped
        if self._drop and self._engine.may_lack_model(self._drop):
            await self._look_for_the_model()

    def result(self) -> Send:
        reply = self._engine.settle(self._request, self._gatherer.reply())
        drop = self._drop
        setback = self._setback
        if self._was_read:
            drop, setback = self._judge(reply)
            if drop is None:
                self._replica.health.served(self._seconds)
                trials.start_due(self._upstream, self._gate, self._asked, self._prepared.model)
            elif drop.reason == "bad_output":
                self._replica.health.failed("had an unusable reply")
        earlier = self._earlier
        relayed = None
        if self._outbox.has_relayed:
            relayed = self._before_end or reply
        if earlier and reply.reply_ids < earlier.reply.reply_ids:
            reply = earlier.reply  # it failed before it had got so far
        new_tokens = reply.reply_tokens - (earlier.reply.reply_tokens if earlier else 0)
        had_restarted = self._had_restarted or self._replica.has_restarted
        if earlier:
            had_restarted = earlier.had_restarted or (had_restarted and new_tokens > 0)
        weights_at_end = None
        if not self._gate.left_calls_running:
            weights_at_end = self._gate.weights.for_rollout(self._arrival.opening)
        routes = self._fetcher.routes(reply) if self._fetcher else []
        return Send(
            prepared=self._prepared,
            replica=self._replica,
            went_on=earlier is not None,
            had_restarted=had_restarted,
            had_alternative=self._had_alternative,
            weights=earlier.weights if earlier else self._weights,
            weights_at_end=weights_at_end,
            pauses=self._pauses,
            met_pause=self._met_a_pause,
            seconds=self._seconds,
            paused_seconds=self._paused_seconds,
            reply=reply,
            segments=self._segments(reply, drop),
            routes=routes,
            lacks_routes=self._fetcher is not None and self._fetcher.lacks_routes(reply, routes),
            new_tokens=new_tokens,
            relayed=relayed,
            can_go_on=drop is not None and self._can_go_on(reply),
            drop=drop,
            setback=setback,
            adaptation=self._adaptation(drop),
            ignored_ids=self._ran_another_prompt(reply),
        )

    @property
    def _met_a_pause(self) -> bool:
        return self._gate.pauses != self._pauses

    def _segments(self, reply: Reply, drop: Drop | None) -> list[list[Segment]]:
        if not (self._earlier or self._met_a_pause or self._timeline.has_met_update):
            return []
        is_aborted = drop is not None and drop.reason == "aborted"
        return [self._timeline.segments(each, is_aborted=is_aborted) for each in reply.generations]

    def _can_go_on(self, reply: Reply) -> bool:
        if self._setback == "cannot_go_on" or not (self._earlier or self._met_a_pause):
            return False
        request = self._request.with_body(self._prepared.fit.body)
        return continuing.can_go_on(request, self._engine, reply)

    async def _look_for_the_model(self) -> None:
        """The lists are up to two seconds old, and adapters come and go."""
        replicas = self._upstream.replicas.all
        if len(replicas) == 1:
            return
        model = self._prepared.model
        await model.look_again()
        name = self._asked.model_name if model.label == UNLISTED else model.name
        listing = [replica for replica in replicas if name in replica.models]
        if self._replica not in listing:
            self._setback = "model_missing"
            self._had_alternative = has_others(listing, self._tried)

    def _ran_another_prompt(self, reply: Reply) -> bool:
        sent, ran = self._prepared.prompt_ids, reply.prompt_ids
        if sent is None or ran is None or reply.mark:  # a placeholder's ids are made up
            return False
        return ran != sent and compact_ids(ran) != sent

    def _judge(self, reply: Reply) -> tuple[Drop | None, Setback | None]:
        if self._gatherer.is_aborted:
            return flaws.aborted(), None
        if flaws.sampled_nothing(self._request, reply):
            return flaws.empty(), "empty_reply"
        if flaw := flaws.find(reply, self._engine):
            return flaw, None
        if endings.hides_an_abort(self._request, self._prepared, reply):
            return flaws.aborted_in_a_tool_call(), None
        return None, None

    def _adaptation(self, drop: Drop | None) -> Note | None:
        if drop is None or drop.reason != "bad_request":
            return None
        return adapting.called_for(drop.cause, self._request.body)

    async def _read(self, response: Response) -> None:
        self._was_answered = True
        if response.status < 500:
            self._replica.up = True
        is_stream = self._request.stream and self._engine.can_stream(self._request)
        if response.status == 200 and is_stream:
            await self._read_stream(response)
            return
        answer = await response.read()
        if answer.status != 200:
            raise self._refused(answer.status, answer.data, answer.retry_after)
        for data in self._reshape([answer.data]):
            chunk = self._decode(data)
            self._gatherer.add(chunk)
            self._outbox.hold(chunk)

    async def _read_stream(self, response: Response) -> None:
        gatherer, outbox = self._gatherer, self._outbox
        headers = outcome_headers(self._arrival, self._prepared)
        parser = SseParser()
        is_done = False
        has_one_choice = self._request.choices == 1
        waiting_since = time.perf_counter()
        async for piece in response.pieces():
            waited = time.perf_counter() - waiting_since
            try:
                for data in self._reshape(parser.feed(piece)):
                    is_done = is_done or data.strip() == SSE_DONE
                    if is_done:
                        continue
                    chunk = self._decode(data)
                    if has_one_choice and chunk.generations and chunk.generations[0].finish_reason:
                        self._before_end = gatherer.reply()
                    gatherer.add(chunk)
                    if gatherer.is_aborted:
                        return
                    outbox.hold(chunk)
                    if gatherer.has_output and not gatherer.is_finished:
                        outbox.release()
            finally:  # what came before an error in the same piece is the agent's all the same
                if outbox.has_released:
                    self._replica.health.gave_output()
                    self._is_relaying = True
                    await outbox.relay(headers)
                    self._is_relaying = False
            if has_one_choice:
                self._timeline.heard(gatherer.tokens, waited)
            waiting_since = time.perf_counter()
            if outbox.has_relayed and not gatherer.is_finished and len(piece) < _FLOOD_BYTES:
                await response.linger(_RELAY_SECONDS)
        if gatherer.is_finished:
            return
        if gatherer.has_output:
            raise UpstreamError(f"{response.url} ended a stream before its reply. See its log.")
        if not is_done:
            raise UpstreamError(f"{response.url} ended a stream with no reply. See its log.")

    def _decode(self, data: bytes) -> Chunk:
        try:
            chunk = self._decode_chunk(data)
        except ValueError as error:
            message = f"Upstream's reply is not a completion ({error}). Check --upstream."
            raise DropError(failure("bad_output", message)) from None
        if chunk is None:
            raise self._refused(200, data, None)
        return chunk

    def _refused(self, status: int, data: bytes, retry_after: str | None) -> Exception:
        data = without_keys(data, self._arrival.headers)
        drop = self._engine.classify(self._request, status, data, retry_after)
        if self._earlier and drop.is_refusal:  # it took the call before, so no agent is to blame
            return CannotGoOnError(drop.cause)
        return DropError(drop)
