"""The one table of episodes: the trainer opens, finishes and discards them, and calls find theirs.

The store is the truth. The table is bounded, a finish frees an episode, and a miss builds it again
from its records. Every question and every change goes through the writer's one queue, and the table
is updated as each job ends, so it follows the store in the store's own order.

Prompts and parsed histories are far larger than the rest of an episode, and can be read or parsed
again. So they are in a cache of their own, from which they may be evicted at any time.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache
from msgspec.structs import replace

from rollfit.core.record import Call, Opening, Progress, Rollout
from rollfit.gateway.episode import MOST_CALLS, Episode, Placement
from rollfit.gateway.record.recorder import Recorder
from rollfit.gateway.request.admission import NotOpenError
from rollfit.gateway.request.histories import ParsedHistory
from rollfit.gateway.stages import Arrival, CallState, Identity
from rollfit.store import lifecycle
from rollfit.store.delta import Texts
from rollfit.store.lifecycle import Discarded, Finished, Opened
from rollfit.store.tables import EpisodeKey, Tables

T = TypeVar("T")
_Name = tuple[str, str]  # the ids of a rollout and of its attempt, which is '' for none

_MOST_EPISODE_BYTES = 192 << 20
_MOST_CACHED_BYTES = 320 << 20
_ENTRY_BYTES = 400  # what a cache entry takes beside its texts


class _Stored(NamedTuple):
    key: EpisodeKey
    opened: Opened | None
    calls: list[Call] | None  # None where they were not read


class Episodes:
    def __init__(self, recorder: Recorder, *, require_open: bool) -> None:
        self._recorder = recorder
        self._require_open = require_open
        self._era = 0
        self._table: LRUCache[_Name, Episode] = LRUCache(_MOST_EPISODE_BYTES, lambda it: it.size)
        # An evicted episode is still found here while a call holds it, so it never exists twice.
        self._alive: WeakValueDictionary[_Name, Episode] = WeakValueDictionary()
        # A call's texts are under its id, and the latest history under its episode's key.
        self._cache: LRUCache[str | EpisodeKey, Texts | ParsedHistory]
        self._cache = LRUCache(_MOST_CACHED_BYTES, _weight)
        self._arrived: Counter[tuple[str | None, int]] = Counter()  # calls, by rollout and era

    async def restore(self) -> None:
        self._era = await self._recorder.query(lifecycle.present_era)

    # For the trainer

    async def open(self, opening: Opening) -> None:
        def begin(opened: Opened) -> None:
            key = EpisodeKey(opening.rollout_id, "", opened.era)
            self._adopt(self._era, _Stored(key, opened, []))

        name = (opening.rollout_id, "")
        is_running = (opening.rollout_id, self._era) in self._arrived
        job = partial(lifecycle.open_rollout, opening=opening, has_running_call=is_running)
        if episode := self._alive.get(name):
            episode.checked_in_era = -1  # so that a call that arrives now queues behind this job
        await self._in_store(job, begin)

    async def finish(self, rollout: Rollout, *, was_opened: bool, is_stranded: bool) -> Finished:
        """A rollout `is_stranded` if it has a call on a hung server. That counts as an outage."""
        job = partial(
            lifecycle.finish,
            rollout=rollout,
            must_be_open=was_opened or self._require_open,
            in_outage=is_stranded or self._recorder.is_in_outage,
        )
        return await self._in_store(job, partial(self._free, rollout.rollout_id))

    async def discard(self, run: str | None, from_step: int) -> Discarded:
        def begin_era(discarded: Discarded) -> None:
            self._era = discarded.era

        job = partial(lifecycle.discard, run=run, from_step=from_step)
        return await self._in_store(job, begin_era)

    async def progress(self, opened: Opened) -> Progress:
        episode = self._alive.get((opened.opening.rollout_id, ""))
        # In this order, since a call that is no longer running is in the store's queue.
        is_calling = episode is not None and episode.usage.is_calling
        recorded = await self._recorder.query(partial(lifecycle.progress, opened=opened))
        return replace(recorded, has_called=recorded.has_called or is_calling)

    # For calls

    @contextmanager
    def arriving(self, arrival: Arrival) -> Iterator[Arrival]:
        """Give the arrival the present era. Within the block, its rollout cannot be opened."""
        key = (arrival.identity.rollout_id, self._era)
        self._arrived[key] += 1
        try:
            yield replace(arrival, identity=replace(arrival.identity, era=self._era))
        finally:
            self._arrived[key] -= 1
            if not self._arrived[key]:
                del self._arrived[key]

    async def of_call(self, identity: Identity) -> Episode:
        """Raises NotOpenError if its rollout was not opened and has to be."""
        if identity.rollout_id is None:
            self._check_open(None)
            return Episode()
        name = (identity.rollout_id, identity.attempt_id or "")
        episode = self._alive.get(name)
        if episode and episode.checked_in_era == identity.era:
            return episode
        # The store need not read the calls of an episode that is in memory, so keep those alive.
        known = [self._alive.get(each) for each in (name, (identity.rollout_id, ""))]
        job = partial(
            _read,
            wanted=EpisodeKey(*name, identity.era),
            known=[each.key for each in known if each],
            require_open=self._require_open,
        )
        adopted: list[Episode] = []
        await self._in_store(job, lambda stored: adopted.append(self._adopt(identity.era, stored)))
        return adopted[0]

    async def opened(self, rollout_id: str | None) -> Opened | None:
        """A rollout's opening, for a request that gets no record. Raises NotOpenError."""
        opened = None
        if rollout_id is not None:
            episode = self._alive.get((rollout_id, ""))
            if episode and episode.checked_in_era == self._era:
                opened = episode.opened
            else:
                job = partial(lifecycle.find_opened, rollout_id=rollout_id)
                opened = await self._recorder.query(job)
        self._check_open(opened)
        return opened

    def history_of(self, episode: Episode) -> ParsedHistory | None:
        found = self._cache.get(episode.key) if episode.key else None
        return found if isinstance(found, ParsedHistory) else None

    def keep_history(self, episode: Episode, history: ParsedHistory) -> None:
        if episode.key and self._is_current(episode):
            self._keep(episode.key, history)

    async def texts_of(self, episode: Episode, position: int) -> Texts:
        """A call's prompt ids and request. If they are not at hand, the store is asked."""
        call_id, key = episode.calls[position].call_id, episode.key
        assert key
        found = self._cache.get(call_id)
        if isinstance(found, Texts):
            return found
        return await self._recorder.query(lambda tables: tables.texts(key, call_id))

    def place(self, call: CallState, record: Call, texts: Texts) -> Placement:
        """Add an ended call to its episode. Its record must go to the store before any other."""
        episode = call.episode
        if episode.key is None:
            return Placement()
        tips = {at: episode.calls[at].call_id for at in episode.tips}
        cached = {at: self._cache.get(call_id) for at, call_id in tips.items()}
        at_hand = {at: each for at, each in cached.items() if isinstance(each, Texts)}
        placement = episode.add(
            record,
            texts,
            expected=call.asked.parent if call.asked else None,
            at_hand=call.recalled | at_hand,
            extendable=call.extendable,
        )
        for replaced in tips.keys() - set(episode.tips):
            self._cache.pop(tips[replaced], None)
        if self._is_current(episode):
            if episode.tips and episode.calls[episode.tips[-1]].call_id == record.id:
                self._keep(record.id, texts)
            self._put(episode)
        return placement

    def _check_open(self, opened: Opened | None) -> None:
        if opened is None and self._require_open:
            raise NotOpenError

    def _adopt(self, era: int, stored: _Stored) -> Episode:
        """If two calls have asked the store at once, both get the same object."""
        episode = self._alive.get(stored.key[:2])
        if episode is None or episode.key != stored.key:
            episode = Episode(stored.key)
            for call in stored.calls or ():
                episode.restore(call)
        if opened := stored.opened:  # metadata can be large, and no call needs it
            episode.opened = opened._replace(opening=replace(opened.opening, metadata={}))
        episode.checked_in_era = era
        self._alive[stored.key[:2]] = episode
        self._put(episode)
        return episode

    def _put(self, episode: Episode) -> None:
        """Put it into the table. Do so again when it has grown, so that its new size counts."""
        assert episode.key
        try:
            self._table[episode.key[:2]] = episode
        except ValueError:  # larger than the whole table
            self._table.pop(episode.key[:2], None)

    def _is_current(self, episode: Episode) -> bool:
        """False once it has finished, or its id names another."""
        return episode.key is not None and self._alive.get(episode.key[:2]) is episode

    def _keep(self, key: str | EpisodeKey, value: Texts | ParsedHistory) -> None:
        with suppress(ValueError):  # larger than the whole cache
            self._cache[key] = value

    def _free(self, rollout_id: str, finished: Finished) -> None:
        name = (rollout_id, finished.attempt_id or "")
        episode = self._alive.pop(name, None)
        self._table.pop(name, None)
        if episode and episode.key:
            self._cache.pop(episode.key, None)
            for position in episode.tips:
                self._cache.pop(episode.calls[position].call_id, None)

    async def _in_store(self, job: Callable[[Tables], T], then: Callable[[T], object]) -> T:
        """`then` runs as soon as the job is committed, even if nobody waits for it any more."""

        def on_done(done: "asyncio.Future[T]") -> None:
            if not done.exception():
                then(done.result())

        written = self._recorder.submit(job)
        written.add_done_callback(on_done)
        return await asyncio.shield(written)


def _read(
    tables: Tables, wanted: EpisodeKey, known: Collection[EpisodeKey | None], require_open: bool
) -> _Stored:
    """Raises NotOpenError."""
    opened = lifecycle.find_opened(tables, wanted.rollout_id)
    if opened is None and require_open:
        raise NotOpenError
    # An opened rollout has no attempts, and stays in its own era through other runs' discards.
    key = EpisodeKey(wanted.rollout_id, "", opened.era) if opened else wanted
    if key in known or (opened and opened.is_finished):
        return _Stored(key, opened, None)
    return _Stored(key, opened, list(islice(tables.calls(key), MOST_CALLS)))


def _weight(value: Texts | ParsedHistory) -> int:
    if isinstance(value, ParsedHistory):
        return value.size
    return _ENTRY_BYTES + len(value.ids or b"") + len(value.request or b"")
