"""Calls and finished rollouts as rows of their tables, and back.

All of this is part of the store's format. Each row has a checksum, which is verified on reading.
"""

import sqlite3
from array import array
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import zstandard
from msgspec.structs import replace

from rollfit.core.errors import ConfigError
from rollfit.core.media import Media, PackedMedia, media_of, pack_media
from rollfit.core.record import Call, Rollout, RolloutMode
from rollfit.store.damage import LOST, DamageError, checksum

# The words that every record repeats, which are an eighth of its size. Stored records refer to
# these exact bytes, so they must never change, even when the record gains a field.
_WORDS = """
    id rollout_id attempt_id mode train api chat stream model weight_version retry_of response_id
    upstream status outcome passed is_drop drop_reason message placeholder task_cut cut notes window
    prompt_cap response_cap counted_by local prompt_tokens_original prompt_tokens reply_tokens
    max_tokens_requested max_tokens prompt_chars system user assistant prompt_token_ids choices
    index token_ids logprobs finish_reason cut_by text reasoning tool_calls type function name
    arguments timing started_at total paused overhead first_token request
"""
_DICTIONARY = b"\xc0".join(map(msgspec.msgpack.encode, _WORDS.split()))

T = TypeVar("T")


class RecordStart(msgspec.Struct, Generic[T], array_like=True):
    """Of a stored record, for decoding only some of the call's fields."""

    call: T


class _Stored(RecordStart[Call]):
    logprobs: list[bytes | None]  # for each choice, those that were taken out of it and packed
    media: PackedMedia | None = None  # likewise, and left out where the prompt has none


class Decoded(NamedTuple):
    call: Call  # without its prompt ids, its request and its media
    media: PackedMedia | None


class Codec:
    """Turns a record into bytes and back: MessagePack in zstd. Only one thread may use it."""

    def __init__(self) -> None:
        words = zstandard.ZstdCompressionDict(_DICTIONARY, zstandard.DICT_TYPE_RAWCONTENT)
        words.precompute_compress(level=1)
        self._compress = zstandard.ZstdCompressor(level=1, dict_data=words).compress
        self.decompress = zstandard.ZstdDecompressor(dict_data=words).decompress
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(_Stored).decode

    def encode(self, call: Call, media: PackedMedia | None = None) -> bytes:
        choices = []
        packed = []
        for choice in call.choices:
            singles = _singles(choice.logprobs)
            if singles:
                choice = replace(choice, logprobs=None)
            choices.append(choice)
            packed.append(singles)
        if media is None:
            return self._compress(self._encode((replace(call, choices=choices), packed)))
        bare = replace(call, choices=choices, images=[], media=[])
        return self._compress(self._encode((bare, packed, media)))

    def decode(self, data: bytes) -> Decoded:
        stored = self._decode(self.decompress(data))
        choices = []
        for choice, singles in zip(stored.call.choices, stored.logprobs, strict=True):
            if singles:
                choice = replace(choice, logprobs=array("f", singles).tolist())
            choices.append(choice)
        call = replace(stored.call, choices=choices)
        if call.media:  # format 2 has the whole list in each call
            return Decoded(replace(call, media=[]), pack_media(media_of(call), None, Media()))
        return Decoded(call, stored.media)


def _singles(logprobs: list[float] | None) -> bytes | None:
    """vLLM's logprobs are single precision. They are kept so only where that loses nothing."""
    singles = array("f", logprobs or ())
    if singles.tolist() != logprobs:
        return None
    return singles.tobytes()


class CallRow(NamedTuple):
    """A row of the table `calls`, with the columns in the table's order."""

    seq: int
    id: str
    rollout_id: str | None
    attempt_id: str
    mode: str  # '' in the marker of a lost call: see damage.py
    started_at: float
    is_drop: int
    retry_of: str | None
    retry_count: int
    digest: int
    ids_base: int | None
    ids_keep: int
    request_base: int | None
    request_keep: int
    ids: bytes | None
    request: bytes | None
    record: bytes
    era: int = 0
    checksum: int | None = None  # of the other columns except `seq`; format 1 had none

    @property
    def is_marker(self) -> bool:
        return self.checksum == LOST

    @property
    def is_garbled(self) -> bool:
        if self.checksum is None:  # zeros in a row's header make its last columns NULL
            return not isinstance(self.record, bytes)
        return self.checksum not in (LOST, checksum(self[1:-1]))

    def decode(self, codec: Codec) -> Decoded:
        try:
            return codec.decode(self.record)
        except msgspec.ValidationError as error:
            if self.checksum is None:
                raise
            # The checksum matches, so the row is not damaged and a repair would not help.
            raise ConfigError(
                f"The store has a call from a newer rollfit ({error}). Upgrade this one."
            ) from None

    def delta(self, column: str) -> tuple[int | None, int, bytes | None]:
        """The base, the bytes kept of it, and the compressed rest, of `ids` or of `request`."""
        if column == "ids":
            return self.ids_base, self.ids_keep, self.ids
        return self.request_base, self.request_keep, self.request


INSERT_CALL = f"INSERT INTO calls VALUES ({', '.join('?' * len(CallRow._fields))})"
_SELECT_CALLS = f"SELECT {', '.join(CallRow._fields)} FROM calls "


