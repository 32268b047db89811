"""Read a store, whether or not a gateway is writing to it."""

import math
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple, Self

import msgspec
import zstandard
from cachetools import LRUCache

from rollfit.core.errors import StoreError
from rollfit.core.packed import PackedCall, PackedRollout, pack_call
from rollfit.core.record import Call, Rollout
from rollfit.core.wire import loads
from rollfit.store import rollout_rows, schema
from rollfit.store.codec import Codec
from rollfit.store.packing import Prompts, StoredPrompt
from rollfit.store.rollout_rows import ERA, RolloutRow
from rollfit.store.tables import OF_EPISODE, EpisodeKey

_CACHE_BYTES = 64 << 20
_PAGE = 200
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


class Reader:
    def __init__(self, path: str | Path) -> None:
        self._path = path = Path(path)
        if not path.is_file():
            raise StoreError(f"there is no store at {path}. Give --store the gateway's file.")
        self._decompress = zstandard.ZstdDecompressor().decompress
        self._codec = Codec()
        self._values: LRUCache[tuple[str, int], bytes] = LRUCache(_CACHE_BYTES, _weight)
        with self._reading():
            self._db = sqlite3.connect(_read_only_uri(path), uri=True, isolation_level=None)
            try:
                schema.view(self._db, path)
            except BaseException:
                self._db.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def calls(
        self, rollout_id: str | None = None, after: int = 0, ids: bool = True
    ) -> Iterator[tuple[int, Call]]:
        """Each call with its cursor, oldest first. `ids=False` skips prompt ids and requests."""
        wanted: dict[str, object] = {}
        if rollout_id is not None:
            wanted["rollout_id"] = rollout_id
        for seq in self._cursors("calls", wanted, after):
            with self._snapshot():
                call = self._call(seq, ids)
            if call:
                yield seq, call

    def rollouts(
        self,
        step: int | None = None,
        after: int = 0,
        *,
        run: Run = ANY_RUN,
        ids: bool = True,
        discarded: bool = False,
        only_validation: bool = False,
    ) -> Iterator[tuple[int, Rollout]]:
        """Each finished rollout with its cursor, in the order in which they finished.

        `run=None` takes those that have no run. `discarded=True` takes the discarded too.
        """
        for seq in self._cursors("rollouts", _wanted_rollouts(step, run, discarded), after):
            with self._snapshot():
                rollout = self._rollout(seq, ids, only_validation)
            if rollout:
                yield seq, rollout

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
        """As `rollouts`, in time and memory that grow with what each turn adds.

        A rollout stops after the call with which it reaches `most_bytes`, and is then the last.
        `from_call` is the position at which the first one goes on. Given `rollout_ids`, only those
        are read.
        """
        for seq in self._cursors("rollouts", _wanted_rollouts(step, run), after, rollout_ids):
            with self._snapshot():
                part = self._part(seq, from_call, most_bytes)
            if part:
                yield part
                if part.next_call:
                    return
                from_call = 0

    def runs(self, step: int | None = None) -> list[str]:
        """The names of the runs that have finished rollouts, in `step` or in any."""
        query = """
            SELECT DISTINCT run FROM rollouts
            WHERE run NOTNULL AND discarded_at IS NULL AND (?1 ISNULL OR step = ?1) ORDER BY run"""
        with self._reading():
            return [run for (run,) in self._db.execute(query, (step,))]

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
        with self._reading():
            return int(self._db.execute(query, arguments).fetchone()[0])

    def stray_calls(self) -> int:
        """The number of training calls that name no rollout, or came after its finish."""
        query = """
            SELECT count(*) FROM calls WHERE mode = 'train' AND (rollout_id ISNULL OR EXISTS (
                SELECT 1 FROM rollouts
                WHERE (rollout_id, attempt_id) = (calls.rollout_id, calls.attempt_id)
                    AND discarded_at IS NULL AND calls.era >= era AND calls.seq > last_call))"""
        with self._reading():
            return int(self._db.execute(query).fetchone()[0])

    def _cursors(
        self, table: str, wanted: dict[str, object], after: int, rollout_ids: Sequence[str] = ()
    ) -> Iterator[int]:
        # In pages: a read that stayed open would keep the writer's log from being emptied.
        condition = " AND ".join(["seq > ?", *(f"{column} IS ?" for column in wanted)])
        if table == "calls" and wanted:
            condition += " AND rollout_id NOTNULL"  # or SQLite would not use the index
        if rollout_ids:
            table += " INDEXED BY rollouts_by_attempt"
            condition += f" AND rollout_id IN ({', '.join('?' * len(rollout_ids))})"
        query = f"SELECT seq FROM {table} WHERE {condition} ORDER BY seq LIMIT {_PAGE}"
        while True:
            with self._reading():
                page = [
                    row[0]
                    for row in self._db.execute(query, (after, *wanted.values(), *rollout_ids))
                ]
            yield from page
            if len(page) < _PAGE:
                return
            after = page[-1]

    def _rollout(self, seq: int, ids: bool, only_validation: bool) -> Rollout | None:
        row = rollout_rows.select(self._db, "seq = ?", seq)
        if row is None or (only_validation and not self._is_validation(row)):
            return None
        members, late_calls = self._members(row)
        calls = [call for member in members if (call := self._call(member, ids))]
        return msgspec.structs.replace(row.rollout, calls=calls, late_calls=late_calls)

    def _part(self, seq: int, from_call: int, most_bytes: float) -> Part | None:
        row = rollout_rows.select(self._db, "seq = ?", seq)
        if row is None:
            return None
        members, late_calls = self._members(row)
        prompts = Prompts(members, partial(self._whole, "ids"))
        packed = PackedRollout(msgspec.structs.replace(row.rollout, late_calls=late_calls), [])
        size = 0
        for position in range(from_call, len(members)):
            if size >= most_bytes:
                return Part(seq, packed, next_call=position)
            call = self._packed_call(members[position], prompts)
            packed.calls.append(call)
            size += len(msgspec.msgpack.encode(call))
        return Part(seq, packed, next_call=0)

    def _packed_call(self, seq: int, prompts: Prompts) -> PackedCall:
        query = "SELECT record, ids_base, ids_keep, ids FROM calls WHERE seq = ?"
        record, base, keep, tail = self._db.execute(query, (seq,)).fetchone()
        prompt = None
        if tail is not None:
            prompt = prompts.pack(seq, StoredPrompt(base, keep, self._decompress(tail)))
        return pack_call(self._codec.decode(record), prompt)

    def _members(self, row: RolloutRow) -> tuple[list[int], int]:
        """The `seq` of each call of a rollout, and the number of training calls that came late."""
        episode = (*_episode(row), row.last_call)
        query = f"SELECT seq FROM calls {OF_EPISODE} AND seq <= ? ORDER BY seq"
        members = [seq for (seq,) in self._db.execute(query, episode)]
        if row.rollout.discarded_at is not None:  # later calls may be another episode's
            return members, 0
        query = """SELECT count(*) FROM calls
            WHERE rollout_id = ? AND attempt_id = ? AND era >= ? AND seq > ? AND mode = 'train'"""
        (late_calls,) = self._db.execute(query, episode).fetchone()
        return members, late_calls

    def _is_validation(self, row: RolloutRow) -> bool:
        """As the trainer stated it. Otherwise its calls tell, and a judge's have no say."""
        if row.rollout.mode:
            return row.rollout.mode == "val"
        query = f"SELECT DISTINCT mode FROM calls {OF_EPISODE} AND seq <= ? AND mode != 'judge'"
        return self._db.execute(query, (*_episode(row), row.last_call)).fetchall() == [("val",)]

    def _call(self, seq: int, ids: bool) -> Call | None:
        query = f"SELECT record, {_IS_DISCARDED} FROM calls WHERE seq = ?"
        row = self._db.execute(query, (seq,)).fetchone()
        if row is None:  # retention took it since the page was listed
            return None
        record, is_discarded = row
        call = self._codec.decode(record)
        if is_discarded:
            call = msgspec.structs.replace(call, discarded=True)
        if not ids:
            return call
        return msgspec.structs.replace(
            call,
            prompt_token_ids=self._json("ids", seq),
            request=self._json("request", seq),
        )

    def _json(self, column: str, seq: int) -> Any:
        if text := self._whole(column, seq):
            return loads(text)
        return None

    def _whole(self, column: str, seq: int) -> bytes:
        """Follow a value's chain back until the bytes that it keeps are all found."""
        query = f"SELECT {column}_base, {column}_keep, {column} FROM calls WHERE seq = ?"
        base, needed, tail = self._db.execute(query, (seq,)).fetchone()
        if tail is None:
            return b""
        pieces = [self._decompress(tail)]
        while needed:
            known = self._values.get((column, base))
            if known is not None:
                pieces.append(known[:needed])
                break
            base, keep, tail = self._db.execute(query, (base,)).fetchone()
            if keep < needed:
                pieces.append(self._decompress(tail)[: needed - keep])
                needed = keep
        value = b"".join(reversed(pieces))
        with suppress(ValueError):  # larger than the whole cache
            self._values[column, seq] = value
        return value

    @contextmanager
    def _snapshot(self) -> Iterator[None]:
        with self._reading():
            self._db.execute("BEGIN")
            try:
                yield
            finally:
                self._db.rollback()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, zstandard.ZstdError, msgspec.MsgspecError) as error:
            raise StoreError(
                f"cannot read the store {self._path}: {error}. Give --store the gateway's file; "
                "copy a live one with `sqlite3 FILE .backup`."
            ) from None


def _episode(row: RolloutRow) -> EpisodeKey:
    return EpisodeKey(row.rollout.rollout_id, row.rollout.attempt_id or "", row.era)


def _wanted_rollouts(step: int | None, run: Run, discarded: bool = False) -> dict[str, object]:
    wanted: dict[str, object] = {}
    if step is not None:
        wanted["step"] = step
    if run is not ANY_RUN:
        wanted["run"] = run
    if not discarded:
        wanted["discarded_at"] = None
    return wanted


def _read_only_uri(path: Path) -> str:
    uri = path.absolute().as_uri()
    if os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists():
        return f"{uri}?mode=ro"
    # SQLite needs to create its log files even to read, unless told that nothing is writing.
    return f"{uri}?immutable=1"


def _weight(value: bytes) -> int:
    return len(value) + 256  # with its key and its place in the cache
