"""The one path that every call takes, streamed or not, whatever its API."""

import asyncio
import zlib
from dataclasses import dataclass, replace

from rollfit.core import capture as replies
from rollfit.core import placeholder as placeholders
from rollfit.core import refusal, request
from rollfit.core.capture import Capture
from rollfit.core.errors import HttpError, StoreError
from rollfit.core.record import DropReason
from rollfit.core.version import lacks_token_ids
from rollfit.core.wire import dumps
from rollfit.fitting.budget import UNBOUNDED, Budget
from rollfit.fitting.fit import Fit
from rollfit.gateway.draft import Draft, DropError, Responder
from rollfit.gateway.fitter import Fitter, work
from rollfit.gateway.gate import Gate, shutting_down
from rollfit.gateway.models import Model, Models
from rollfit.gateway.policy import Policy
from rollfit.gateway.recorder import Recorder
from rollfit.gateway.retries import Retries
from rollfit.gateway.sender import EmptyReplyError, Sender, failure
from rollfit.telemetry.log import logger
from rollfit.upstream.client import Upstream

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "min_tokens")
_UNREAD: dict[int, DropReason] = {429: "aborted", 499: "disconnected"}


@dataclass(frozen=True, slots=True)
class Parts:
    """What all calls share."""

    upstream: Upstream
    models: Models
    fitter: Fitter
    gate: Gate
    policy: Policy
    retries: Retries
    recorder: Recorder
    timeout: float | None


async def parse(draft: Draft) -> None:
    """Raises HttpError."""
    data, draft.data = draft.data, b""  # a thousand calls in flight would each keep theirs
    draft.size, draft.checksum = len(data), zlib.crc32(data)
    draft.non_finite = b"NaN" in data or b"Infinity" in data
    draft.request = await work(draft, request.read, data)
    draft.body = await work(draft, draft.api.to_upstream, draft.request)


