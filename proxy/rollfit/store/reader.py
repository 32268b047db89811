"""Read a store, whether or not a gateway is writing to it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple

import msgspec
import zstandard
from cachetools import LRUCache
from msgspec.structs import replace

from rollfit.core.media import PackedMedia
from rollfit.core.packed import PackedCall, PackedRollout, all_files_of, files_named, pack_call
from rollfit.core.record import Call, Rollout
from rollfit.core.step import Soundness
from rollfit.core.wire import loads
from rollfit.store import delta, files, schema, steps
from rollfit.store.damage import DamageError, LostError
from rollfit.store.media import StoredMedia
from rollfit.store.packing import Prompts, StoredPrompt
from rollfit.store.rows import (
    CallRow,
    Codec,
    RolloutRow,
    mode_of,
    select_calls,
    select_rollout,
)
from rollfit.store.schema import ERA
from rollfit.store.snapshots import SnapshotReader, ascending, page_of_calls, page_of_rollouts
from rollfit.store.tables import OF_EPISODE, EpisodeKey

_CACHE_BYTES = 64 << 20
# A call from before a discard stays only with a rollout that the discard spared.
_IS_DISCARDED = f"""CASE WHEN rollout_id ISNULL OR era = {ERA} THEN 0 ELSE
    NOT EXISTS (SELECT 1 FROM openings WHERE rollout_id = calls.rollout_id AND era = calls.era)
    AND NOT EXISTS (
        SELECT 1 FROM rollouts WHERE rollout_id = calls.rollout_id AND discarded_at ISNULL
            AND calls.attempt_id IN ('', attempt_id) AND era <= calls.era) END"""


class _AnyRun(Enum):
    ANY_RUN = "any run"


ANY_RUN: Final = _AnyRun.ANY_RUN
Run = str | _AnyRun | None


class Part(NamedTuple):
    """A finished rollout, with all its calls or a stretch of them."""

    cursor: int
    packed: PackedRollout
    next_call: int  # the position of the call that follows, or 0 if none does


class Reader(SnapshotReader):
    """Damage to the file costs only the damaged records, which `losses` names."""

    _checks_files = True  # a garbled one is then known before any row is made of its turns

    def __init__(self, path: str | Path, *, salvages: bool = True) -> None:
        super().__init__(path, salvages=salvages)
        self._decompress = zstandard.ZstdDecompressor().decompress
        self._codec = Codec()
        self._values: LRUCache[tuple[str, int], bytes] = LRUCache(_CACHE_BYTES, _weight)
        self._latest: CallRow | None = None  # each of a call's three parts asks for its row
        self._media = StoredMedia(self._packed_media)
        self._whole_files: set[str] = set()  # those that were checked

    def calls(
        self, rollout_id: str | None = None, after: int = 0, ids: bool = True
    ) -> Iterator[tuple[int, Call]]:
        """Each call with its cursor, oldest first. `ids=False` skips prompt ids and requests."""
        listing = partial(page_of_calls, rollout_id=rollout_id)
        return self._each(listing, after, lambda seq: self._call(seq, ids))

    def whole_call(self, cursor: int) -> Call | None:
        """One that `calls` has listed, with its prompt ids and its request. None if it is lost."""
        return self._read(lambda: self._call(cursor, ids=True))

    def rollouts(
        self,
        step: int | None = None,
        after: int = 0,
        *,
        run: Run = ANY_RUN,
        ids: bool = True,
        discarded: bool = False,
        only_validation: bool = False,
        for_training: bool = False,
    ) -> Iterator[tuple[int, Rollout]]:
        """Each finished rollout with its cursor, in the order in which they finished.

        `run=None` takes those that have no run. `discarded=True` takes the discarded too. One
        that lacks a call has the others, unless it is `for_training`: see `_withheld`.
        """

        def read(seq: int) -> Rollout | None:
            row = self._wanted(seq, step, run, discarded)
            if row is None or (only_validation and not self._is_validation(row)):
                return None
            return self._rollout(seq, row, ids, for_training)

        return self._each(partial(page_of_rollouts, step=step), after, read)

    def packed(
        self,
        step: int | None = None,
        after: int = 0,
        *,
        run: Run = ANY_RUN,
        rollout_ids: Sequence[str] = (),
        from_call: int = 0,
        most_bytes: float = math.inf,
    ) -> Iterator[Part]:
        """As `rollouts` for training, in time and memory that grow with what each turn adds.

        A rollout stops after the call with which it reaches `most_bytes`, and is then the last.
        `from_call` is the position at which the first one goes on. Given `rollout_ids`, only those
        are read.
        """

        def read(seq: int) -> Part | None:
            row = self._wanted(seq, step, run)
            return row and self._part(seq, row, from_call, most_bytes)

        listing = partial(page_of_rollouts, step=step, rollout_ids=rollout_ids)
        for _, part in self._each(listing, after, read):
            yield part
            if part.next_call:
                return
            from_call = 0

    def file(self, name: str) -> bytes | None:
        """The bytes with this SHA-256. None if the store lacks them."""
        return self._read(lambda: self._file(name))

    def runs(self, step: int | None = None) -> list[str]:
        """The names of the runs that have finished rollouts, in `step` or in any."""
        query = """
            SELECT DISTINCT run FROM rollouts
            WHERE run NOTNULL AND discarded_at IS NULL AND (?1 ISNULL OR step = ?1) ORDER BY run"""
        return self._read(lambda: [str(run) for (run,) in self._db.execute(query, (step,))])

    def unfinished(self, run: Run = ANY_RUN) -> int:
        """The training attempts that have begun, and are neither finished nor discarded.

        One that was not opened has no run yet, and counts for every run.
        """
        query = f"""
            SELECT count(*) FROM (
                SELECT rollout_id, attempt_id FROM calls
                WHERE rollout_id NOTNULL AND mode = 'train' AND era = {ERA}
                    AND rollout_id NOT IN (SELECT rollout_id FROM openings)
                UNION SELECT rollout_id, '' FROM openings WHERE mode = 'train' AND (? OR run IS ?)
                EXCEPT SELECT rollout_id, attempt_id FROM rollouts WHERE discarded_at IS NULL)"""
        arguments = (True, None) if run is ANY_RUN else (False, run)
        return self._read(lambda: int(self._db.execute(query, arguments).fetchone()[0]))

    def soundness(self, run: str | None, step: int | None) -> Soundness:
        return self._read(lambda: steps.soundness(self._db, run, step))

    def stray_calls(self) -> int:
        """The number of training calls that name no rollout, or came after its finish."""
        query = """
            SELECT count(*) FROM calls WHERE mode = 'train' AND (rollout_id ISNULL OR EXISTS (
                SELECT 1 FROM rollouts
                WHERE rollout_id = calls.rollout_id AND attempt_id = calls.attempt_id
                    AND discarded_at IS NULL AND calls.era >= era AND calls.seq > last_call))"""
        return self._read(lambda: int(self._db.execute(query).fetchone()[0]))

    def _wanted(
        self, seq: int, step: int | None, run: Run, discarded: bool = False
    ) -> RolloutRow | None:
        """Not in SQL, which would leave out a garbled row before its checksum was seen."""
        row = select_rollout(self._db, "seq = ?", seq)
        if row is None:
            self._check_removed("rollouts", seq)
            return None
        if row.is_marker and row.rollout.run is None and run is not ANY_RUN:  # it may be anyone's
            row = row._replace(rollout=replace(row.rollout, run=run))
        rollout = row.rollout
        if step not in (None, rollout.step) or run not in (ANY_RUN, rollout.run):
            return None
        return row if discarded or rollout.discarded_at is None else None

    def _rollout(self, seq: int, row: RolloutRow, ids: bool, for_training: bool) -> Rollout | None:
        members, late_calls = self._members(row)
        calls = [call for member in members if (call := self._call(member, ids))]
        is_whole = self._account(seq, row, len(members) - len(calls))
        if for_training and not is_whole:
            calls = [self._withheld(seq, row)]
        elif row.is_marker:
            return None
        rollout = replace(row.rollout, calls=calls, late_calls=late_calls)
        named = [name for call in calls for name in all_files_of(call)]
        return self._noting_files(rollout, named, checks=ids and for_training)

    def _part(self, seq: int, row: RolloutRow, from_call: int, most_bytes: float) -> Part | None:
        members, late_calls = self._members(row)
        packed = PackedRollout(replace(row.rollout, late_calls=late_calls), [])
        try:
            next_call = self._pack(members, from_call, most_bytes, packed.calls)
            if next_call and not from_call:  # no part may go out of what later proves incomplete
                for member in members[next_call:]:
                    self._row(member)
            lacking = 0
        except LostError:
            lacking = max(1, sum(self._call(member, ids=True) is None for member in members))
        if self._account(seq, row, lacking):
            return Part(seq, self._with_files(packed.rollout, packed.calls), next_call)
        if from_call:  # whoever has its start will miss the rest, and read it again
            return None
        return Part(
            seq, PackedRollout(packed.rollout, [pack_call(self._withheld(seq, row), None)]), 0
        )

    def _pack(
        self, members: list[int], from_call: int, most_bytes: float, calls: list[PackedCall]
    ) -> int:
        """Adds to `calls`. Returns the position of the call that follows, or 0 if none does."""
        prompts = Prompts(members, partial(self._whole, "ids"))
        size = 0
        for position in range(from_call, len(members)):
            if size >= most_bytes:
                return position
            calls.append(self._packed_call(members[position], prompts))
            size += len(msgspec.msgpack.encode(calls[-1]))
        return 0

    def _packed_call(self, seq: int, prompts: Prompts) -> PackedCall:
        row = self._row(seq)
        prompt = None
        if row.ids is not None:
            stored = StoredPrompt(row.ids_base, row.ids_keep, self._decompress(row.ids))
            prompt = prompts.pack(seq, stored)
            if prompt is None and row.checksum is None:
                self._json("ids", seq)  # with no checksum, only this tells garbled text from odd
        call, media = row.decode(self._codec)
        if media and media.base is not None:
            media = replace(media, base=prompts.position(media.base))
        return pack_call(call, prompt, media)

    def _packed_media(self, seq: int) -> PackedMedia | None:
        return self._row(seq).decode(self._codec).media

    def _with_files(self, rollout: Rollout, calls: list[PackedCall]) -> PackedRollout:
        named = [name for each in calls for name in files_named(each.call, each.media)]
        return PackedRollout(self._noting_files(rollout, named, checks=self._checks_files), calls)

    def _noting_files(self, rollout: Rollout, named: Iterable[str], *, checks: bool) -> Rollout:
        """With where its files are, and which are lost. Only a check finds a garbled one."""
        names = dict.fromkeys(named)
        if not names:
            return rollout
        is_there = self._is_whole_file if checks else partial(files.has, self._db)
        lost = [name for name in names if not is_there(name)]
        if rollout.rollout_id:  # the images of a call with no rollout were never kept
            self.losses.files |= dict.fromkeys(lost, rollout.rollout_id)
        return replace(rollout, files_at=str(self._path.absolute()), lost_files=lost)

    def _is_whole_file(self, name: str) -> bool:
        if name not in self._whole_files and self._file(name) is not None:
            self._whole_files.add(name)
        return name in self._whole_files

    def _file(self, name: str) -> bytes | None:
        return files.read(self._db, name) if schema.keeps_files(self._db) else None

    def _account(self, seq: int, row: RolloutRow, lacking: int) -> bool:
        """Whether the rollout is whole."""
        lacking += row.lost_calls
        if row.is_marker:
            self.losses.finishes[seq] = row.rollout.rollout_id
        elif lacking:
            self.losses.add_incomplete(seq, row.rollout.rollout_id, lacking)
        return not (lacking or row.is_marker)

    def _withheld(self, seq: int, row: RolloutRow) -> Call:
        """The one call that a trainer gets of an incomplete rollout.

        As a fault of the gateway it takes the rollout out of its group and counts as a drop. To
        leave the rollout out would fail the trainer's own count.
        """
        return Call(
            id=f"damaged-{seq}",
            rollout_id=row.rollout.rollout_id,
            attempt_id=row.rollout.attempt_id,
            mode="val" if self._is_validation(row) else "train",
            status=500,
            outcome="dropped",
            is_drop=True,
            drop_reason="gateway_fault",
            message="Part of this rollout was lost when the store was damaged.",
        )

    def _members(self, row: RolloutRow) -> tuple[list[int], int]:
        """The `seq` of each call of a rollout, and the number of training calls that came late."""
        self._values.clear()  # a rollout's prompts build only on its own
        episode = (*_episode(row), row.last_call)
        query = f"SELECT seq FROM calls {OF_EPISODE} AND seq <= ? ORDER BY seq"
        members = ascending(self._db.execute(query, episode))
        if row.calls not in (None, len(members)):
            raise DamageError("a finished rollout lacks calls")
        if row.rollout.discarded_at is not None:  # later calls may be another episode's
            return members, 0
        query = """SELECT count(*) FROM calls
            WHERE rollout_id = ? AND attempt_id = ? AND era >= ? AND seq > ? AND mode = 'train'"""
        (late_calls,) = self._db.execute(query, episode).fetchone()
        return members, late_calls

    def _is_validation(self, row: RolloutRow) -> bool:
        return mode_of(self._db, row) == "val"

    def _call(self, seq: int, ids: bool) -> Call | None:
        """None if it is lost, or if retention took it since it was listed."""
        query = f"SELECT {_IS_DISCARDED}, rollout_id FROM calls WHERE seq = ?"
        found = self._db.execute(query, (seq,)).fetchone()
        if found is None:
            self._check_removed("calls", seq)
            return None
        is_discarded, rollout_id = found
        try:
            call, media = self._row(seq).decode(self._codec)
            if media:
                whole = self._media.whole(seq)
                call = replace(call, images=list(whole.images), media=list(whole.digests))
            if is_discarded:
                call = replace(call, discarded=True)
            if not ids:
                return call
            prompt_ids = self._json("ids", seq)
            return replace(call, prompt_token_ids=prompt_ids, request=self._json("request", seq))
        except LostError:
            self.losses.calls[seq] = rollout_id
            return None

    def _row(self, seq: int | None) -> CallRow:
        if self._latest and self._latest.seq == seq:
            return self._latest
        rows = select_calls(self._db, "WHERE seq = ?", seq)
        if not rows and seq is not None:
            self._check_removed("calls", seq)
        if not rows or rows[0].is_marker:
            raise LostError("A call was lost when the store was damaged.")
        self._latest = rows[0]
        return self._latest

    def _json(self, column: str, seq: int) -> Any:
        text = self._whole(column, seq)
        try:
            return loads(text) if text else None
        except ValueError:
            raise LostError("A call's prompt was garbled when the store was damaged.") from None

    def _whole(self, column: str, seq: int) -> bytes:
        def known(base: int) -> bytes | None:
            return self._values.get((column, base))

        value = delta.whole(column, seq, self._row, self._decompress, known)
        with suppress(ValueError):  # larger than the whole cache
            self._values[column, seq] = value
        return value


def _episode(row: RolloutRow) -> EpisodeKey:
    return EpisodeKey(row.rollout.rollout_id, row.rollout.attempt_id or "", row.era)


def _weight(value: bytes) -> int:
    return len(value) + 256  # with its key and its place in the cache
