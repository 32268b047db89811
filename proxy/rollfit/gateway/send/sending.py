"""Send a prepared call upstream once, gather its reply, and relay a stream as it comes."""

import asyncio
import time

from rollfit.core.drop import Drop, DropError, failure
from rollfit.core.record import Note
from rollfit.core.reply import Chunk, Gatherer, Reply
from rollfit.core.wire import SSE_DONE, SseParser, compact_ids
from rollfit.gateway.fit import adapting
from rollfit.gateway.record import endings
from rollfit.gateway.reply.outbox import Outbox, outcome_headers
from rollfit.gateway.runs.gate import Gate
from rollfit.gateway.send import flaws, resends, trials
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
    """One send while it runs. However that ends, by a cancellation too, `result` describes it."""

    def __init__(
        self,
        call: CallState,
        asked: Asked,
        prepared: Sendable,
        replica: Replica,
        upstream: Upstream,
        gate: Gate,
        outbox: Outbox,
    ) -> None:
        self._upstream = upstream
        self._gate = gate
        self._outbox = outbox
        self._arrival = call.arrival
        self._asked = asked
        self._prepared = prepared
        self._engine = prepared.model.engine
        self._weights = gate.weights.for_rollout(call.arrival.opening)
        body = prepared.fit.body
        if self._weights.cache_salt:
            body = self._engine.salted(body, self._weights.cache_salt)
        if prepared.model.card.called_as:
            body = body | {"model": prepared.model.card.called_as}
        if ids := prepared.prompt_ids:
            body = prepared.model.with_prompt_ids(body, ids, replica)
        self._request = asked.request.with_body(body)
        self._reshape = self._engine.reshaper(self._request)
        self._decode_chunk = self._engine.decode_numbers
        if asked.request.asks_for_logprobs and not self._arrival.api.relays_bytes:
            self._decode_chunk = self._engine.decode

        self._replica = replica
        self._had_restarted = self._replica.has_restarted
        self._tried = [*resends.passed_over(call.sends, gate.pauses), self._replica]
        self._had_alternative = has_others(prepared.model.replicas, self._tried)
        self._fresh = resends.needs_fresh_connection(call.sends)
        self._pauses = gate.pauses

        self._gatherer = Gatherer(self._request.choices)
        self._seconds = 0.0
        self._was_answered = False
        self._was_read = False
        self._is_relaying = False  # so it is the agent who keeps it waiting
        self._drop: Drop | None = None
        self._setback: Setback | None = None
        outbox.start_reply(asked)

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
        since = time.perf_counter()
        try:
            with trials.watching(
                self._upstream, self._gate, self._replica, self._asked, self._prepared.model
            ):
                async with asyncio.timeout(timeout), exchange as response:
                    await self._read(response)
            self._was_read = True
        except DropError as error:
            self._drop = error.drop
            status = error.drop.error.status
            if status >= 500 and not (status == 503 and self._met_a_pause):
                health.failed(f"failed with {status}")
        except TimeoutError:
            message = f"Upstream took over {timeout:g} s. Raise --timeout, or unset it."
            self._drop = flaws.hung() if health.is_hung else failure("timeout", message)
            if not self._is_relaying:
                health.timed_out(time.perf_counter() - since)
        except asyncio.CancelledError:
            if not self._is_relaying:
                health.was_given_up(time.perf_counter() - since)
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
            self._seconds = time.perf_counter() - since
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
        weights_at_end = None
        if not self._gate.left_calls_running:
            weights_at_end = self._gate.weights.for_rollout(self._arrival.opening)
        return Send(
            prepared=self._prepared,
            replica=self._replica,
            had_restarted=self._had_restarted or self._replica.has_restarted,
            had_alternative=self._had_alternative,
            weights=self._weights,
            weights_at_end=weights_at_end,
            pauses=self._pauses,
            met_pause=self._met_a_pause,
            seconds=self._seconds,
            reply=reply,
            was_relayed=self._outbox.has_begun,
            drop=drop,
            setback=setback,
            adaptation=self._adaptation(drop),
            ignored_ids=self._ran_another_prompt(reply),
        )

    @property
    def _met_a_pause(self) -> bool:
        return self._gate.pauses != self._pauses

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
            self._outbox.hold(self._decode(data))

    async def _read_stream(self, response: Response) -> None:
        gatherer, outbox = self._gatherer, self._outbox
        headers = outcome_headers(self._arrival, self._prepared)
        parser = SseParser()
        is_done = False
        async for piece in response.pieces():
            try:
                for data in self._reshape(parser.feed(piece)):
                    is_done = is_done or data.strip() == SSE_DONE
                    if is_done:
                        continue
                    chunk = self._decode(data)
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
            if outbox.has_begun and not gatherer.is_finished and len(piece) < _FLOOD_BYTES:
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
        self._gatherer.add(chunk)
        return chunk

    def _refused(self, status: int, data: bytes, retry_after: str | None) -> DropError:
        data = without_keys(data, self._arrival.headers)
        return DropError(self._engine.classify(self._request, status, data, retry_after))
