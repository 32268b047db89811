"""The one path that every call takes, streamed or not, whatever its API and its engine."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from rollfit.core.drop import Drop, DropError, failure, own_drop
from rollfit.core.errors import HttpError, StoreError
from rollfit.core.record import Call, DropReason, Note
from rollfit.core.reply import Reply, gather
from rollfit.fitting.fit import Unfit
from rollfit.gateway.episodes import Episodes
from rollfit.gateway.fit import adapting
from rollfit.gateway.fit.fitter import Fitter
from rollfit.gateway.fit.mismatches import Mismatches
from rollfit.gateway.heavy import in_thread_if_heavy
from rollfit.gateway.record import endings
from rollfit.gateway.record.making import make_record
from rollfit.gateway.record.recorder import Recorder
from rollfit.gateway.reply import overflow
from rollfit.gateway.reply.outbox import Agent, Outbox, id_headers, outcome_headers
from rollfit.gateway.reply.refusals import Refusals, placeholder_for
from rollfit.gateway.request import admission, answers, asking, retries
from rollfit.gateway.request.admission import NotOpenError
from rollfit.gateway.runs.gate import shutting_down
from rollfit.gateway.runs.gates import Gates
from rollfit.gateway.runs.tenancy import Tenancy
from rollfit.gateway.send import flaws, resends
from rollfit.gateway.send.samplers import Destination, Samplers
from rollfit.gateway.send.sending import Sending
from rollfit.gateway.stages import (
    Arrival,
    Asked,
    CallState,
    Ending,
    Prepared,
    Send,
    Sendable,
    is_sendable,
)
from rollfit.gateway.token_in.service import TokenIn, rendered
from rollfit.models.catalogue import Models
from rollfit.models.model import UNLISTED, Model
from rollfit.settings import Settings
from rollfit.telemetry.log import logger
from rollfit.upstream.client import Upstream
from rollfit.upstream.replicas import Replica

# Why a request's body could not be read, by its error's status. Any other is a `bad_request`.
_REASON_BY_STATUS: dict[int, DropReason] = {429: "gateway_full", 499: "disconnected"}


def _stalled() -> Drop:
    cause = "The client stopped sending its request or reading its reply, and was let go."
    return failure("disconnected", f"{cause} If it was only busy, raise --stall-timeout.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Services:
    """What all calls share."""

    upstream: Upstream
    models: Models
    fitter: Fitter
    mismatches: Mismatches
    samplers: Samplers
    token_in: TokenIn | None
    gates: Gates
    tenancy: Tenancy
    episodes: Episodes
    refusals: Refusals
    recorder: Recorder
    settings: Settings


class Flow:
    def __init__(self, services: Services, arrival: Arrival, agent: Agent) -> None:
        self._services = services
        self._agent = agent
        self._outbox = Outbox(agent, arrival, is_lean=services.settings.lean_replies)
        self._call = CallState(arrival, asks_for_routes=services.settings.routed_experts)
        self._gate = services.gates.of(None)  # until the call's run is known
        self.record: Call | None = None  # once it has gone to the store
        self._replica: Replica | None = None  # the one that was last chosen for this call
        self._is_committed = False

    async def run(self) -> None:
        """However the call ends, it gets one record, and an agent that is still there an answer."""
        with ExitStack() as until_recorded:
            try:
                await self._answer(until_recorded)
            except NotOpenError as error:  # like a wrong key, it must not fill the store
                await self._outbox.fail(error, {})
            except StoreError as error:
                await self._fail_unrecorded(error)
            except asyncio.CancelledError:
                if self.record is not None:
                    raise
                if self._agent.has_left:
                    self._record_departure()
                    raise
                await self._fail_at_shutdown()
            except Exception:
                await self._fail_by_own_fault()

    async def _answer(self, until_recorded: ExitStack) -> None:
        call, services = self._call, self._services
        try:
            await self._admit(until_recorded)
            asked = await self._read()
            await self._look_for_quotes(asked)
            services.refusals.arrive(call)
            until_recorded.enter_context(retries.running(asked, call.episode))
            call.retry_of = await retries.superseded_by(asked, call.episode, services.recorder)
            await self._recall(asked)
            with self._outbox.kept_alive(asked, self._gate):
                await self._serve(asked)
        except DropError as error:
            await self._drop(error.drop)

    async def _admit(self, until_recorded: ExitStack) -> None:
        """Find the call's episode, and hold the call to what the trainer has decided."""
        call, services = self._call, self._services
        call.arrival = until_recorded.enter_context(services.episodes.arriving(call.arrival))
        call.episode = await services.episodes.of_call(call.arrival.identity)
        opened = call.episode.opened
        objection = admission.objection(call.arrival, opened)
        call.arrival = admission.as_decided(call.arrival, opened, services.settings.sampling)
        self._gate = services.gates.of(call.arrival.run)
        if objection:
            raise DropError(own_drop("bad_request", objection))
        arrival = call.arrival
        calling = call.episode.usage.calling(arrival.id, arrival.identity.mode, arrival.opening)
        until_recorded.enter_context(calling)

    async def _read(self) -> Asked:
        call, models, episodes = self._call, self._services.models, self._services.episodes
        try:
            data = await self._agent.read()
            call.received = await asking.receive_turn(call.arrival, data, call.episode, episodes)
            engine = models.engine_for(call.received.model_name, call.arrival.opened_model)
            asked = await asking.translate(call.arrival, call.received, engine)
        except HttpError as error:
            if self._agent.has_stalled:
                raise DropError(_stalled()) from None
            reason = _REASON_BY_STATUS.get(error.status, "bad_request")
            raise DropError(own_drop(reason, error)) from None
        asked = await asking.in_episode(asked, call.episode)
        call.asked = asking.for_its_model(asked, models)
        return asked

    async def _look_for_quotes(self, asked: Asked) -> None:
        """Note a request that quotes an earlier answer, as a grader's does. See answers.py."""
        if asked.arrival.identity.mode == "judge":
            return
        name = asked.received.model_name or asked.model_name
        others = self._call.episode.answers.under_other_names(name)
        if not others:
            return
        size, body = asked.received.size, asked.request.body
        if await in_thread_if_heavy(size, answers.quotes_any, body, others):
            self._call.notes.append("quotes_answer")

    async def _recall(self, asked: Asked) -> None:
        """Fetch the likely parent's prompt now, since linking a call cannot wait for the store."""
        episode = self._call.episode
        position = asked.parent
        if position is None and episode.tips:
            position = episode.tips[-1]
        if position is not None:
            texts = await self._services.episodes.texts_of(episode, position)
            self._call.recalled[position] = texts

    async def _serve(self, asked: Asked) -> None:
        """Prepare and send, until there is a sample or resends.py allows no other send."""
        call, services, gate = self._call, self._services, self._gate
        found: list[Note] = []  # of the replicas that have sampled the reply
        while True:
            await self._wait_out_pause()
            if objection := services.tenancy.objection(call.arrival.run):
                raise DropError(failure("upstream_error", objection))
            services.recorder.refuse_if_unwritable()
            with gate.passage(call.arrival):
                pauses = gate.pauses
                earlier = resends.to_go_on_from(call.sends, pauses)
                asked_now, prepared = await self._prepare(asked, earlier)
                model = prepared.model
                choose = partial(self._choose_replica, earlier)
                destination = await services.samplers.study(choose, asked, model, gate)
                findings = destination.findings
                if gate.pauses != pauses:  # a pause began meanwhile, and the model may change
                    continue
                call.default_sampling = findings.default_sampling(asked, model)
                send = await self._send(asked_now, prepared, destination, earlier)
                found = found if send.went_on else []
                if send.drop is None or send.drop.reason == "aborted":
                    found += findings.served(asked, send)
                if send.drop is None:
                    call.notes += found
                    await self._deliver_sample(asked, send)
                    return
            services.mismatches.check_refusal(send)
            if not resends.may_resend(call.sends, gate.pauses):
                raise DropError(send.drop)
            if send.setback == "connection_lost":
                await services.upstream.recheck(send.replica, call.arrival.headers)

    async def _wait_out_pause(self) -> None:
        if not self._gate.paused:
            return
        since = time.perf_counter()
        try:
            await self._gate.wait_until_open()
        finally:
            self._call.paused_seconds += time.perf_counter() - since

    async def _prepare(self, asked: Asked, earlier: Send | None) -> tuple[Asked, Sendable]:
        """The request for the model that it goes to now, and its fit. Raises DropError."""
        call, models = self._call, self._services.models
        if earlier:  # its reply goes on, after the same prompt
            call.prepared = earlier.prepared
            return call.asked or asked, earlier.prepared
        if self._outbox.has_relayed:
            raise DropError(flaws.could_not_go_on("no replica has the middleware any longer"))
        if opened_model := asked.arrival.opened_model:
            # It may be an adapter that was loaded only now, during the pause.
            await models.get(opened_model, asked.arrival.headers)
            asked = call.asked = asking.for_its_model(asked, models)
        adapted = adapting.adapted(asked, resends.adaptations(call.sends))
        if overflowed := resends.overflowed(call.sends):
            prepared = call.prepared = await self._refit(adapted, overflowed)
        else:
            prepared = call.prepared = await self._fit(adapted)
        if is_sendable(prepared):
            return asked, prepared
        assert isinstance(prepared.fit, Unfit)
        mode = asked.arrival.identity.mode
        raise DropError(overflow.no_cut_fits(prepared.fit, prepared.budget, mode))

    async def _fit(self, asked: Asked) -> Prepared:
        services = self._services
        model = await self._model(asked)
        if services.token_in is None:
            return await services.fitter.fit(asked, model)
        call = self._call
        replica = resends.next_replica(call, services.upstream.replicas, self._gate.pauses)
        ids_refused = resends.ids_were_refused(call.sends)
        return await services.token_in.prepare(call, asked, model, replica, ids_refused=ids_refused)

    async def _refit(self, asked: Asked, overflowed: Send) -> Prepared:
        """Read the window again and count again. If that changes nothing, the overflow stands."""
        fitter = self._services.fitter
        await self._services.models.refresh(self._arrival.headers)
        first = overflowed.prepared
        second = await fitter.refit(asked, await self._model(asked))
        if first.prompt_ids:  # the extended prompt overflowed, and a rendered one may be shorter
            return rendered(second, "too_long")
        self._call.notes += self._services.mismatches.check_recount(asked, first, second)
        assert overflowed.drop
        if isinstance(second.fit, Unfit) or second.fit.body == first.fit.body:
            raise DropError(overflowed.drop)
        if first.source and first.source.rendered_because:
            return rendered(second, first.source.rendered_because)
        return second

    async def _model(self, asked: Asked) -> Model:
        model = await self._services.models.get(asked.model_name, self._arrival.headers)
        self._call.model = model
        return model

    def _choose_replica(self, earlier: Send | None) -> Replica:
        prepared, replicas = self._call.prepared, self._services.upstream.replicas
        replica = prepared.source.replica if prepared and prepared.source and not earlier else None
        self._replica = replica or resends.next_replica(self._call, replicas, self._gate.pauses)
        return self._replica

    async def _send(
        self, asked: Asked, prepared: Sendable, destination: Destination, earlier: Send | None
    ) -> Send:
        call, upstream, replica = self._call, self._services.upstream, destination.replica
        sending = Sending(
            call, asked, prepared, replica, upstream, self._gate, self._outbox, earlier
        )
        try:
            await sending.run(self._services.settings.timeout, destination.unreachable)
        finally:
            call.sends.append(sending.result())
        return call.sends[-1]

    async def _deliver_sample(self, asked: Asked, send: Send) -> None:
        call, services = self._call, self._services
        if send.had_restarted:
            call.notes.append("restarted_replica")
        if not send.ignored_ids:
            call.notes += services.mismatches.check_reply(asked, send)
        if services.token_in:
            call.extendable = services.token_in.served(send)
        call.notes += services.refusals.served(call, asked, send.prepared)
        await self._deliver(send.reply)

    async def _drop(self, drop: Drop) -> None:
        asked, prepared, send = self._call.asked, self._call.prepared, self._call.send
        if drop.is_refusal and asked and prepared and not self._outbox.has_relayed:
            await self._refuse(asked, prepared, drop)
        elif drop.reason == "bad_output" and send and send.was_relayed and send.reply.is_finished:
            # The agent has its whole text, so it may go on; only the record is no sample.
            await self._deliver(send.reply, drop)
        else:
            if drop.error.status == 404 and send and send.prepared.model.label == UNLISTED:
                drop = self._services.models.with_served_names(drop)
            await self._fail(drop, drop.error, self._fragment)

    async def _refuse(self, asked: Asked, prepared: Prepared, drop: Drop) -> None:
        model = self._call.model or prepared.model  # an overflow has had it read again
        budget = model.budget_for(asked.arrival.identity.mode)
        decision = self._services.refusals.decide(self._call, prepared, budget, drop)
        self._call.notes += decision.notes
        if decision.error:
            await self._fail(drop, decision.error, self._fragment)
            return
        chunks = placeholder_for(asked, model, drop).chunks()
        chunks = model.engine.with_own_fields(asked.request, chunks)
        self._outbox.start_reply(asked)
        for chunk in chunks:
            self._outbox.hold(chunk)
        await self._deliver(gather(chunks), drop, is_placeholder=True)

    async def _deliver(
        self, reply: Reply, drop: Drop | None = None, *, is_placeholder: bool = False
    ) -> None:
        """Commit the record, and only then send what was held back."""
        rest = self._outbox.rest(self._with_true_endings(reply))
        await self._commit(200, reply, drop, is_placeholder=is_placeholder)
        self._is_committed = True
        await self._outbox.finish(rest, self._headers(drop))

    async def _fail(self, drop: Drop, error: HttpError, fragment: Reply | None) -> None:
        status = 200 if self._outbox.has_begun else error.status
        await self._commit(status, fragment, drop)
        self._is_committed = True
        await self._outbox.fail(error, self._headers(drop))

    def _record_departure(self) -> None:
        drop = failure("disconnected", "The client left before its reply was complete.")
        if self._agent.has_stalled:
            drop = _stalled()
        status = drop.error.status
        if self._replica and self._replica.health.is_hung:
            drop = flaws.hung()
        self._commit(status, self._fragment, drop).cancel()

    async def _fail_at_shutdown(self) -> None:
        """The drain has run out, so there is no time to wait for the commit."""
        drop = shutting_down()
        self._commit(drop.error.status, self._fragment, drop).cancel()
        await self._outbox.fail(drop.error, self._headers(drop))

    async def _fail_unrecorded(self, cause: StoreError) -> None:
        error = HttpError(503, str(cause), code="store_error", retry_after="5")
        await self._outbox.fail(error, id_headers(self._arrival))

    async def _fail_by_own_fault(self) -> None:
        call_id = self._arrival.id
        logger.exception("A fault in rollfit itself ended call %s. Please report it.", call_id)
        drop = failure("gateway_fault", "rollfit failed on this call. See its log.")
        if self._is_committed:  # it has its record, and only sending the answer failed
            await self._outbox.fail(drop.error, id_headers(self._arrival))
            return
        # The request or the reply may be what it failed on, so the record does without both.
        if received := self._call.received:
            self._call.received = replace(received, document={})
            self._call.asked = self._call.extendable = None
        try:
            await self._fail(drop, drop.error, None)
        except StoreError as error:
            await self._fail_unrecorded(error)

    def _commit(
        self, status: int, reply: Reply | None, drop: Drop | None, *, is_placeholder: bool = False
    ) -> "asyncio.Future[None]":
        """The write goes ahead even if this future is cancelled."""
        ending = Ending(
            status=status,
            reply=reply,
            drop=drop,
            is_placeholder=is_placeholder,
            first_token=self._outbox.first_token,
        )
        call, recorder = self._call, self._services.recorder
        record = make_record(call, ending)
        texts = recorder.texts_of(call, reply)
        placement = self._services.episodes.place(call, record, texts)
        self.record = replace(record, link=placement.link)
        return recorder.commit(call, self.record, texts, placement)

    def _with_true_endings(self, reply: Reply) -> Reply:
        asked, send = self._call.asked, self._call.send
        if asked is None or send is None:
            return reply
        return endings.with_cuts_shown(asked.request, send.prepared, reply)

    @property
    def _arrival(self) -> Arrival:
        return self._call.arrival

    @property
    def _fragment(self) -> Reply | None:
        send = self._call.send
        return send.reply if send else None

    def _headers(self, drop: Drop | None) -> dict[str, str]:
        return outcome_headers(self._arrival, self._call.prepared, drop)
