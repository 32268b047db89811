"""Commit a call's one record, derive the telemetry from it, and keep the store within its limit."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from rollfit.core.errors import StoreError
from rollfit.core.images import images_in
from rollfit.core.record import Call, Prefix
from rollfit.core.reply import Reply
from rollfit.core.request_text import images_taken_out, request_text
from rollfit.core.wire import compact_ids
from rollfit.gateway.episode import Placement
from rollfit.gateway.record.making import forwarded_tokens
from rollfit.gateway.record.media import Files
from rollfit.gateway.stages import CallState, digest_of_size
from rollfit.models.model import UNLISTED, Model
from rollfit.settings import Settings
from rollfit.store import lifecycle, retention
from rollfit.store.damage import DamageError
from rollfit.store.delta import Texts
from rollfit.store.reader import Reader
from rollfit.store.repair.causes import has_little_room
from rollfit.store.tables import NewCall, Tables
from rollfit.store.writer import Writer
from rollfit.telemetry.log import Warnings, logger, printable
from rollfit.telemetry.metrics import Metrics

T = TypeVar("T")
_LEAST_PROBE_BYTES = 256 << 10
_STANDSTILL_SECONDS = 15  # with no write; upkeep makes one every two seconds
_BYTES_PER_REPLY_TOKEN = 16  # its id, its logprob and its text


class Recorder:
    def __init__(self, settings: Settings, metrics: Metrics, warnings: Warnings) -> None:
        self._settings = settings
        self._metrics = metrics
        self._warnings = warnings
        self.writer = Writer(settings.store, self._alert)
        self.failure: str | None = None  # from a write that failed, until a probe succeeds
        self._wrote_at = time.monotonic()
        self._stood_still = False
        self._probe_bytes = _LEAST_PROBE_BYTES
        limit = settings.max_store_bytes
        self._retention = retention.Retention(limit) if limit else None
        self._tokenizers: set[tuple[str, str]] = set()  # those that the store has been told of

    @property
    def is_in_outage(self) -> bool:
        """Whether calls may have failed with no record, and the store has not been told yet."""
        is_standing = time.monotonic() - self._wrote_at > _STANDSTILL_SECONDS
        return bool(self.failure) or self._stood_still or is_standing

    def refuse_if_unwritable(self) -> None:
        """Raises StoreError, so that no reply is generated that could not be recorded."""
        if self.failure:
            self._metrics.store_errors.inc()  # the only trace of this call, which gets no record
            raise StoreError(self.failure)

    def texts_of(self, call: CallState, reply: Reply | None) -> Texts:
        """The two large values that the store keeps of a call."""
        ids = reply.prompt_ids if reply else None
        if ids and b" " in ids:
            ids = compact_ids(ids)
        if self._settings.store_text and call.received and call.received.document:
            return Texts(ids, request_text(call.received.document))
        return Texts(ids)

    def commit(
        self, call: CallState, record: Call, texts: Texts, placement: Placement
    ) -> "asyncio.Future[None]":
        """Await this before answering. The write goes ahead even if the caller is cancelled."""
        arrival = call.arrival
        new_call = NewCall(
            call=record,
            prompt_ids=texts.ids,
            request=texts.request,
            digest=call.received.digest if call.received else digest_of_size(arrival.declared_size),
            retry_count=arrival.retry_count,
            era=arrival.identity.era,
            ids_base=placement.ids_base,
            request_base=placement.request_base,
            files=_files(call, record, texts),
        )
        model = call.model
        label = model.label if model else UNLISTED
        tokenizer = self._new_tokenizer(model) if model else None

        def insert(tables: Tables) -> None:
            tables.insert(new_call)
            if tokenizer:
                tables.set_state(*tokenizer)

        written = self.writer.submit(insert, is_one_statement=tokenizer is None)
        prompts = list(forwarded_tokens(call))
        written.add_done_callback(
            partial(self._written, new_call, label, prompts, placement.prefix)
        )
        return asyncio.shield(written)

    def submit(self, job: Callable[[Tables], T]) -> "asyncio.Future[T]":
        """Any other job for the writer. Its future must not be cancelled."""
        return self._watched(self.writer.submit(job))

    async def write(self, job: Callable[[Tables], T]) -> T:
        return await asyncio.shield(self.submit(job))

    async def query(self, job: Callable[[Tables], T]) -> T:
        """A short read. It takes the writer's queue, so it sees every write that came before."""
        return await self.write(job)

    async def read(self, read: Callable[[Reader], T]) -> T:
        """A long read, on a thread. Damage that it meets is repaired, and then it runs again."""

        def with_reader() -> T:
            with Reader(self.writer.path, salvages=False) as reader:
                return read(reader)

        await asyncio.shield(self._watched(self.writer.look()))
        repairs = self.writer.repairs
        with suppress(DamageError):
            return await asyncio.to_thread(with_reader)
        await asyncio.shield(self._watched(self.writer.repair(repairs)))
        return await asyncio.to_thread(with_reader)

    async def maintain(self) -> None:
        """Apply the retention limit, and notice that the store fails or works again.

        Any job has the writer look at the files, so these also keep an idle store watched.
        """
        while self._retention:
            done = await self.write(partial(self._retention.prune, now=time.time()))
            self._report(done)
            if not done.has_more:
                break
        if self.failure or has_little_room(self.writer.path):
            await self._probe()
        if self._stood_still:
            await self.write(lifecycle.note_end_of_outage)
            self._stood_still = False
        self._metrics.store_bytes.set(await self.query(Tables.used_bytes))

    async def _probe(self) -> None:
        """Try a large write. Only that ends a failure, since a small record may fit a full disk."""
        await asyncio.shield(self._watched(self.writer.probe(self._probe_bytes)))
        if self.failure:
            await self.write(lifecycle.note_end_of_outage)
            logger.warning("The store can be written again, and calls are served.")
        self.failure = None
        self._probe_bytes = _LEAST_PROBE_BYTES

    def _new_tokenizer(self, model: Model) -> tuple[str, str] | None:
        """A name and a value of the store's state, for the commands that show ids as text."""
        source = self._settings.tokenizer or model.card.tokenizer
        name = model.card.base_model or ""
        if not source or (name, source) in self._tokenizers:
            return None
        self._tokenizers.add((name, source))
        if Path(source).is_dir():
            source = str(Path(source).resolve())
        return f"tokenizer:{name}", source

    def _report(self, done: retention.Pass) -> None:
        for state, calls in done.removed.items():
            self._metrics.store_removed.labels(state).inc(calls)
        if calls := done.removed["unfinished"]:
            message = f"--max-store-bytes removed {calls} calls of rollouts that never finished"
            self._warnings.warn("abandoned", f"{message} and were idle for over a day.")
        if done.is_over_limit and not done.has_more:
            self._warnings.warn(
                "over_limit",
                "The store is over --max-store-bytes, and nothing more may go: a rollout stays for "
                "an hour after its finish, or a day after its last call. Raise the limit.",
            )

    def _written(
        self,
        new: NewCall,
        label: str,
        prompts: list[int],
        prefix: Prefix | None,
        written: "asyncio.Future[None]",
    ) -> None:
        error = written.exception()
        if error is None:
            self._metrics.observe(new.call, label, prompts, prefix)
            self._warnings.observe(new.call)
        elif isinstance(error, StoreError):
            self._tokenizers.clear()  # the lost write may have held a tokenizer's name
            self._probe_bytes = max(self._probe_bytes, _most_bytes(new))
            self._failed(error)
        else:  # it is this record that cannot be stored, so other calls go on
            self._metrics.store_errors.inc()

    def _watched(self, written: "asyncio.Future[T]") -> "asyncio.Future[T]":
        written.add_done_callback(self._notice_failure)
        return written

    def _notice_failure(self, written: "asyncio.Future[T]") -> None:
        now = time.monotonic()
        self._stood_still |= now - self._wrote_at > _STANDSTILL_SECONDS
        self._wrote_at = now
        if isinstance(error := written.exception(), StoreError):
            self._failed(error)

    def _failed(self, error: StoreError) -> None:
        self.failure = str(error)
        self._metrics.store_errors.inc()
        self._warnings.warn(self.failure, f"{error} Calls fail until then.", logging.ERROR)

    def _alert(self, message: str) -> None:
        self._metrics.store_errors.inc()
        logger.error(printable(message))


def _files(call: CallState, record: Call, texts: Texts) -> Mapping[str, bytes]:
    """What its rows need, and the images that its text names. No rollout, no row."""
    images = []
    if call.send and record.rollout_id is not None and record.images:
        images += images_in(call.send.prepared.fit.body.get("messages"))
    if texts.request and call.received and call.received.document:
        images += images_taken_out(call.received.document)
    routes = call.send.routes if call.send and not record.is_drop else []
    return Files(images, {each.routes.file: each.file for each in routes if each})


def _most_bytes(new: NewCall) -> int:
    reply = new.call.reply_tokens * _BYTES_PER_REPLY_TOKEN
    files = sum(map(len, new.files.values()))
    return len(new.prompt_ids or b"") + len(new.request or b"") + reply + files
