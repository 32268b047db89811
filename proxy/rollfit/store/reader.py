"""Read a store, whether or not a gateway is writing to it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import msgspec
import zstandard
from cachetools import LRUCache

from rollfit.core.errors import StoreError
from rollfit.core.record import Call, Rollout
from rollfit.core.wire import loads
from rollfit.store import schema
from rollfit.store.codec import Codec

_CACHE_BYTES = 64 << 20
_PAGE = 200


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
                schema.check(self._db, path)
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
        for seq in self._cursors("calls", "rollout_id", rollout_id, after):
            with self._snapshot():
                call = self._call(seq, ids)
            if call:
                yield seq, call

    def rollouts(self, step: int | None = None, after: int = 0) -> Iterator[tuple[int, Rollout]]:
        """Each finished rollout with its cursor, in the order in which they finished."""
        for seq in self._cursors("rollouts", "step", step, after):
            with self._snapshot():
                rollout = self._rollout(seq)
            if rollout:
                yield seq, rollout

    def unfinished(self) -> int:
        """The number of training attempts that have calls and no finish."""
        query = """
            SELECT count(*) FROM (
                SELECT rollout_id, attempt_id FROM calls WHERE rollout_id NOTNULL AND mode = 'train'
                EXCEPT SELECT rollout_id, attempt_id FROM rollouts)"""
        with self._reading():
            return int(self._db.execute(query).fetchone()[0])

    def stray_calls(self) -> int:
        """The number of training calls that name no rollout, or came after its finish."""
        query = """
            SELECT count(*) FROM calls LEFT JOIN rollouts USING (rollout_id, attempt_id)
            WHERE mode = 'train' AND (calls.rollout_id ISNULL OR calls.seq > last_call)"""
        with self._reading():
            return int(self._db.execute(query).fetchone()[0])

    def _cursors(self, table: str, column: str, value: object, after: int) -> Iterator[int]:
        # In pages: a read that stayed open would keep the writer's log from being emptied.
        only = f"{column} = ?2"
        if value is None:
            only = "?2 IS NULL"  # true of every row
        query = f"SELECT seq FROM {table} WHERE seq > ?1 AND {only} ORDER BY seq LIMIT {_PAGE}"
        while True:
            with self._reading():
                page = [row[0] for row in self._db.execute(query, (after, value))]
            yield from page
            if len(page) < _PAGE:
                return
            after = page[-1]

    def _rollout(self, seq: int) -> Rollout | None:
        row = self._db.execute("SELECT * FROM rollouts WHERE seq = ?", (seq,)).fetchone()
        if row is None:
            return None
        _, rollout_id, attempt_id, group_id, step, reward, finished_at, last_call = row
        members = self._db.execute(
            "SELECT seq FROM calls WHERE rollout_id = ? AND attempt_id = ? AND seq <= ? ORDER BY 1",
            (rollout_id, attempt_id, last_call),
        ).fetchall()
        calls = [self._call(member, ids=True) for (member,) in members]
        return Rollout(
            rollout_id=rollout_id,
            attempt_id=attempt_id or None,
            group_id=group_id,
            step=step,
            reward=reward,
            finished_at=finished_at,
            calls=[call for call in calls if call],
        )

    def _call(self, seq: int, ids: bool) -> Call | None:
        row = self._db.execute("SELECT record FROM calls WHERE seq = ?", (seq,)).fetchone()
        if row is None:  # retention took it since the page was listed
            return None
        call = self._codec.decode(row[0])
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


def _read_only_uri(path: Path) -> str:
    uri = path.absolute().as_uri()
    if os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists():
        return f"{uri}?mode=ro"
    # SQLite needs to create its log files even to read, unless told that nothing is writing.
    return f"{uri}?immutable=1"


def _weight(value: bytes) -> int:
    return len(value) + 256  # with its key and its place in the cache
