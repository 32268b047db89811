"""Give the fitting rules their counts: from the local tokenizer, else from the server."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from msgspec import structs

from rollfit.core.drop import DropError, failure
from rollfit.core.images import images_in
from rollfit.core.record import CountedBy
from rollfit.core.wire import Json
from rollfit.engines.base import CannotCountError
from rollfit.engines.routes import given
from rollfit.fitting import fit as rules
from rollfit.fitting.budget import Budget
from rollfit.fitting.counts import TOO_MANY, Count, about, exact
from rollfit.fitting.extension import costs_only_old_history, roomy_cap
from rollfit.fitting.fit import Fit, Fitted, Fitting, Truncate
from rollfit.gateway.fit import adapting
from rollfit.gateway.heavy import in_thread_if_heavy
from rollfit.gateway.stages import Asked, Counted, Prepared
from rollfit.models.counting import count_by_replica, count_locally, measure_images, measure_of
from rollfit.models.model import Model
from rollfit.models.vision import ImageTokens
from rollfit.telemetry.log import Warnings
from rollfit.upstream.answers import UpstreamError
from rollfit.upstream.client import Upstream
from rollfit.upstream.replicas import choose


class _NoFirstCountError(Exception):
    """The server failed before anything was known, so the call itself can find the fault."""


class Fitter:
    def __init__(self, upstream: Upstream, truncate: Truncate | None, warnings: Warnings) -> None:
        self._upstream = upstream
        self._truncate = truncate
        self._warnings = warnings

    async def fit(self, asked: Asked, model: Model, *, prefer_server: bool = False) -> Prepared:
        """With no count from anyone, no prompt is cut for its length. Raises DropError."""
        ways = [self._fit_locally, self._fit_by_server]
        if prefer_server or model.prefer_server:
            ways.reverse()
        if model.engine.makes_own_prompt(asked.request.body):
            ways = []
        images = await self._measure_images(asked, model) if ways else ImageTokens()
        server_fault = None
        for way in ways:
            try:
                for version in adapting.versions(asked):
                    if prepared := await way(version, model, images):
                        return prepared
            except _NoFirstCountError:
                continue
            except UpstreamError as error:
                server_fault = error
        if server_fault:  # in the middle of a fit, so an overflow would blame the agent for it
            raise DropError(failure("upstream_error", str(server_fault)))
        body, form, budget = asked.request.body, asked.request.form, _budget(asked, model)
        fit = rules.fit_uncounted(body, form, budget, self._truncate_for(asked), asked.task)
        return _prepared(asked, model, fit, None, images)

    async def refit(self, asked: Asked, model: Model) -> Prepared:
        """After an overflow, count on the server. The numbers in its error are no guide."""
        prepared = await self.fit(asked, model, prefer_server=True)
        fit = prepared.fit
        is_blind = prepared.counted_by is None or model.budget.window is None
        if not (is_blind and isinstance(fit, Fitted) and fit.limit.tokens):
            return prepared
        # The limit alone may be at fault. With none, the reply gets the room that is left, which
        # is then less than was asked for.
        body = model.engine.without_limit(asked.request.with_body(fit.body))
        if body is None:
            return prepared
        fit = replace(fit, body=body, limit=replace(fit.limit, tokens=None))
        if fit.outcome == "passed":
            fit = replace(fit, outcome="clamped")
        return structs.replace(prepared, fit=fit)

    async def with_room(self, asked: Asked, usual: Prepared, new_messages: int) -> Prepared:
        """The usual fit of a chat, or a deeper cut that more turns can extend."""
        cap = roomy_cap(usual.budget, usual.fit)
        measure = measure_of(usual.model)
        if cap is None or measure is None or self._truncate == "off":
            return usual
        assert isinstance(usual.fit, Fitted)
        budget = replace(usual.budget, prompt_cap=cap)
        body = asked.request.body
        fitting = rules.fit(body, "chat", budget, "history", measure, task=asked.task)
        count = partial(count_locally, usual.model, "chat", usual.images)
        fit = await in_thread_if_heavy(asked.received.weight, rules.run, fitting, count)
        if not costs_only_old_history(fit, usual.fit, new_messages):
            return usual
        return structs.replace(usual, fit=fit)

    async def count(self, asked: Asked, model: Model) -> int | None:
        """The prompt as it would be served, uncut. One far over the window gets an estimate."""
        images = await self._measure_images(asked, model)
        for version in adapting.versions(asked):
            if count := about(await self._count(version, model, images)):
                return count
        return None

    async def _measure_images(self, asked: Asked, model: Model) -> ImageTokens:
        async def count_probe(probe: Json) -> int | None:
            body = given(asked.request.body, ("model",)) | probe
            try:
                return exact(await _count_on_server(self._upstream, asked, model, body))
            except UpstreamError:
                return None

        return await measure_images(model, asked.request.body, count_probe)

    async def _count(self, asked: Asked, model: Model, images: ImageTokens) -> Count | None:
        form, body = asked.request.form, asked.request.body
        size = asked.received.weight
        local = await in_thread_if_heavy(size, count_locally, model, form, images, body)
        if local is None or model.prefer_server:
            with suppress(UpstreamError):
                count = await _count_on_server(self._upstream, asked, model, body)
                if isinstance(count, int):
                    return count
        return local

    async def _fit_locally(
        self, asked: Asked, model: Model, images: ImageTokens
    ) -> Prepared | None:
        count = partial(count_locally, model, asked.request.form, images)
        fitting = self._fitting(asked, model, images)
        fit = await in_thread_if_heavy(asked.received.weight, rules.run, fitting, count)
        return _if_counted(_prepared(asked, model, fit, "local", images))

    async def _fit_by_server(
        self, asked: Asked, model: Model, images: ImageTokens
    ) -> Prepared | None:
        fitting = self._fitting(asked, model, images)
        max_images = _budget(asked, model).max_images
        step = partial(in_thread_if_heavy, asked.received.weight, rules.step, fitting)
        wanted = await step(None)
        is_first = True
        while isinstance(wanted, dict):
            if max_images and len(images_in(wanted.get("messages"))) > max_images:
                wanted = await step(TOO_MANY)  # the server might refuse even to count it
                continue
            try:
                count = await _count_on_server(self._upstream, asked, model, wanted)
            except UpstreamError:
                if is_first:
                    raise _NoFirstCountError from None
                raise
            is_first = False
            wanted = await step(count)
        return _if_counted(_prepared(asked, model, wanted, "server", images))

    def _truncate_for(self, asked: Asked) -> Truncate:
        if asked.arrival.identity.mode == "judge":
            return "off"  # its verdict on half a transcript would pass for a whole one
        if self._truncate is None:
            return "history" if asked.arrival.profile.trains_cut_tasks else "all"
        return self._truncate

    def _fitting(self, asked: Asked, model: Model, images: ImageTokens) -> Fitting:
        budget = _budget(asked, model)
        measure = measure_of(model)
        if measure is None and budget.observation_cap:
            message = "With no tokenizer, --max-observation-tokens is estimated from characters."
            self._warnings.once("observations", f"{message} Give --tokenizer to make it exact.")
        return rules.fit(
            asked.request.body,
            asked.request.form,
            budget,
            self._truncate_for(asked),
            measure,
            server_keeps=model.engine.prompt_tokens_kept(asked.request.body),
            task=asked.task,
            measure_image=images.of,
        )


def _budget(asked: Asked, model: Model) -> Budget:
    return model.budget_for(asked.arrival.identity.mode)


def _prepared(
    asked: Asked, model: Model, fit: Fit, counted_by: CountedBy | None, images: ImageTokens
) -> Prepared:
    return Counted(model, _budget(asked, model), fit, counted_by, asked.adaptations, images=images)


def _if_counted(prepared: Prepared) -> Prepared | None:
    if isinstance(prepared.fit, Fitted) and prepared.fit.counts is None:
        return None
    return prepared


async def _count_on_server(
    upstream: Upstream, asked: Asked, model: Model, body: Json
) -> Count | None:
    """None if the server will not count this. Raises UpstreamError if it fails."""
    replicas = [replica for replica in model.replicas if replica.counts]
    if not replicas:
        return None
    arrival = asked.arrival
    post = model.engine.encode_count(asked.request.with_body(body), arrival.headers)
    while replicas:
        replica = choose(replicas, arrival.identity.rollout_id)
        replicas.remove(replica)
        try:
            return await count_by_replica(upstream, replica, model.engine, post)
        except CannotCountError:
            continue
        except UpstreamError:
            # While the replica seems well, the request may be the cause, and would fail anywhere.
            if not replicas or (replica.up and replica.counts):
                raise
    return None
