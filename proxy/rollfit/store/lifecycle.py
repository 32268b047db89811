"""Open, finish and discard rollouts. Runs on the writer's thread, inside its transaction.

Each function makes all its checks before its first write, since a refusal rolls nothing back.
"""

import time
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from rollfit.core.errors import ConflictError
from rollfit.core.record import Call, Opening, Progress, Rollout, RolloutMode
from rollfit.store import steps
from rollfit.store.damage import DamageError
from rollfit.store.rows import (
    RolloutRow,
    insert_rollout,
    mode_of,
    select_rollout,
)
from rollfit.store.schema import ERA
from rollfit.store.tables import OF_EPISODE, EpisodeKey, Tables

_KEPT = "discarded_at IS NULL"
_IS_FINISHED = f"""EXISTS (
    SELECT 1 FROM rollouts WHERE rollouts.rollout_id = openings.rollout_id AND {_KEPT})"""
_OPENED_FIELDS = ("run", "step", "group_id", "mode")
_FINISHED_FIELDS = (*_OPENED_FIELDS, "reward", "scores", "turn_rewards", "metadata", "ending")


class Opened(NamedTuple):
    opening: Opening
    era: int
    is_finished: bool


class Finished(NamedTuple):
    attempt_id: str | None
    calls: int
    mode: RolloutMode
    is_repeat: bool


class Discarded(NamedTuple):
    finished: int
    unfinished: int
    era: int  # the one that begins


class _Outages(NamedTuple):
    number: int = 0  # so far; each start of a gateway ends one
    last_call: int = 0  # the `seq` of the last call before the latest one ended


def present_era(tables: Tables) -> int:
    return int(tables.db.execute(f"SELECT {ERA}").fetchone()[0])


def find_opened(tables: Tables, rollout_id: str) -> Opened | None:
    query = f"SELECT opening, era, {_IS_FINISHED} FROM openings WHERE rollout_id = ?"
    row = tables.db.execute(query, (rollout_id,)).fetchone()
    if row is None:
        return None
    return Opened(msgspec.json.decode(row[0], type=Opening), row[1], bool(row[2]))


def open_rollout(tables: Tables, opening: Opening, *, has_running_call: bool) -> Opened:
    """Raises ConflictError, unless the id is free, or this repeats an opening with no call yet."""
    rollout_id = opening.rollout_id
    earlier = find_opened(tables, rollout_id)
    era = earlier.era if earlier else present_era(tables)
    if has_running_call or _is_used(tables, rollout_id, era):
        raise ConflictError(
            f"Rollout {rollout_id!r} has already been played. Give each episode its own id, or "
            "after a restart from a checkpoint, discard the steps that are played again."
        )
    if earlier is None:
        opening = replace(opening, outages=_outages_so_far(tables).number)
        tables.db.execute(
            "INSERT INTO openings VALUES (?, ?, ?, ?, ?, ?)",
            (rollout_id, era, opening.run, opening.mode, opening.at, msgspec.json.encode(opening)),
        )
        return Opened(opening, era, is_finished=False)
    if _as_decided(opening) != _as_decided(earlier.opening):
        raise ConflictError(
            f"Rollout {rollout_id!r} is already open, with other values. Give each episode its "
            "own id."
        )
    return earlier


def _as_decided(opening: Opening) -> Opening:
    """Only what the trainer chose, without what the gateway has added."""
    return replace(opening, at=0.0, outages=0, pause_clock=0.0)


def _is_used(tables: Tables, rollout_id: str, era: int) -> bool:
    query = f"""
        SELECT EXISTS (SELECT 1 FROM calls WHERE rollout_id = ?1 AND era = ?2)
            OR EXISTS (SELECT 1 FROM rollouts WHERE rollout_id = ?1 AND {_KEPT})"""
    return bool(tables.db.execute(query, (rollout_id, era)).fetchone()[0])


def progress(tables: Tables, opened: Opened) -> Progress:
    """As far as the records tell."""
    rollout_id = opened.opening.rollout_id
    query = f"SELECT max(mode != 'judge'), max(is_drop) FROM calls {OF_EPISODE}"
    has_called, has_drop = tables.db.execute(query, (rollout_id, "", opened.era)).fetchone()
    row = _finished_row(tables, rollout_id, "")
    had_outage = row is not None and row.rollout.calls_before_outage is not None
    return Progress(has_called=bool(has_called), has_trouble=bool(has_drop) or had_outage)


