"""What a person asks of a store: its steps, their rollouts, and whatever is in no step."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from rollfit.core.packed import PackedCall, PackedRollout
from rollfit.core.record import PROBE_METADATA, Call, Opening, Rollout
from rollfit.core.step import Training
from rollfit.store import schema, steps
from rollfit.store.damage import LostError
from rollfit.store.reader import ANY_RUN, Reader
from rollfit.store.replies import Replies, replies_in
from rollfit.store.rows import RecordStart, select_calls
from rollfit.store.schema import ERA
from rollfit.store.snapshots import PAGE
from rollfit.store.tables import OF_EPISODE, EpisodeKey

T = TypeVar("T")

_ITS_CALLS = """SELECT 1 FROM calls WHERE rollout_id = rollouts.rollout_id
    AND attempt_id = rollouts.attempt_id AND era = rollouts.era AND seq <= rollouts.last_call"""
_IS_CALLED_AS_VALIDATION = f"""CASE WHEN EXISTS ({_ITS_CALLS} AND mode = 'train') THEN 0
    ELSE EXISTS ({_ITS_CALLS} AND mode = 'val') END"""
_IN_STEP = "run IS ?1 AND step IS ?2"
_KEPT_IN_STEP = f"{_IN_STEP} AND discarded_at ISNULL"
_PROBE_DETAIL = f'"metadata":{msgspec.json.encode(PROBE_METADATA).decode()}'
_LAST = 2**63 - 1  # no cursor is higher


class StepKey(NamedTuple):
    run: str | None
    step: int | None


class StepSize(NamedTuple):
    """Equal for as long as the step has the same rollouts, and was trained in the same way."""

    kept: int
    discarded: int
    cursor_sum: float
    last_finished_at: float
    revision: int  # of how it was trained


class FinishedRollout(NamedTuple):
    """A finished rollout, as far as it is known without reading its calls."""

    cursor: int
    rollout_id: str
    attempt_id: str
    era: int
    run: str | None
    step: int | None
    group_id: str | None
    finished_at: float
    last_call: int  # later calls came after the finish
    is_discarded: bool
    mode: str
    reward: float | None  # with its turns' rewards
    model: str | None  # as it was opened
    task_id: str | None
    ending: str | None
    saw_outage: bool


class Unfinished(NamedTuple):
    key: EpisodeKey
    calls: int
    last_call: int  # its `seq`, or 0
    is_discarded: bool


class CalledModel(NamedTuple):
    name: str | None
    base: str | None
    is_adapter: bool


class _ModelFields(msgspec.Struct, frozen=True):
    """Of a record. Decoding so little is several times as quick as decoding it all."""

    model: str | None = None
    base_model: str | None = None
    is_adapter: bool = False


class _Details(msgspec.Struct):
    mode: str | None = None
    model: str | None = None
    turn_rewards: list[float | None] = []
    task_id: str | None = None
    ending: str | None = None
    calls_before_outage: int | None = None


_decode_details = msgspec.json.Decoder(_Details).decode
_decode_model = msgspec.msgpack.Decoder(RecordStart[_ModelFields]).decode


class Browser(Reader):
    _checks_files = False  # to add up a step, it would read every image

    def revision(self) -> tuple[int, bool]:
        """Changes whenever a gateway has written, and when damage has the store salvaged."""
        ((version,),) = self._rows(tuple[int], "PRAGMA data_version")
        self._read(lambda: schema.follow_migration(self._db))
        return version, self.is_salvaged

    @property
    def is_salvaged(self) -> bool:
        """A copy is then read, which later records do not reach."""
        return self.losses.cause is not None

    def steps(self) -> dict[StepKey, StepSize]:
        """A plug-in's probe makes no step. It would pass for a validation whose agent died."""
        query = """SELECT run, step, sum(discarded_at ISNULL), sum(discarded_at NOTNULL),
            total(seq * (discarded_at ISNULL)), max(finished_at) FROM rollouts
            WHERE step NOTNULL OR details ISNULL OR NOT instr(details, ?) GROUP BY 1, 2"""
        rows = self._rows(
            tuple[str | None, int | None, int, int, float, float], query, _PROBE_DETAIL
        )
        revisions = self._read(lambda: steps.revisions(self._db))
        return {StepKey(*row[:2]): StepSize(*row[2:], revisions.get(row[:2], 0)) for row in rows}

    def in_play(self, key: StepKey) -> int:
        return self._read(lambda: steps.in_play(self._db, *key))

    def attempts_in(self, run: str | None) -> list[tuple[str, str]]:
        """The ids of the rollouts that were opened or finished in a run, each with its attempt."""
        query = """SELECT rollout_id, attempt_id FROM rollouts
            WHERE run IS ?1 AND discarded_at ISNULL
            UNION SELECT rollout_id, '' FROM openings WHERE run IS ?1"""
        return self._rows(tuple[str, str], query, run)

    def ids_that_begin_with(self, start: str, most: int) -> list[str]:
        """Of rollouts, and of calls that name none."""
        among = "BETWEEN ?1 AND ?1 || char(0x10FFFF)"
        query = f"""SELECT rollout_id FROM rollouts WHERE rollout_id {among}
            UNION SELECT rollout_id FROM openings WHERE rollout_id {among}
            UNION SELECT rollout_id FROM calls WHERE rollout_id NOTNULL AND rollout_id {among}
            UNION SELECT id FROM calls WHERE rollout_id ISNULL AND id {among} ORDER BY 1 LIMIT ?2"""
        return [name for (name,) in self._rows(tuple[str], query, start, most)]

    def training(self, key: StepKey) -> Training | None:
        return self._read(lambda: steps.training_of(self._db, *key))

    def kept(self, key: StepKey, group_id: str | None = None) -> list[int]:
        """The cursors of the step's rollouts that were not discarded, or of one group's."""
        query = f"SELECT seq FROM rollouts WHERE {_KEPT_IN_STEP} AND (?3 ISNULL OR group_id = ?3)"
        return sorted(seq for (seq,) in self._rows(tuple[int], query, *key, group_id))

    def finished_in(self, key: StepKey, *, discarded: bool = False) -> list[FinishedRollout]:
        return self._finished_where(f"{_IN_STEP} AND (discarded_at NOTNULL) = ?3", *key, discarded)

    def newest_first(self, key: StepKey, *, discarded: bool = False) -> Iterator[FinishedRollout]:
        """The same, read a page at a time, since one step may hold all that a store has."""
        condition = f"{_IN_STEP} AND (discarded_at NOTNULL) = ?3 AND seq < ?4"
        order = f"seq DESC LIMIT {PAGE}"
        before = _LAST
        while page := self._finished_where(condition, *key, discarded, before, order=order):
            yield from page
            before = page[-1].cursor

    def finished_by_cursor(self, cursor: int) -> FinishedRollout | None:
        return next(iter(self._finished_where("seq = ?", cursor)), None)

    def finished_with_id(self, rollout_id: str) -> list[FinishedRollout]:
        return self._finished_where("rollout_id = ?", rollout_id)

    def _finished_where(
        self, condition: str, *arguments: object, order: str = "seq"
    ) -> list[FinishedRollout]:
        query = f"""SELECT seq, rollout_id, attempt_id, era, run, step, group_id, finished_at,
            last_call, discarded_at NOTNULL, {_IS_CALLED_AS_VALIDATION}, reward, details
            FROM rollouts WHERE {condition} ORDER BY {order}"""
        return self._read(lambda: list(map(_finished_rollout, self._db.execute(query, arguments))))

    def has_a_drop(self, cursor: int) -> bool:
        """Whether any call of a finished rollout was dropped."""
        query = f"SELECT seq FROM rollouts WHERE seq = ? AND EXISTS ({_ITS_CALLS} AND is_drop)"
        return bool(self._rows(tuple[int], query, cursor))

    def first_call(self, cursor: int) -> Call | None:
        """The first that a finished rollout's agent had served, with its prompt's ids."""
        query = """SELECT calls.seq FROM rollouts JOIN calls USING (rollout_id, attempt_id, era)
            WHERE rollouts.seq = ? AND calls.seq <= last_call
                AND mode != 'judge' AND NOT is_drop AND ids NOTNULL
            ORDER BY calls.seq LIMIT 1"""
        for (seq,) in self._rows(tuple[int], query, cursor):
            return self._read(partial(self._call, seq, ids=True))
        return None

    def called_models(self, key: StepKey) -> set[CalledModel]:
        """By the step's training calls. Those that its rollouts were opened with count too."""
        rollouts = self.finished_in(key)
        found = {CalledModel(rollout.model, None, False) for rollout in rollouts}
        for rollout in rollouts:
            found |= self._read(partial(self._called_by, rollout.cursor))
        return found

    def _called_by(self, cursor: int) -> set[CalledModel]:
        query = """SELECT record FROM rollouts JOIN calls USING (rollout_id, attempt_id, era)
            WHERE rollouts.seq = ? AND calls.seq <= last_call AND mode = 'train'"""
        records = (record for (record,) in self._db.execute(query, (cursor,)))
        fields = {_decode_model(self._codec.decompress(record)).call for record in records}
        return {CalledModel(each.model, each.base_model, each.is_adapter) for each in fields}

    def finished(self, cursor: int) -> tuple[int, PackedRollout] | None:
        """As a trainer gets it, with its era. None if retention has taken it."""

        def read() -> tuple[int, PackedRollout] | None:
            row = self._wanted(cursor, None, ANY_RUN, discarded=True)
            part = row and self._part(cursor, row, 0, math.inf)
            return (row.era, part.packed) if row and part else None

        return self._read(read)

    def readable(self, cursor: int) -> PackedRollout | None:
        """The same, but with the calls that damage has left of it, of which a trainer gets none."""

        def read() -> PackedRollout | None:
            row = self._wanted(cursor, None, ANY_RUN, discarded=True)
            if row is None:
                return None
            members, late_calls = self._members(row)
            calls = self._surviving(members)
            self._account(cursor, row, len(members) - len(calls))
            return self._with_files(replace(row.rollout, late_calls=late_calls), calls)

        return self._read(read)

    def unfinished_episodes(self, rollout_id: str | None = None) -> list[Unfinished]:
        """Opened or called, and not finished. Calls that came after a finish are no episode."""
        named = "rollout_id NOTNULL AND ?1 ISNULL"
        if rollout_id is not None:
            named = "rollout_id = ?1"
        query = f"""
            SELECT rollout_id, attempt_id, era, sum(calls), max(last),
                era < {ERA} AND NOT max(is_open)
            FROM (
                SELECT rollout_id, attempt_id, era, count(*) AS calls, max(seq) AS last,
                    0 AS is_open FROM calls WHERE {named} GROUP BY 1, 2, 3
                UNION ALL SELECT rollout_id, '', era, 0, 0, 1 FROM openings WHERE {named}
            ) AS own
            WHERE NOT EXISTS (
                SELECT 1 FROM rollouts
                WHERE rollout_id = own.rollout_id AND attempt_id = own.attempt_id
                    AND (era = own.era OR (era < own.era AND discarded_at ISNULL)))
            GROUP BY 1, 2, 3 ORDER BY 5 DESC"""
        rows = self._rows(tuple[str, str, int, int, int, bool], query, rollout_id)
        return [Unfinished(EpisodeKey(*row[:3]), *row[3:]) for row in rows]

    def opening(self, key: EpisodeKey) -> Opening | None:
        query = "SELECT opening FROM openings WHERE rollout_id = ? AND '' = ? AND era = ?"
        return self._document(Opening, query, *key)

    def so_far(self, key: EpisodeKey) -> PackedRollout:
        """An unfinished episode, with what its opening says."""
        rollout = Rollout(rollout_id=key.rollout_id, attempt_id=key.attempt_id or None)
        if opening := self.opening(key):
            stated = msgspec.structs.asdict(opening)
            shared = {name: stated[name] for name in stated.keys() & Rollout.__struct_fields__}
            rollout = replace(rollout, opened_at=opening.at, **shared)
        return self._with_calls(rollout, f"SELECT seq FROM calls {OF_EPISODE} ORDER BY seq", *key)

    def lone_calls(self, before: int, most: int) -> list[tuple[int, Call]]:
        """Calls that name no rollout, newest first and without their prompts."""
        query = "SELECT seq FROM calls WHERE rollout_id ISNULL AND seq < ? ORDER BY 1 DESC LIMIT ?"
        calls: list[tuple[int, Call]] = []
        # Others take the place of a lost one, or a page would seem to be the last.
        while rows := self._rows(tuple[int], query, before, most - len(calls)):
            calls += [(seq, call) for (seq,) in rows if (call := self.call(seq))]
            before = min(seq for (seq,) in rows)
        return calls

    def lone_call_ids(self) -> Iterator[tuple[int, str, str]]:
        """The cursor, the id and the mode of each of those, read a page at a time."""
        query = f"""SELECT seq, id, mode FROM calls WHERE rollout_id ISNULL AND seq < ?
            ORDER BY 1 DESC LIMIT {PAGE}"""
        before = _LAST
        while page := self._rows(tuple[int, str, str], query, before):
            yield from page
            before = page[-1][0]

    def mode_of_calls(self, key: EpisodeKey) -> str:
        """The mode of an episode that nobody has stated one for."""
        query = f"SELECT DISTINCT mode FROM calls {OF_EPISODE} AND mode IN ('train', 'val')"
        return "val" if self._rows(tuple[str], query, *key) == [("val",)] else "train"

    def call_cursor(self, rollout_id: str | None, call_id: str) -> int | None:
        named = "rollout_id ISNULL AND ?1 ISNULL" if rollout_id is None else "rollout_id = ?1"
        query = f"SELECT seq FROM calls WHERE {named} AND id = ?2"
        return next((seq for (seq,) in self._rows(tuple[int], query, rollout_id, call_id)), None)

    def lone_call(self, cursor: int) -> PackedRollout:
        """As a rollout with no id."""
        return self._with_calls(
            Rollout(rollout_id=""), "SELECT seq FROM calls WHERE seq = ?", cursor
        )

    def call(self, cursor: int) -> Call | None:
        """None if there is none. Any cursor may be asked for, so that is no sign of damage."""
        if not self._rows(tuple[int], "SELECT seq FROM calls WHERE seq = ?", cursor):
            return None
        return self._read(lambda: self._call(cursor, ids=False))

    def episode_of(self, cursor: int) -> EpisodeKey | None:
        """That of a call. One that names no rollout has its own id in place of a rollout's."""
        query = "SELECT coalesce(rollout_id, id), attempt_id, era FROM calls WHERE seq = ?"
        return next(iter(self._rows(EpisodeKey, query, cursor)), None)

    def replies(self, key: EpisodeKey, last_call: int = _LAST) -> list[Replies]:
        """What the model wrote in each of the calls that `readable` or `so_far` gives."""
        return self._replies(f"{OF_EPISODE} AND seq <= ? ORDER BY seq", *key, last_call)

    def lone_replies(self, cursor: int) -> list[Replies]:
        return self._replies("WHERE seq = ?", cursor)

    def _replies(self, clauses: str, *arguments: object) -> list[Replies]:
        def read() -> list[Replies]:
            rows = select_calls(self._db, clauses, *arguments)
            whole = {None, *(row.seq for row in rows if not row.is_marker)}
            if any(row.is_marker or row.ids_base not in whole for row in rows):
                surviving = {each.call.id for each in self._surviving([row.seq for row in rows])}
                rows = [row for row in rows if row.id in surviving]
            return [replies_in(row, self._codec) for row in rows]

        return self._read(read)

    def request(self, call: Call) -> Any:
        """As it was asked. None unless the gateway ran with --store-text."""
        with suppress(LostError):
            if cursor := self.call_cursor(call.rollout_id, call.id):
                return self._read(lambda: self._json("request", cursor))
        return None

    def tokenizer_of(self, call: Call | Replies) -> str | None:
        """Where the gateway loaded it from, if it has noted that."""
        query = "SELECT value FROM state WHERE name = ?"
        return self._document(str, query, f"tokenizer:{call.base_model or ''}")

    def _with_calls(self, rollout: Rollout, query: str, *arguments: object) -> PackedRollout:
        members = [seq for (seq,) in self._rows(tuple[int], query, *arguments)]
        return self._read(lambda: self._with_files(rollout, self._surviving(members)))

    def _surviving(self, members: list[int]) -> list[PackedCall]:
        """A prompt builds only on earlier ones, so a lost call moves no position that is in use."""
        calls: list[PackedCall] = []
        while True:
            try:
                self._pack(members, len(calls), math.inf, calls)
                return calls
            except LostError:
                lost = members[len(calls)]
                self.losses.calls.setdefault(lost, None)
                members = [seq for seq in members if seq != lost]

    def _rows(self, shape: type[T], query: str, *arguments: object) -> list[T]:
        """A value of the wrong type is a sign of damage, which no checksum covers here."""

        def read() -> list[T]:
            rows = self._db.execute(query, arguments)
            return [msgspec.convert(row, shape, strict=False) for row in rows]

        return self._read(read)

    def _document(self, shape: type[T], query: str, *arguments: object) -> T | None:
        def read() -> T | None:
            row = self._db.execute(query, arguments).fetchone()
            return None if row is None else msgspec.json.decode(row[0], type=shape)

        return self._read(read)


def _finished_rollout(row: tuple[Any, ...]) -> FinishedRollout:
    *names, is_called_as_validation, reward, stored = row
    details = _decode_details(stored or b"{}")
    mode = details.mode or ("val" if is_called_as_validation else "train")
    saw_outage = details.calls_before_outage is not None
    fields = [*names, mode, reward, details.model, details.task_id, details.ending, saw_outage]
    rollout = msgspec.convert(fields, FinishedRollout, strict=False)
    if rollout.reward is None or mode != "train" or not details.turn_rewards:
        return rollout
    return rollout._replace(reward=sum(filter(None, details.turn_rewards), rollout.reward))
