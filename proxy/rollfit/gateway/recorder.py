"""Commit a call's one record, derive the telemetry from it, and keep the store within its limit."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from rollfit.core.errors import StoreError
from rollfit.core.record import Call
from rollfit.core.wire import dumps
from rollfit.gateway.draft import Draft, DropError
from rollfit.settings import Settings
from rollfit.store import retention
from rollfit.store.tables import NewCall, Tables
from rollfit.store.writer import Writer
from rollfit.telemetry.log import Warnings
from rollfit.telemetry.metrics import Metrics

T = TypeVar("T")


class Recorder:
    def __init__(self, settings: Settings, metrics: Metrics, warnings: Warnings) -> None:
        self._settings, self._metrics, self._warnings = settings, metrics, warnings
        self.writer = Writer(settings.store)
        self.failure: str | None = None  # of the latest write
        self._prune_again = 0.0

    def record(
        self, draft: Draft, status: int, drop: DropError | None = None, *, placeholder: bool = False
    ) -> "asyncio.Future[None]":
        """Await this before answering. The write goes ahead even if the caller is cancelled."""
        draft.call = call = draft.record(status, drop, placeholder=placeholder)
        entry = NewCall(
            call,
            draft.capture.prompt_ids if draft.capture else None,
            _request_text(draft) if self._settings.store_text and draft.request else None,
            draft.digest,
            draft.retry_count,
        )
        written = self.writer.submit(lambda tables: tables.insert(entry))
        written.add_done_callback(partial(self._written, call, draft.model_label, draft.forwarded))
        return asyncio.shield(written)

    async def write(self, job: Callable[[Tables], T]) -> T:
        try:
            return await self.writer.submit(job)
        except StoreError as error:
            self._failed(error)
            raise

    async def maintain(self) -> None:
        """Notice that a failed store has room again, and apply the retention limit."""
        limit, after = self._settings.max_store_bytes, 0
        while limit and time.monotonic() >= self._prune_again:
            job = partial(retention.prune, limit=limit, now=time.time(), after=after)
            done = await self.write(job)
            self._report(done)
            if done.resume_after is None:
                # A search that ends over the limit has read every row, so it waits a while.
                self._prune_again = time.monotonic() + 60 * done.over_limit
                break
            after = done.resume_after
        if self.failure:
            await self.write(lambda tables: tables.set_state("probe", time.time()))
            self.failure = None
        self._metrics.store_bytes.set(await self.write(Tables.used_bytes))

    def _report(self, done: retention.Pass) -> None:
        for state, calls in done.removed.items():
            self._metrics.store_removed.labels(state).inc(calls)
        if calls := done.removed["unfinished"]:
            message = f"--max-store-bytes removed {calls} calls of rollouts that never finished"
            self._warnings.warn("abandoned", f"{message} and were idle for over a day.")
        if done.over_limit and done.resume_after is None:
            self._warnings.warn(
                "over_limit",
                "The store is over --max-store-bytes, and nothing more may go: a rollout stays for "
                "an hour after its finish, or a day after its last call. Raise the limit.",
            )

    def _written(
        self, call: Call, label: str, prompts: list[int], written: "asyncio.Future[None]"
    ) -> None:
        if error := written.exception():
            self._failed(error)
            return
        self.failure = None
        self._metrics.observe(call, label, prompts)
        self._warnings.observe(call)

    def _failed(self, error: BaseException) -> None:
        self.failure = str(error)
        self._metrics.store_errors.inc()
        self._warnings.warn("store", f"{error} Calls fail until then.", logging.ERROR)


def _request_text(draft: Draft) -> bytes:
    """The request with its history last, so that the next turn's begins with the same bytes."""
    history = ("messages", "input", "prompt")
    fields = sorted(draft.request.items(), key=lambda item: item[0] in history)
    return dumps(dict(fields), valid_unicode=True)