def finish(
    tables: Tables, rollout: Rollout, *, must_be_open: bool = False, in_outage: bool = False
) -> Finished:
    """Record a rollout's end. To repeat that with equal values is fine. Raises ConflictError."""
    rollout_id = rollout.rollout_id
    if opened := find_opened(tables, rollout_id):
        rollout = _as_opened(rollout, opened.opening)
        era = opened.era
    elif must_be_open:
        raise ConflictError(
            f"Rollout {rollout_id!r} is not open: it was discarded, or never opened on this "
            "gateway's store. It is in no batch. Open a new one, and play it again."
        )
    else:
        era = present_era(tables)
        if rollout.attempt_id is None:
            rollout = replace(rollout, attempt_id=_only_attempt(tables, rollout_id, era))
    attempt_id = rollout.attempt_id or ""
    row = _finished_row(tables, rollout_id, attempt_id)
    is_repeat = row is not None
    if row:
        if row.is_marker:
            raise ConflictError(
                f"Rollout {rollout_id!r} was already finished, and that record was lost when the "
                "store was damaged. It is in no batch. Play it again under a new id."
            )
        _check_repeat(rollout, row.rollout)
    else:
        episode = EpisodeKey(rollout_id, attempt_id, era)
        if not opened:
            _check_not_discarded(tables, episode)
        lost_calls = int(tables.is_suspect(episode))
        opening = opened.opening if opened else None
        before_outage = _calls_before_outage(tables, episode, opening, in_outage=in_outage)
        rollout = replace(rollout, finished_at=time.time(), calls_before_outage=before_outage)
        insert_rollout(tables.db, rollout, era, lost_calls)
        row = _finished_row(tables, rollout_id, attempt_id)
        if row is None:
            raise DamageError("the index lacks a finish that was written")
        tables.check_count(episode, row.calls or 0)
    query = f"SELECT count(*) FROM calls {OF_EPISODE} AND seq <= ?"
    episode = EpisodeKey(rollout_id, attempt_id, row.era)
    (calls,) = tables.db.execute(query, (*episode, row.last_call)).fetchone()
    return Finished(attempt_id or None, calls, mode_of(tables.db, row), is_repeat)


def _finished_row(tables: Tables, rollout_id: str, attempt_id: str) -> RolloutRow | None:
    condition = f"rollout_id = ? AND attempt_id = ? AND {_KEPT}"
    return select_rollout(tables.db, condition, rollout_id, attempt_id)


def _as_opened(rollout: Rollout, opening: Opening) -> Rollout:
    if rollout.attempt_id:
        raise ConflictError(
            f"Rollout {rollout.rollout_id!r} was opened, so it has no attempts. Leave attempt_id "
            "out."
        )
    for name in _OPENED_FIELDS:
        if getattr(rollout, name) not in (None, getattr(opening, name)):
            raise ConflictError(
                f"Rollout {rollout.rollout_id!r} was opened with {name} "
                f"{getattr(opening, name)!r}. Leave {name} out of its finish."
            )
    return replace(
        rollout,
        **{name: getattr(opening, name) for name in _OPENED_FIELDS},
        task_id=opening.task_id,
        model=opening.model,
        sampling=opening.sampling,
        metadata=opening.metadata | rollout.metadata,
        opened_at=opening.at,
    )


def _check_repeat(rollout: Rollout, stored: Rollout) -> None:
    differing = [
        name for name in _FINISHED_FIELDS if getattr(rollout, name) != getattr(stored, name)
    ]
    if differing:
        raise ConflictError(
            f"Rollout {rollout.rollout_id!r} was already finished with group_id "
            f"{stored.group_id!r}, step {stored.step} and reward {stored.reward}, and this differs "
            f"in {', '.join(differing)}. Give each episode its own rollout id, or each try its own "
            "attempt id. After a restart from a checkpoint, discard the steps that are replayed."
        )


def _check_not_discarded(tables: Tables, episode: EpisodeKey) -> None:
    """Refuse the finish of an agent that went on playing after its rollout was discarded.

    Its later calls have the same ids as those of a new episode would. They differ in that the first
    of them goes on from a discarded call, where a new episode would start afresh.
    """
    own = "rollout_id = ? AND mode != 'judge'"
    latest_discarded = tables.call(
        f"{own} AND ? IN ('', attempt_id) AND era < ? ORDER BY seq DESC", *episode
    )
    if latest_discarded is None:
        return
    first = tables.call(f"{own} AND attempt_id = ? AND era = ? ORDER BY seq", *episode)
    if first is None or _goes_on_from(first, latest_discarded):
        raise ConflictError(
            f"Rollout {episode.rollout_id!r} was discarded while it ran, and is in no batch. Any "
            "run's discard takes all unfinished rollouts that have no run: open each with its run."
        )


