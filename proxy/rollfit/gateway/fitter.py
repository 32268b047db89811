"""Give the fitting rules their counts: from the local tokenizer, else from the server."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from rollfit.core.errors import UncountableError
from rollfit.core.wire import Json
from rollfit.engines.vllm.mismatch import probable_cause
from rollfit.engines.vllm.tokenize import tokenize_body
from rollfit.fitting import fit as rules
from rollfit.fitting.budget import UNBOUNDED
from rollfit.fitting.fit import Fit, Fitting, Truncate
from rollfit.gateway.draft import Draft
from rollfit.gateway.models import Model
from rollfit.gateway.sender import failure
from rollfit.prompts.local import LocalCounter
from rollfit.telemetry.log import Warnings
from rollfit.upstream import tokenize
from rollfit.upstream.client import ConnectionLostError, Upstream

T = TypeVar("T")
_HEAVY_BYTES = 256 << 10


async def work(draft: Draft, job: Callable[..., T], *arguments: Any) -> T:
    """Work on a large body runs in a thread, so that it does not stall other calls."""
    if draft.size > _HEAVY_BYTES:
        return await asyncio.to_thread(job, *arguments)
    return job(*arguments)


class Fitter:
    def __init__(self, upstream: Upstream, truncate: Truncate, warnings: Warnings) -> None:
        self._upstream, self._truncate, self._warnings = upstream, truncate, warnings

    async def fit(self, draft: Draft, model: Model, *, prefer_server: bool = False) -> Fit:
        """Sets `draft.counted_by`. With no count from anyone, only the response cap applies."""
        counter, lost = model.counter, None
        order = ("server", "local") if prefer_server or model.prefer_server else ("local", "server")
        for who in order:
            if who == "local":
                count = _local_count(counter, draft)
                fit = await work(draft, rules.run, self._fitting(draft, model), count)
            else:
                try:
                    fit = await self._fit_by_server(draft, model)
                except ConnectionLostError as error:
                    lost = error
                    continue
            if fit.original:
                draft.counted_by = "local" if who == "local" else "server"
                return fit
        if lost:  # in the middle of a fit, so a drop would blame the agent for upstream's fault
            raise failure("upstream_error", str(lost))
        draft.counted_by = None
        return fit

    async def count(self, draft: Draft, model: Model) -> int | None:
        """The prompt as asked, uncut."""
        local = await work(draft, _local_count(model.counter, draft), draft.body)
        if local is not None and not model.prefer_server:
            return local
        count = await self._ask_server(draft, model, draft.body)
        return count if count is not None and count < UNBOUNDED else local

    def check(self, draft: Draft, model: Model, ours: int, theirs: int) -> None:
        """Compare a count with the server's, and stop trusting the tokenizer if they differ."""
        if ours == theirs:
            return
        draft.notes.add("count_mismatch")
        if model.server_counts and not model.prefer_server:
            then = "From now on the server's /tokenize counts for this model, if it has one."
        else:
            then = "Prompts close to the limit may be dropped."
        model.prefer_server = True
        self._warnings.once(
            ("count_mismatch", model.label),
            f"Count mismatch on {model.label}: rollfit counted {ours} prompt tokens and the server "
            f"{theirs}. {probable_cause(draft.body, ours, theirs)} {then}",
        )

    def _fitting(self, draft: Draft, model: Model) -> Fitting:
        measure = model.counter.count_text if model.counter else None
        if not measure and model.budget.observation_cap:
            message = "With no tokenizer, --max-observation-tokens is estimated from characters."
            self._warnings.once("observations", f"{message} Give --tokenizer to make it exact.")
        return rules.fit(draft.body, draft.api.endpoint, model.budget, self._truncate, measure)

    async def _fit_by_server(self, draft: Draft, model: Model) -> Fit:
        fitting, count, counts = self._fitting(draft, model), None, 0
        while not isinstance(step := await work(draft, rules.step, fitting, count), Fit):
            count = await self._ask_server(draft, model, step, needed=counts > 0)
            counts += 1
        return step

    async def _ask_server(
        self, draft: Draft, model: Model, candidate: Json, *, needed: bool = False
    ) -> int | None:
        if not model.server_counts:
            return None
        body = tokenize_body(candidate, draft.api.endpoint, model.version)
        try:
            return await tokenize.count(self._upstream, body, draft.headers, draft.rollout_id)
        except tokenize.NoTokenizeRouteError:
            model.server_counts = False
        except ConnectionLostError:
            if needed:
                raise
        return None


def _local_count(counter: LocalCounter | None, draft: Draft) -> Callable[[Json], int | None]:
    def count(body: Json) -> int | None:
        with suppress(UncountableError):
            if counter and draft.api.endpoint == "chat":
                return counter.count_chat(body)
            if counter:
                return counter.count_prompt(body["prompt"], body)
        return None

    return count
