"""Keep the store within its limit, oldest first, and say what went."""

from collections import Counter
from typing import Literal, NamedTuple

from rollfit.store.tables import Tables

State = Literal["finished", "unfinished", "no_rollout"]

# An unfinished rollout this quiet has been abandoned; any other may still be running.
ABANDONED_AFTER = 24 * 3600
READ_WITHIN = 3600  # the time that the trainer gets to read a finished rollout
_ROWS_PER_PASS = 200  # calls wait behind a pass, so it is short


class Pass(NamedTuple):
    removed: Counter[State]  # calls
    resume_after: int | None  # None once the store is within its limit or nothing more may go
    over_limit: bool


def prune(tables: Tables, limit: int, now: float, after: int) -> Pass:
    db = tables.db
    removed: Counter[State] = Counter()
    query = "SELECT seq, rollout_id, attempt_id FROM calls WHERE seq > ? ORDER BY seq LIMIT ?"
    rows = db.execute(query, (after, _ROWS_PER_PASS)).fetchall()
    seen = set()
    for seq, rollout_id, attempt_id in rows:
        if tables.used_bytes() <= limit:
            return Pass(removed, None, False)
        key, where = (rollout_id, attempt_id), "WHERE rollout_id = ? AND attempt_id = ?"
        if rollout_id is None:
            removed["no_rollout"] += db.execute("DELETE FROM calls WHERE seq = ?", (seq,)).rowcount
        elif key not in seen:
            seen.add(key)
            latest = db.execute(f"SELECT max(started_at) FROM calls {where}", key).fetchone()[0]
            finished = db.execute(f"SELECT finished_at FROM rollouts {where}", key).fetchone()
            if finished and finished[0] <= now - READ_WITHIN:
                removed["finished"] += tables.remove(*key)
            elif not finished and latest < now - ABANDONED_AFTER:
                removed["unfinished"] += tables.remove(*key)
    over = tables.used_bytes() > limit
    return Pass(removed, rows[-1][0] if over and rows else None, over)