def _goes_on_from(call: Call, earlier: Call) -> bool:
    if call.lineage is None or earlier.lineage is None:
        return False
    has_same_start = call.lineage.opening == earlier.lineage.opening
    return has_same_start and call.lineage.messages > earlier.lineage.messages


def _only_attempt(tables: Tables, rollout_id: str, era: int) -> str:
    """The attempt that is meant by a finish that names none. Discarded ones do not count."""
    rows = tables.db.execute(
        f"""SELECT DISTINCT attempt_id, mode FROM calls WHERE rollout_id = ?1 AND (
                era = ?2 OR EXISTS (
                    SELECT 1 FROM rollouts WHERE rollout_id = ?1 AND {_KEPT}
                        AND attempt_id = calls.attempt_id AND era = calls.era))""",
        (rollout_id, era),
    ).fetchall()
    # A judge's calls often name the rollout but no attempt, and some judges call as `val`.
    for wanted in ("train", "val", "judge"):
        attempts: list[str] = [attempt for attempt, mode in rows if mode == wanted]
        if len(attempts) > 1:
            raise ConflictError(
                f"Rollout {rollout_id!r} has {len(attempts)} attempts, and attempts never merge. "
                'Name the one to finish in attempt_id ("" for calls that named none).'
            )
        if attempts:
            return attempts[0]
    return ""


def discard(tables: Tables, run: str | None, from_step: int) -> Discarded:
    """Discard the run's rollouts from that step on, and the unfinished ones of it or of no run."""
    db = tables.db
    era = present_era(tables)
    # Rollouts that were never opened are only counted. Once the era is over, no finish takes them.
    (never_opened,) = db.execute(
        f"""SELECT count(*) FROM (
                SELECT rollout_id, attempt_id FROM calls WHERE rollout_id NOTNULL AND era = ?
                EXCEPT SELECT rollout_id, attempt_id FROM rollouts WHERE {_KEPT}
                EXCEPT SELECT rollout_id, '' FROM openings)""",
        (era,),
    ).fetchone()
    still_open = f"FROM openings WHERE (run IS ? OR run IS NULL) AND NOT {_IS_FINISHED}"
    for ids in db.execute(f"SELECT rollout_id, '', era {still_open}", (run,)).fetchall():
        tables.clear_suspicion(EpisodeKey(*ids))
    opened = db.execute(f"DELETE {still_open}", (run,)).rowcount
    replayed = f"run IS ? AND step >= ? AND {_KEPT}"
    their_ids = f"SELECT rollout_id FROM rollouts WHERE {replayed}"
    db.execute(f"DELETE FROM openings WHERE rollout_id IN ({their_ids})", (run, from_step))
    finished = db.execute(
        f"UPDATE rollouts SET discarded_at = ? WHERE {replayed}", (time.time(), run, from_step)
    ).rowcount
    steps.forget(tables, run, from_step)
    tables.set_state("era", era + 1)
    return Discarded(finished, opened + never_opened, era + 1)


def _outages_so_far(tables: Tables) -> _Outages:
    return _Outages(*tables.state("outages") or ())


def note_end_of_outage(tables: Tables) -> None:
    """An outage is a time in which the gateway could neither serve nor record a call.

    A gateway that is killed, or whose disk is full, keeps no record of the calls that fail. Their
    agents die, and would look as if they had crashed by themselves. So the store has a mark where
    the latest outage ended, and a rollout that was open across it says so when it finishes.
    """
    tables.set_state("outages", _with_one_more_outage(tables))


def _calls_before_outage(
    tables: Tables, episode: EpisodeKey, opening: Opening | None, *, in_outage: bool
) -> int | None:
    """How many of its calls precede the latest outage. None if it began after that."""
    outages = _with_one_more_outage(tables) if in_outage else _outages_so_far(tables)
    if opening is not None and opening.outages >= outages.number:
        return None
    query = f"SELECT count(*) FROM calls {OF_EPISODE} AND seq <= ?"
    calls: int = tables.db.execute(query, (*episode, outages.last_call)).fetchone()[0]
    if opening is None and not calls and not in_outage:  # only a call shows when it began
        return None
    return calls


def _with_one_more_outage(tables: Tables) -> _Outages:
    (last_call,) = tables.db.execute("SELECT coalesce(max(seq), 0) FROM calls").fetchone()
    return _Outages(_outages_so_far(tables).number + 1, last_call)