class Flow:
    def __init__(self, parts: Parts, draft: Draft, out: Responder) -> None:
        self._parts, self._draft, self._out = parts, draft, out
        self._sender = Sender(draft, out, parts.upstream, parts.timeout)

    async def run(self, rejection: HttpError | None) -> None:
        """Answer and record the call. `rejection` is a limit that it broke before it was read."""
        draft = self._draft
        try:
            try:
                await self._admit(rejection)
                await self._serve()
            except DropError as drop:
                await self._drop(drop)
        except StoreError as error:
            await self._fail(HttpError(503, str(error), code="store_error", retry_after="5"), {})
        except asyncio.CancelledError:
            if draft.call is None:
                left = failure("disconnected", "The client left before its reply was complete.")
                status, cause = (499, left) if draft.client_left else (503, shutting_down())
                self._parts.recorder.record(draft, status, cause).cancel()
                if not draft.client_left:  # the drain ran out
                    return await self._fail(cause.error, draft.reply_headers(cause))
            raise
        except Exception:
            logger.exception("A fault in rollfit itself ended call %s. Please report it.", draft.id)
            if draft.call is None:
                draft.capture = None
                fault = HttpError(500, "rollfit failed on this call. See its log.")
                await self._drop(DropError("aborted", fault))
        finally:
            self._parts.retries.leave(draft)

    async def _admit(self, rejection: HttpError | None) -> None:
        try:
            if rejection:
                raise rejection
            await parse(self._draft)
        except HttpError as error:
            raise DropError(_UNREAD.get(error.status, "bad_request"), error) from None
        self._parts.policy.arrive(self._draft)
        await self._parts.retries.enter(self._draft)

    async def _serve(self) -> None:
        draft, gate = self._draft, self._parts.gate
        while True:
            async with gate.passage(draft) as pauses:
                try:
                    await self._answer(*await self._sample(pauses))
                    return
                except DropError as drop:
                    stopped = drop.reason == "aborted" or drop.error.status == 503
                    if draft.streaming or not stopped or gate.pauses == pauses:
                        raise
            if draft.sent:
                draft.notes.add("rerun")
            draft.capture = None

    async def _sample(self, pauses: int) -> tuple[Model, Fit]:
        """Fit and send. An empty reply and an unforeseen overflow each get one more try."""
        draft, gate = self._draft, self._parts.gate
        model = await self._model()
        fit = await self._parts.fitter.fit(draft, model)
        may_resample = may_refit = True
        while True:
            self._adopt(fit, model.budget)
            if gate.pauses != pauses:
                raise failure("aborted", "A pause began before the call was sent.")
            draft.weight_version = gate.weight_version
            try:
                await self._sender.send(fit.body, old_server=lacks_token_ids(model.version))
                return model, fit
            except EmptyReplyError:
                if draft.streaming or not may_resample:
                    raise
                may_resample = False
                draft.notes.add("rerun")
            except DropError as drop:
                if draft.streaming or not may_refit or drop.reason != "prompt_too_long":
                    raise
                may_refit, first = False, fit
                model, fit = await self._refit(first)
                if fit.body == first.body or fit.outcome == "dropped":
                    raise
                draft.notes.add("refitted")

    async def _model(self) -> Model:
        draft = self._draft
        model = await self._parts.models.get(draft.model, draft.headers)
        draft.model_label, draft.budget = model.label, model.budget
        return model

    def _adopt(self, fit: Fit, budget: Budget) -> None:
        draft = self._draft
        draft.fit = fit
        if fit.first_turn_too_long:
            draft.notes.add("first_turn_too_long")
        if not fit.original:
            draft.notes.add("uncounted")
        if fit.outcome == "dropped":
            raise DropError("prompt_too_long", _too_long(fit, budget), refused=True)

    async def _refit(self, first: Fit) -> tuple[Model, Fit]:
        """Read the window again and recount on the server. The error's numbers are no guide."""
        draft, fitter = self._draft, self._parts.fitter
        counted_by = draft.counted_by
        await self._parts.models.refresh(draft.headers)
        model = await self._model()
        fit = await fitter.fit(draft, model, prefer_server=True)
        both = (counted_by, draft.counted_by) == ("local", "server")
        if both and sum(fit.original) < UNBOUNDED:
            fitter.check(draft, model, sum(first.original), sum(fit.original))
        blind = not fit.original or model.budget.window == UNBOUNDED
        if blind and fit.limit.tokens and draft.api.endpoint == "chat":
            # Before 0.32 the limit alone may be at fault. Without one, vLLM takes what is left,
            # which is then less than was asked for.
            body = {k: v for k, v in fit.body.items() if k not in _LIMIT_FIELDS}
            fit = replace(fit, outcome="clamped", body=body, limit=replace(fit.limit, tokens=None))
        return model, fit

    async def _answer(self, model: Model, fit: Fit) -> None:
        draft, parts = self._draft, self._parts
        assert draft.capture is not None
        draft.notes.update(draft.capture.notes())
        stated = draft.capture.usage.prompt_tokens
        # Some versions count a listed prompt once per choice, or not at all, when n > 1.
        comparable = len(fit.forwarded) == 1 or request.choice_count(fit.body, "chat") == 1
        if stated and fit.forwarded and comparable:
            parts.fitter.check(draft, model, sum(fit.forwarded), stated)
        parts.policy.served(draft, fit)
        await self._deliver(None, placeholder=False)

    async def _deliver(self, drop: DropError | None, *, placeholder: bool) -> None:
        """Commit the record, and only then send what was held back."""
        draft, writer, held = self._draft, self._sender.writer, self._sender.held
        data = (
            b"".join([*held, writer.done()]) if writer else draft.api.reply(held[0], draft.request)
        )
        await self._parts.recorder.record(draft, 200, drop, placeholder=placeholder)
        if writer is None:
            await self._out.reply(200, draft.reply_headers(drop), data)
            return
        if not draft.streaming:
            await self._out.start_stream(draft.reply_headers(drop))
        await self._out.send(data, last=True)

    async def _drop(self, drop: DropError) -> None:
        draft = self._draft
        error: HttpError | None = drop.error
        if drop.refused and not draft.streaming:
            error = self._parts.policy.answer(draft, drop)
        if error is None:
            self._hold_placeholder(drop, await self._model())
            await self._deliver(drop, placeholder=True)
        elif draft.streaming and drop.reason == "bad_output" and self._sender.finished:
            # The agent has its whole text, so it may go on; only the record is no sample.
            await self._deliver(drop, placeholder=False)
        else:
            await self._parts.recorder.record(draft, 200 if draft.streaming else error.status, drop)
            await self._fail(error, draft.reply_headers(drop))

    def _hold_placeholder(self, drop: DropError, model: Model) -> None:
        draft, counter, endpoint = self._draft, model.counter, self._draft.api.endpoint
        # With no tokenizer, 0 is the one id that every vocabulary has.
        filler, end = (counter.filler_id, counter.eos_id or 0) if counter else (0, 0)
        choices = request.choice_count(draft.body, endpoint)
        placeholder = placeholders.Placeholder(
            endpoint,
            draft.profile,
            draft.id,
            int(draft.started_at),
            draft.model or model.label,
            choices,
            *placeholders.ids(draft.profile, model.budget, filler, end),
            drop.reason,
            refusal.cause(drop.error.message),
        )
        reply = dumps(placeholder.reply())
        chunk, _ = replies.decode(reply)
        chunk.usage = None  # the record's prompt length stays that of the real prompt
        draft.capture = Capture(choices)
        draft.capture.add(chunk)
        self._sender.held, self._sender.writer = [reply], None
        if request.flag(draft.body, "stream"):
            self._sender.writer = writer = draft.api.stream(draft.request)
            *chunks, usage = map(dumps, placeholder.chunks())
            self._sender.held = [*map(writer.chunk, chunks), writer.usage(usage)]

    async def _fail(self, error: HttpError, headers: dict[str, str]) -> None:
        draft, writer = self._draft, self._sender.writer
        if draft.streaming and writer:
            await self._out.send(writer.error(error), last=True)
        else:
            retry = {"retry-after": error.retry_after} if error.retry_after else {}
            headers = {"x-request-id": draft.id} | headers | retry
            await self._out.reply(error.status, headers, draft.api.error(error))


def _too_long(fit: Fit, budget: Budget) -> HttpError:
    longest = max(fit.original)
    size = str(longest) if longest < UNBOUNDED else "too many"
    limit = budget.prompt_limit(1)
    flag = "--max-prompt-tokens" if limit == budget.prompt_cap else "--max-model-len"
    return HttpError(
        400,
        f"The prompt has {size} tokens, at most {limit} can be served, and no cut that --truncate "
        f"allows makes it fit. Raise {flag}, or shorten the prompt.",
    )