def select_calls(db: sqlite3.Connection, clauses: str, *arguments: object) -> list[CallRow]:
    """The rows that these SQL clauses select. Raises DamageError if one is garbled."""
    rows = [CallRow(*values) for values in db.execute(_SELECT_CALLS + clauses, arguments)]
    if any(row.is_garbled for row in rows):
        raise DamageError("a call does not match its checksum")
    return rows


def call_marker(seq: int, rollout_id: str | None, attempt_id: str, era: int, now: float) -> CallRow:
    """The row that takes the place of a lost call."""
    no_deltas = (None, 0, None, 0, None, None)
    return CallRow(
        seq, "", rollout_id, attempt_id, "", now, 1, None, 0, 0, *no_deltas, b"", era, LOST
    )


# These fields of a Rollout have columns of their own. Those in _DETAILS share one, as JSON.
_FIELDS = ("rollout_id", "attempt_id", "group_id", "step", "reward", "finished_at", "run")
_DETAILS = (
    *("mode", "model", "sampling", "scores", "turn_rewards", "metadata", "opened_at"),
    *("ending", "calls_before_outage", "task_id"),
)
ROLLOUT_COLUMNS = (
    *("seq", "rollout_id", "attempt_id", "group_id", "step", "reward", "finished_at", "last_call"),
    *("era", "run", "discarded_at", "details", "calls", "lost_calls", "checksum"),
)
_CHECKED = [name for name in ROLLOUT_COLUMNS if name not in ("discarded_at", "checksum")]


class RolloutRow(NamedTuple):
    """A decoded row of the table `rollouts`, which has one for each finished attempt."""

    rollout: Rollout  # with no calls
    era: int
    last_call: int  # calls with a higher `seq` came after the finish, and are not part of it
    calls: int | None  # how many rows of `calls` it has; format 1 did not count them
    lost_calls: int  # further calls that were lost to damage and left no marker
    is_marker: bool


def insert_rollout(db: sqlite3.Connection, rollout: Rollout, era: int, lost_calls: int) -> None:
    """Record a finish. The rollout consists of the calls that have been recorded so far."""
    values = {name: getattr(rollout, name) for name in _FIELDS}
    values["attempt_id"] = rollout.attempt_id or ""
    values["era"] = era
    values["details"] = msgspec.json.encode({name: getattr(rollout, name) for name in _DETAILS})
    values["lost_calls"] = lost_calls
    inserted = db.execute(
        f"""INSERT INTO rollouts ({", ".join(values)}, last_call, calls)
        VALUES (:{", :".join(values)}, (SELECT coalesce(max(seq), 0) FROM calls), (
            SELECT count(*) FROM calls
            WHERE rollout_id = :rollout_id AND attempt_id = :attempt_id AND era = :era))""",
        values,
    )
    seal_rollout(db, inserted.lastrowid or 0)


def seal_rollout(db: sqlite3.Connection, seq: int) -> None:
    """Give a row its checksum, from its values as SQLite has converted them."""
    query = f"SELECT {', '.join(_CHECKED)} FROM rollouts WHERE seq = ?"
    values = db.execute(query, (seq,)).fetchone()
    db.execute("UPDATE rollouts SET checksum = ? WHERE seq = ?", (checksum(values), seq))


def select_rollout(db: sqlite3.Connection, condition: str, *arguments: object) -> RolloutRow | None:
    """The first row that meets this SQL condition. Raises DamageError if it is garbled."""
    query = f"SELECT {', '.join(ROLLOUT_COLUMNS)} FROM rollouts WHERE {condition}"
    values = db.execute(query, arguments).fetchone()
    if values is None:
        return None
    return decode_rollout(dict(zip(ROLLOUT_COLUMNS, values, strict=True)))


def mode_of(db: sqlite3.Connection, row: RolloutRow) -> RolloutMode:
    """The mode that the trainer stated, or else that of the calls, not counting a judge's."""
    if row.rollout.mode:
        return row.rollout.mode
    query = """SELECT DISTINCT mode FROM calls WHERE rollout_id = ? AND attempt_id = ? AND era = ?
        AND seq <= ? AND mode NOT IN ('judge', '')"""
    arguments = (row.rollout.rollout_id, row.rollout.attempt_id or "", row.era, row.last_call)
    return "val" if db.execute(query, arguments).fetchall() == [("val",)] else "train"


def decode_rollout(row: Mapping[str, Any]) -> RolloutRow:
    """Raises DamageError, or msgspec's error for a garbled row that has no checksum."""
    if row["checksum"] not in (None, LOST, checksum([row[name] for name in _CHECKED])):
        raise DamageError("a finished rollout does not match its checksum")
    fields = {name: row[name] for name in (*_FIELDS, "discarded_at")}
    fields["attempt_id"] = fields["attempt_id"] or None
    if row["details"]:
        fields |= msgspec.json.decode(row["details"])
    return RolloutRow(
        rollout=msgspec.convert(fields, Rollout),
        era=row["era"],
        last_call=msgspec.convert(row["last_call"], int),
        calls=row["calls"],
        lost_calls=row["lost_calls"],
        is_marker=row["checksum"] == LOST,
    )
