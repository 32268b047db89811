"""Keep the store within its limit by removing the oldest rollouts, and say what went.

The work is done in short passes, because calls wait while the writer runs one. Rows are in the
order of time, so a pass reads each table from its old end, and stops at the first recent row. The
next pass goes on from there. How much the store holds therefore has no bearing on the cost.
"""

from collections import Counter
from typing import Literal, NamedTuple

from rollfit.store import steps
from rollfit.store.damage import LOST
from rollfit.store.schema import ERA
from rollfit.store.tables import OF_EPISODE, EpisodeKey, Tables

RemovedAs = Literal["finished", "unfinished", "discarded", "no_rollout"]

ABANDONED_AFTER = 24 * 3600  # an unfinished rollout that had a call since then may still be running
READ_WITHIN = 3600  # the time that the trainer gets to read a finished rollout
_LOOK_BACK_SECONDS = 60  # rows that had to stay are looked at again this often
_ROWS_PER_PASS = 200  # of each table

# Each query lists a row's number, its time and its episode. The marker of a lost row has the time
# of the repair, which is out of order, so it counts as old.
_LISTINGS = {
    "rollouts": f"""SELECT rowid, (checksum IS NOT {LOST}) * finished_at,
        rollout_id, attempt_id, era FROM rollouts""",
    "openings": "SELECT rowid, opened_at, rollout_id, '', era FROM openings",
    "calls": f"""SELECT rowid, (checksum IS NOT {LOST}) * started_at,
        rollout_id, attempt_id, era FROM calls""",
}


class Pass(NamedTuple):
    removed: Counter[RemovedAs]  # calls
    is_over_limit: bool
    has_more: bool  # another pass should follow at once


class Retention:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._last_seen = dict.fromkeys(_LISTINGS, 0)  # a row's number, for each table
        self._look_back_at = 0.0
        self._has_more = False

    def prune(self, tables: Tables, now: float) -> Pass:
        """Run one pass, on the writer's thread."""
        removed: Counter[RemovedAs] = Counter()
        if now >= self._look_back_at and not self._has_more:
            self._last_seen = dict.fromkeys(_LISTINGS, 0)
            self._look_back_at = now + _LOOK_BACK_SECONDS

        has_more = [self._prune_table(tables, table, now, removed) for table in _LISTINGS]
        if not any(has_more):
            has_more.append(self._prune_recent_lone_calls(tables, removed))
        is_over_limit = self._is_over_limit(tables)
        self._has_more = is_over_limit and any(has_more)
        return Pass(+removed, is_over_limit, self._has_more)  # `+` leaves out counts of 0

    def _is_over_limit(self, tables: Tables) -> bool:
        return tables.used_bytes() > self._limit

    def _prune_table(
        self, tables: Tables, table: str, now: float, removed: Counter[RemovedAs]
    ) -> bool:
        """Remove what the table's next rows lead to. Returns whether more old rows may follow."""
        if not self._is_over_limit(tables):
            return False
        query = f"{_LISTINGS[table]} WHERE rowid > ? ORDER BY rowid LIMIT {_ROWS_PER_PASS}"
        rows = tables.db.execute(query, (self._last_seen[table],)).fetchall()
        seen = set()
        for number, written_at, *ids in rows:
            # A time in the future comes from a wrong clock, and must not hold up the rows after it.
            is_recent = now - READ_WITHIN < written_at <= now + READ_WITHIN
            if is_recent or not self._is_over_limit(tables):
                return False
            self._last_seen[table] = number
            episode = EpisodeKey(*ids)
            if ids[0] is None:
                removed["no_rollout"] += _remove_call(tables, number)
            elif episode not in seen:
                seen.add(episode)
                # The other two tables are read only for the rollouts to which no call leads.
                is_its_turn = table == "calls" or not _has_calls(tables, episode)
                if is_its_turn and (removed_as := _removable_as(tables, episode, now)):
                    removed[removed_as] += _remove(tables, episode)
        return len(rows) == _ROWS_PER_PASS

    def _prune_recent_lone_calls(self, tables: Tables, removed: Counter[RemovedAs]) -> bool:
        """A call that names no rollout may go at any age. Returns whether more may follow."""
        query = f"SELECT seq FROM calls WHERE rollout_id ISNULL ORDER BY seq LIMIT {_ROWS_PER_PASS}"
        if not self._is_over_limit(tables):
            return False
        rows = tables.db.execute(query).fetchall()
        for (seq,) in rows:
            if self._is_over_limit(tables):
                removed["no_rollout"] += _remove_call(tables, seq)
        return len(rows) == _ROWS_PER_PASS


def _remove_call(tables: Tables, seq: int) -> int:
    return tables.db.execute("DELETE FROM calls WHERE seq = ?", (seq,)).rowcount


def _remove(tables: Tables, episode: EpisodeKey) -> int:
    """The last rollout of a step takes the step's record with it. Returns the number of calls."""
    query = f"SELECT run, step FROM rollouts {OF_EPISODE}"
    its_steps = tables.db.execute(query, episode).fetchall()
    calls = tables.remove(episode)
    for run, step in its_steps:
        steps.forget_if_empty(tables, run, step)
    return calls


def _has_calls(tables: Tables, episode: EpisodeKey) -> bool:
    query = "SELECT 1 FROM calls WHERE rollout_id = ? AND era = ? LIMIT 1"
    return bool(tables.db.execute(query, (episode.rollout_id, episode.era)).fetchone())


def _removable_as(tables: Tables, episode: EpisodeKey, now: float) -> RemovedAs | None:
    """None if the episode has to stay."""
    query = f"SELECT finished_at, discarded_at FROM rollouts {OF_EPISODE}"
    if row := tables.db.execute(query, episode).fetchone():
        finished_at, discarded_at = row
        if finished_at > now - READ_WITHIN:
            return None
        return "finished" if discarded_at is None else "discarded"

    query = f"""SELECT coalesce(
        (SELECT max(started_at) FROM calls {OF_EPISODE}),
        (SELECT opened_at FROM openings WHERE rollout_id = ?1 AND era = ?3))"""
    (active_at,) = tables.db.execute(query, episode).fetchone()
    if active_at <= now - READ_WITHIN and _was_discarded_unfinished(tables, episode):
        return "discarded"
    if active_at < now - ABANDONED_AFTER:
        return "unfinished"
    return None


def _was_discarded_unfinished(tables: Tables, episode: EpisodeKey) -> bool:
    query = f"""SELECT ?2 < {ERA}
        AND NOT EXISTS (SELECT 1 FROM openings WHERE rollout_id = ?1 AND era = ?2)"""
    return bool(tables.db.execute(query, (episode.rollout_id, episode.era)).fetchone()[0])
