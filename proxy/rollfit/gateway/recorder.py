"""Commit a call's one record, derive the telemetry from it, and keep the store within its limit."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from rollfit.core.errors import StoreError
from rollfit.core.record import Call
from rollfit.core.reply import Reply
from rollfit.core.wire import Json, dumps
from rollfit.gateway.asking import digest_of_size
from rollfit.gateway.models import UNLISTED
from rollfit.gateway.record import forwarded_tokens
from rollfit.gateway.stages import Progress
from rollfit.settings import Settings
from rollfit.store import retention
from rollfit.store.tables import NewCall, Tables
from rollfit.store.writer import Writer
from rollfit.telemetry.log import Warnings
from rollfit.telemetry.metrics import Metrics

T = TypeVar("T")


class Recorder:
    def __init__(self, settings: Settings, metrics: Metrics, warnings: Warnings) -> None:
        self._settings = settings
        self._metrics = metrics
        self._warnings = warnings
        self.writer = Writer(settings.store)
        self.failure: str | None = None  # of the latest write
        self._prune_again = 0.0

    def refuse_if_unwritable(self) -> None:
        """Raises StoreError, so that no reply is generated that could not be recorded."""
        if self.failure:
            raise StoreError(self.failure)

    def commit(self, call: Call, progress: Progress, reply: Reply | None) -> "asyncio.Future[None]":
        """Await this before answering. The write goes ahead even if the caller is cancelled."""
        digest = digest_of_size(progress.arrival.declared_size)
        request_text = None
        if received := progress.received:
            digest = received.digest
            if self._settings.store_text and received.document:
                request_text = _request_text(received.document)
        prompt_ids = reply.prompt_ids if reply else None
        arrival = progress.arrival
        new_call = NewCall(
            call, prompt_ids, request_text, digest, arrival.retry_count, arrival.identity.era
        )
        written = self.writer.submit(lambda tables: tables.insert(new_call))
        label = progress.model.label if progress.model else UNLISTED
        prompts = list(forwarded_tokens(progress))
        written.add_done_callback(partial(self._written, call, label, prompts))
        return asyncio.shield(written)

    def submit(self, job: Callable[[Tables], T]) -> "asyncio.Future[T]":
        """Any other job for the writer. Its future must not be cancelled."""
        written = self.writer.submit(job)
        written.add_done_callback(self._notice_failure)
        return written

    async def write(self, job: Callable[[Tables], T]) -> T:
        return await asyncio.shield(self.submit(job))

    async def maintain(self) -> None:
        """Notice that a failed store has room again, and apply the retention limit."""
        limit = self._settings.max_store_bytes
        after = 0
        while limit and time.monotonic() >= self._prune_again:
            job = partial(retention.prune, limit=limit, now=time.time(), after=after)
            done = await self.write(job)
            self._report(done)
            if done.resume_after is None:
                if done.over_limit:  # that search has read every row, so the next waits a while
                    self._prune_again = time.monotonic() + 60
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

    def _notice_failure(self, written: "asyncio.Future[T]") -> None:
        if isinstance(error := written.exception(), StoreError):
            self._failed(error)

    def _failed(self, error: BaseException) -> None:
        self.failure = str(error)
        self._metrics.store_errors.inc()
        self._warnings.warn("store", f"{error} Calls fail until then.", logging.ERROR)


def _request_text(document: Json) -> bytes:
    """The request with its history last, so that the next turn's begins with the same bytes."""
    history = ("messages", "input", "prompt")
    fields = sorted(document.items(), key=lambda item: item[0] in history)
    return dumps(dict(fields), valid_unicode=True)
