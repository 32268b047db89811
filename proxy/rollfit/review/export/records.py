"""A store's records: one line for each call, and one for each finished rollout."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import asdict

from rollfit.core.errors import StoreError
from rollfit.core.wire import Json
from rollfit.review.export.replies import Selection
from rollfit.store.reader import Reader


def record_lines(reader: Reader, selection: Selection) -> Iterator[Json]:
    """With nothing selected, also the discarded rollouts and the calls of no finished one."""
    if selection != Selection():
        yield from _of_rollouts(reader, selection, discarded=False)
        return
    try:
        yield from _everything(reader)
    except sqlite3.OperationalError as error:
        raise StoreError(
            f"The export's temporary file failed ({error}). Point TMPDIR at a folder with room."
        ) from None


def _everything(reader: Reader) -> Iterator[Json]:
    # A database with no name is a temporary file, so memory does not grow with these ids.
    with closing(sqlite3.connect("")) as written:
        written.execute("CREATE TABLE calls (id TEXT PRIMARY KEY) WITHOUT ROWID")
        # Rollouts come first, so that on a live store none names a call that is missing.
        for line in _of_rollouts(reader, Selection(), discarded=True):
            if line["type"] == "call":
                written.execute("INSERT OR IGNORE INTO calls VALUES (?)", (line["id"],))
            yield line
        for cursor, bare in reader.calls(ids=False):
            if written.execute("SELECT 1 FROM calls WHERE id = ?", (bare.id,)).fetchone():
                continue
            if call := reader.whole_call(cursor):
                yield {"type": "call", **asdict(call)}


def _of_rollouts(reader: Reader, selection: Selection, *, discarded: bool) -> Iterator[Json]:
    """Each rollout follows its own calls."""
    for cursor, rollout in reader.rollouts(selection.step, run=selection.run, discarded=discarded):
        if not selection.has_reward_of(rollout):
            continue
        for call in rollout.calls:
            yield {"type": "call", **asdict(call)}
        ids = [call.id for call in rollout.calls]
        lost = reader.losses.turns.get(cursor, 0)
        yield {"type": "rollout", **asdict(rollout), "calls": ids, "lost_calls": lost}
