"""The one path that every call takes, streamed or not, whatever its API and its engine."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rollfit.core.drop import Drop, DropError, failure, own_drop
from rollfit.core.errors import HttpError, StoreError
from rollfit.core.gather import gather
from rollfit.core.record import Call, DropReason, Note
from rollfit.core.reply import Reply
from rollfit.fitting.fit import Unfit
from rollfit.gateway import adapting, answers, asking, endings, flaws, overflow, resends
from rollfit.gateway.attempts import Attempts
from rollfit.gateway.fitter import Fitter
from rollfit.gateway.gate import shutting_down
from rollfit.gateway.gates import Gates
from rollfit.gateway.headers import id_headers, outcome_headers
from rollfit.gateway.heavy import in_thread_if_heavy
from rollfit.gateway.histories import Histories
from rollfit.gateway.mismatches import Mismatches
from rollfit.gateway.models import UNLISTED, Model, Models
from rollfit.gateway.outbox import Agent, Outbox
from rollfit.gateway.placeholders import placeholder_for
from rollfit.gateway.record import make_record
from rollfit.gateway.recorder import Recorder
from rollfit.gateway.refusals import Refusals
from rollfit.gateway.retries import Retries
from rollfit.gateway.rollouts import NotOpenError, Rollouts
from rollfit.gateway.samplers import Destination, Samplers
from rollfit.gateway.sending import Sending
from rollfit.gateway.stages import Arrival, Asked, Ending, Prepared, Progress, Send
from rollfit.gateway.tasks import Tasks
from rollfit.gateway.tenancy import Tenancy
from rollfit.gateway.token_in.service import TokenIn, rendered
from rollfit.telemetry.log import logger
from rollfit.upstream.client import Upstream
from rollfit.upstream.replicas import Replica

# Of a request that rollfit will not read. Any other status is the agent's `bad_request`.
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
    rollouts: Rollouts
    histories: Histories
    attempts: Attempts
    tasks: Tasks
    refusals: Refusals
    retries: Retries
    recorder: Recorder
    timeout: float | None
    lean_replies: bool


class Flow:
    def __init__(self, services: Services, arrival: Arrival, agent: Agent) -> None:
        self._services = services
        self._agent = agent
        self._outbox = Outbox(agent, arrival, is_lean=services.lean_replies)
        self._progress = Progress(arrival)
        self._gate = services.gates.of(None)  # until the call's run is known
        self.record: Call | None = None  # once it has gone to the store
        self._replica: Replica | None = None  # the latest that it has waited on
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
        services = self._services
        try:
            await self._admit(until_recorded)
            asked = await self._read()
            await self._look_for_quotes(asked)
            services.refusals.arrive(asked.arrival)
            until_recorded.enter_context(services.retries.running(asked))
            if retry_of := await services.retries.superseded_by(asked):
                self._advance(retry_of=retry_of)
            await self._serve(asked)
        except DropError as error:
            await self._drop(error.drop)

    async def _admit(self, until_recorded: ExitStack) -> None:
        rollouts = self._services.rollouts
        self._advance(arrival=until_recorded.enter_context(rollouts.running(self._arrival)))
        arrival, objection = await rollouts.admit(self._arrival)
        self._advance(arrival=arrival)
        self._gate = self._services.gates.of(arrival.run)
        if objection:
            raise DropError(own_drop("bad_request", objection))

    async def _read(self) -> Asked:
        try:
            histories = self._services.histories
            received = await asking.receive_turn(self._arrival, await self._agent.read(), histories)
            self._advance(received=received)
            models = self._services.models
            engine = models.engine_for(received.model_name, self._arrival.opened_model)
            asked = await asking.translate(self._arrival, received, engine)
        except HttpError as error:
            if self._agent.has_stalled:
                raise DropError(_stalled()) from None
            reason = _REASON_BY_STATUS.get(error.status, "bad_request")
            raise DropError(own_drop(reason, error)) from None
        asked = await self._services.tasks.with_task(asked)
        self._advance(asked=asking.for_its_model(asked, self._services.models))
        return asked

    async def _look_for_quotes(self, asked: Asked) -> None:
        if asked.arrival.identity.mode == "judge":
            return
        known = self._services.attempts.memory(asked.arrival).answers
        others = known.under_other_names(asked.received.model_name or asked.model_name)
        if not others:
            return
        size, body = asked.received.size, asked.request.body
        if await in_thread_if_heavy(size, answers.quotes_any, body, others):
            self._note(["quotes_answer"])

    async def _serve(self, asked: Asked) -> None:
        """Prepare and send, until there is a sample or the table allows no other send."""
        gate, samplers = self._gate, self._services.samplers
        while True:
            await self._wait_out_pause()
            if objection := self._services.tenancy.objection(self._arrival.run):
                raise DropError(failure("upstream_error", objection))
            self._services.recorder.refuse_if_unwritable()
            with gate.passage(self._arrival):
                pauses = gate.pauses
                model = await self._prepare(asked)
                destination = await samplers.study(self._choose_replica, asked, model, gate)
                if gate.pauses != pauses:
                    continue
                findings = destination.findings
                self._advance(default_sampling=findings.default_sampling(asked, model))
                send = await self._send(destination)
                if send.drop is None:
                    self._note(findings.served(asked, send))
                    await self._deliver_sample(asked, send)
                    return
            if not resends.may_resend(self._progress.sends):
                raise DropError(send.drop)
            if send.setback == "connection_lost":
                await self._services.upstream.recheck(send.replica, self._arrival.headers)

    async def _wait_out_pause(self) -> None:
        if not self._gate.paused:
            return
        since = time.perf_counter()
        try:
            await self._gate.wait_until_open()
        finally:
            waited = time.perf_counter() - since
            self._advance(paused_seconds=self._progress.paused_seconds + waited)

    async def _prepare(self, asked: Asked) -> Model:
        if opened_model := asked.arrival.opened_model:
            # It may be an adapter that was loaded only now, during the pause.
            await self._services.models.get(opened_model, asked.arrival.headers)
            asked = asking.for_its_model(asked, self._services.models)
            self._advance(asked=asked)
        asked = adapting.adapted(asked, resends.adaptations(self._progress.sends))
        if overflowed := resends.overflowed(self._progress.sends):
            prepared = await self._refit(asked, overflowed)
        else:
            prepared = await self._fit(asked)
        self._advance(prepared=prepared)
        if isinstance(prepared.fit, Unfit):
            mode = asked.arrival.identity.mode
            raise DropError(overflow.no_cut_fits(prepared.fit, prepared.budget, mode))
        return prepared.model

    async def _fit(self, asked: Asked) -> Prepared:
        services = self._services
        model = await self._model(asked)
        if services.token_in is None:
            return await services.fitter.fit(asked, model)
        progress = self._progress
        replica = resends.next_replica(progress, services.upstream.replicas, self._gate.pauses)
        ids_refused = resends.ids_were_refused(progress.sends)
        return await services.token_in.prepare(asked, model, replica, ids_refused=ids_refused)

    async def _refit(self, asked: Asked, overflowed: Send) -> Prepared:
        """Read the window again and count again. If that changes nothing, the overflow stands."""
        fitter = self._services.fitter
        await self._services.models.refresh(self._arrival.headers)
        first = overflowed.prepared
        second = await fitter.refit(asked, await self._model(asked))
        if first.prompt_ids:  # their length was no count, and the messages may be shorter
            return rendered(second, "too_long")
        self._note(self._services.mismatches.check_recount(asked, first, second))
        assert overflowed.drop and not isinstance(first.fit, Unfit)
        if isinstance(second.fit, Unfit) or second.fit.body == first.fit.body:
            raise DropError(overflowed.drop)
        if first.source and first.source.rendered_because:
            return rendered(second, first.source.rendered_because)
        return second

    async def _model(self, asked: Asked) -> Model:
        model = await self._services.models.get(asked.model_name, self._arrival.headers)
        self._advance(model=model)
        return model

    def _choose_replica(self) -> Replica:
        prepared, replicas = self._progress.prepared, self._services.upstream.replicas
        replica = prepared.source.replica if prepared and prepared.source else None
        self._replica = replica or resends.next_replica(self._progress, replicas, self._gate.pauses)
        return self._replica

    async def _send(self, destination: Destination) -> Send:
        services, replica = self._services, destination.replica
        sending = Sending(self._progress, replica, services.upstream, self._gate, self._outbox)
        try:
            await sending.run(services.timeout, destination.unreachable)
        finally:
            send = sending.result()
            self._advance(sends=(*self._progress.sends, send))
        return send

    async def _deliver_sample(self, asked: Asked, send: Send) -> None:
        if send.had_restarted:
            self._note(["restarted_replica"])
        if not send.ignored_ids:
            self._note(self._services.mismatches.check_reply(asked, send))
        if self._services.token_in:
            self._services.token_in.served(asked, send)
        self._note(self._services.refusals.served(asked, send.prepared))
        await self._deliver(send.reply)

    async def _drop(self, drop: Drop) -> None:
        send = self._progress.send
        if drop.is_refusal and not self._outbox.has_begun:
            await self._refuse(drop)
        elif drop.reason == "bad_output" and send and send.was_relayed and send.reply.is_finished:
            # The agent has its whole text, so it may go on; only the record is no sample.
            await self._deliver(send.reply, drop)
        else:
            if drop.error.status == 404 and send and send.prepared.model.label == UNLISTED:
                drop = self._services.models.with_served_names(drop)
            await self._fail(drop, drop.error, self._fragment)

    async def _refuse(self, drop: Drop) -> None:
        asked, model, prepared = self._progress.asked, self._progress.model, self._progress.prepared
        assert asked and model and prepared
        budget = model.budget_for(asked.arrival.identity.mode)
        decision = self._services.refusals.decide(asked.arrival, prepared, budget, drop)
        self._note(decision.notes)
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
        if self._is_committed:  # and it is the answer that failed
            await self._outbox.fail(drop.error, id_headers(self._arrival))
            return
        # The request or the reply may be what it failed on, so the record does without both.
        if received := self._progress.received:
            self._advance(received=replace(received, document={}), asked=None)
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
        self.record = make_record(self._progress, ending)
        if drop is None:
            self._services.attempts.memory(self._arrival).answers.remember(self.record)
        return self._services.recorder.commit(self.record, self._progress, reply)

    def _with_true_endings(self, reply: Reply) -> Reply:
        asked, send = self._progress.asked, self._progress.send
        if asked is None or send is None:
            return reply
        return endings.with_cuts_shown(asked.request, send.prepared, reply)

    @property
    def _arrival(self) -> Arrival:
        return self._progress.arrival

    @property
    def _fragment(self) -> Reply | None:
        send = self._progress.send
        return send.reply if send else None

    def _headers(self, drop: Drop | None) -> dict[str, str]:
        return outcome_headers(self._arrival, self._progress.prepared, drop)

    def _note(self, notes: list[Note]) -> None:
        if notes:
            self._advance(notes=(*self._progress.notes, *notes))

    def _advance(self, **known: Any) -> None:
        self._progress = replace(self._progress, **known)
