"""Opened rollouts: the trainer opens, finishes and discards them, and each call is held to them.

The store is the truth. Memory has a bounded copy of what calls need, and a miss asks the store.
Every question and every change goes through the writer's one queue, and memory is updated as each
job ends, so it follows the store in the store's own order.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from cachetools import LRUCache
from msgspec.structs import replace

from rollfit.core.errors import HttpError
from rollfit.core.record import Opening, Rollout
from rollfit.core.wire import Json, dumps
from rollfit.gateway.recorder import Recorder
from rollfit.gateway.stages import Arrival, Identity
from rollfit.settings import Settings
from rollfit.store import lifecycle
from rollfit.store.lifecycle import Discarded, Finished, Opened
from rollfit.store.tables import Tables

T = TypeVar("T")
_MOST_REMEMBERED = 32_768


class NotOpenError(HttpError):
    def __init__(self) -> None:
        message = (
            "This gateway serves only rollouts that the trainer has opened (--require-open). "
            "Use the base URL of an opened rollout."
        )
        super().__init__(403, message, code="rollout_not_open")


class Rollouts:
    def __init__(self, settings: Settings, recorder: Recorder) -> None:
        self._settings = settings
        self._recorder = recorder
        self._era = 0
        self._known: LRUCache[str, Opened | None] = LRUCache(_MOST_REMEMBERED)  # None: not opened
        self._running: Counter[tuple[str | None, int]] = Counter()  # calls, by rollout and era

    async def restore(self) -> None:
        self._era = await self._recorder.write(lifecycle.present_era)

    # For the trainer

    async def open(self, opening: Opening) -> None:
        rollout_id = opening.rollout_id
        is_running = (rollout_id, self._era) in self._running
        job = partial(lifecycle.open_rollout, opening=opening, has_running_call=is_running)
        self._known.pop(rollout_id, None)  # so that a call that arrives now queues behind this
        await self._in_store(job, partial(self._remember, rollout_id))

    async def finish(
        self, rollout: Rollout, *, was_opened: bool, is_stranded: bool = False
    ) -> Finished:
        """`is_stranded`: it has a call on a server that has hung, which counts as an outage."""
        must_be_open = was_opened or self._settings.require_open
        job = partial(
            lifecycle.finish,
            rollout=rollout,
            must_be_open=must_be_open,
            in_outage=is_stranded or self._recorder.is_in_outage,
        )
        return await self._in_store(job, lambda _: self._known.pop(rollout.rollout_id, None))

    async def discard(self, run: str | None, from_step: int) -> Discarded:
        job = partial(lifecycle.discard, run=run, from_step=from_step)
        return await self._in_store(job, self._begin_era)

    # For calls

    @contextmanager
    def running(self, arrival: Arrival) -> Iterator[Arrival]:
        """Gives the arrival its era. Within the block its id is in use, though it has no record."""
        key = (arrival.identity.rollout_id, self._era)
        self._running[key] += 1
        try:
            yield replace(arrival, identity=replace(arrival.identity, era=self._era))
        finally:
            self._running[key] -= 1
            if not self._running[key]:
                del self._running[key]

    async def admit(self, arrival: Arrival) -> tuple[Arrival, HttpError | None]:
        """The arrival as the trainer has decided it, and any reason not to serve it.

        Even a call that is not served is recorded as its rollout's. Raises NotOpenError.
        """
        opened = await self.find(arrival.identity.rollout_id)
        pin = model = objection = None
        if opened:
            objection = _objection(arrival, opened)
            mode = "judge" if arrival.identity.mode == "judge" else opened.opening.mode
            identity = Identity(opened.opening.rollout_id, None, mode, opened.era)
            arrival = replace(arrival, identity=identity, opening=opened.opening)
            pin = opened.opening.sampling
            model = opened.opening.model
        if arrival.identity.mode == "judge":
            return arrival, objection
        if pin is None and arrival.identity.mode == "train":
            pin = self._settings.sampling
        if pin and "seed" in pin and arrival.identity.rollout_id:
            pin = _with_own_seed(pin, arrival.identity)
        return replace(arrival, pin=pin, opened_model=model), objection

    async def find(self, rollout_id: str | None) -> Opened | None:
        """Raises NotOpenError if it was not opened and has to be."""
        if rollout_id is None:
            opened = None
        elif rollout_id in self._known:
            opened = self._known[rollout_id]
        else:
            job = partial(lifecycle.find_opened, rollout_id=rollout_id)
            opened = await self._in_store(job, partial(self._remember, rollout_id))
        if opened is None and self._settings.require_open:
            raise NotOpenError
        return opened

    async def _in_store(self, job: Callable[[Tables], T], then: Callable[[T], object]) -> T:
        """`then` runs as soon as the job is committed, even if nobody waits for it any more."""

        def on_done(done: "asyncio.Future[T]") -> None:
            if not done.exception():
                then(done.result())

        written = self._recorder.submit(job)
        written.add_done_callback(on_done)
        return await asyncio.shield(written)

    def _remember(self, rollout_id: str, opened: Opened | None) -> None:
        if opened:  # metadata can be large, and no call needs it
            opened = opened._replace(opening=replace(opened.opening, metadata={}))
        self._known[rollout_id] = opened

    def _begin_era(self, discarded: Discarded) -> None:
        self._era = discarded.era
        self._known.clear()


def _with_own_seed(pin: Json, identity: Identity) -> Json:
    """With one seed, all the rollouts of a group would be the same."""
    name = dumps([pin["seed"], identity.rollout_id, identity.attempt_id])
    digest = hashlib.blake2b(name, digest_size=4).digest()
    return pin | {"seed": int.from_bytes(digest) >> 1}  # every server takes 31 bits


def _objection(arrival: Arrival, opened: Opened) -> HttpError | None:
    opening = opened.opening
    if opened.is_finished:
        message = "This rollout has finished, and takes no more calls. Stop its agent."
        return HttpError(409, message, code="rollout_finished")
    if any(mode != opening.mode for mode in arrival.claims.modes):
        return _contradiction(
            f"This rollout was opened as `{opening.mode}`, and a call cannot change that. Leave "
            "out X-Rollout-Mode and /val. A judge has a base URL of its own, /rollouts/ID/judge/v1."
        )
    if arrival.identity.attempt_id is not None:
        return _contradiction(
            "An opened rollout has no attempts. Leave out X-Attempt-Id and /attempts, and open "
            "each try as a rollout of its own."
        )
    if arrival.claims.rollout_id not in (None, opening.rollout_id):
        return _contradiction("X-Rollout-Id names another rollout than the path. Leave it out.")
    return None


def _contradiction(message: str) -> HttpError:
    return HttpError(400, message, code="contradicts_rollout")
