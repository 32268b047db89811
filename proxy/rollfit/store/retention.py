"""Keep the store within its limit, oldest first, and say what went."""

from collections import Counter
from typing import Literal, NamedTuple

from rollfit.store import steps
from rollfit.store.schema import ERA
from rollfit.store.tables import OF_EPISODE, EpisodeKey, Tables

State = Literal["finished", "unfinished", "discarded", "no_rollout"]

# An unfinished rollout this quiet has been abandoned; any other may still be running.
ABANDONED_AFTER = 24 * 3600
READ_WITHIN = 3600  # the time that the trainer gets to read a finished rollout
_ROWS_PER_PASS = 200  # calls wait behind a pass, so it is short


class Pass(NamedTuple):
    removed: Counter[State]  # calls
    resume_after: int | None  # None once the store is within its limit or nothing more may go
    over_limit: bool


def prune(tables: Tables, limit: int, now: float, after: int) -> Pass:
    """Look at the calls that follow the `seq` in `after`, and remove those that may go."""
    db = tables.db
    removed: Counter[State] = Counter()
    if after == 0 and tables.used_bytes() > limit:
        _remove_rollouts_with_no_call(tables, now)
    query = "SELECT seq, rollout_id, attempt_id, era FROM calls WHERE seq > ? ORDER BY seq LIMIT ?"
    rows = db.execute(query, (after, _ROWS_PER_PASS)).fetchall()
    seen = set()
    for seq, *ids in rows:
        if tables.used_bytes() <= limit:
            return Pass(removed, resume_after=None, over_limit=False)
        episode = EpisodeKey(*ids)
        if ids[0] is None:
            removed["no_rollout"] += db.execute("DELETE FROM calls WHERE seq = ?", (seq,)).rowcount
        elif episode not in seen:
            seen.add(episode)
            if state := _removable_as(tables, episode, now):
                removed[state] += _remove(tables, episode)
    if tables.used_bytes() <= limit:
        return Pass(removed, resume_after=None, over_limit=False)
    if rows:
        return Pass(removed, resume_after=rows[-1][0], over_limit=True)
    return Pass(removed, resume_after=None, over_limit=True)


def _remove(tables: Tables, episode: EpisodeKey) -> int:
    """With the record of its step, if it is that step's last. Returns its calls."""
    its_steps = tables.db.execute(
        f"SELECT run, step FROM rollouts {OF_EPISODE}", episode
    ).fetchall()
    calls = tables.remove(episode)
    for run, step in its_steps:
        steps.forget_if_empty(tables, run, step)
    return calls


def _removable_as(tables: Tables, episode: EpisodeKey, now: float) -> State | None:
    db = tables.db
    query = f"SELECT finished_at, discarded_at FROM rollouts {OF_EPISODE}"
    if row := db.execute(query, episode).fetchone():
        finished_at, discarded_at = row
        if finished_at > now - READ_WITHIN:
            return None
        return "finished" if discarded_at is None else "discarded"
    (latest,) = db.execute(f"SELECT max(started_at) FROM calls {OF_EPISODE}", episode).fetchone()
    if latest <= now - READ_WITHIN and _was_discarded_unfinished(tables, episode):
        return "discarded"
    if latest < now - ABANDONED_AFTER:
        return "unfinished"
    return None


def _was_discarded_unfinished(tables: Tables, episode: EpisodeKey) -> bool:
    query = f"""SELECT ?2 < {ERA}
        AND NOT EXISTS (SELECT 1 FROM openings WHERE rollout_id = ?1 AND era = ?2)"""
    return bool(tables.db.execute(query, (episode.rollout_id, episode.era)).fetchone()[0])


def _remove_rollouts_with_no_call(tables: Tables, now: float) -> None:
    """No call leads the search to these, such as those of an agent that never started."""
    has_no_call = """NOT EXISTS (
        SELECT 1 FROM calls WHERE calls.rollout_id = own.rollout_id AND calls.era = own.era)"""
    query = f"""
        SELECT rollout_id, attempt_id, era FROM rollouts AS own
        WHERE finished_at <= ? AND {has_no_call}
        UNION SELECT rollout_id, '', era FROM openings AS own
        WHERE opened_at < ? AND {has_no_call}
            AND rollout_id NOT IN (SELECT rollout_id FROM rollouts WHERE discarded_at IS NULL)"""
    for ids in tables.db.execute(query, (now - READ_WITHIN, now - ABANDONED_AFTER)).fetchall():
        _remove(tables, EpisodeKey(*ids))
