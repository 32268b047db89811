"""A store's records: one line for each call, each finished rollout, and each file of a call's."""

import base64
import sqlite3
from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import asdict

from rollfit.core.errors import StoreError
from rollfit.core.packed import all_files_of
from rollfit.core.record import Call
from rollfit.core.request_text import files_named_in
from rollfit.core.wire import Json
from rollfit.review.export.replies import Selection
from rollfit.store.reader import Reader


def record_lines(reader: Reader, selection: Selection) -> Iterator[Json]:
    """With nothing selected, also the discarded rollouts and the calls of no finished one."""
    try:
        # A database with no name is a temporary file, so memory does not grow with what it holds.
        with closing(sqlite3.connect("")) as written:
            yield from _Records(reader, written).lines(selection)
    except sqlite3.OperationalError as error:
        raise StoreError(
            f"The export's temporary file failed ({error}). Point TMPDIR at a folder with room."
        ) from None


class _Records:
    def __init__(self, reader: Reader, written: sqlite3.Connection) -> None:
        self._reader = reader
        self._written = written
        for table in ("calls", "files"):
            written.execute(f"CREATE TABLE {table} (name TEXT PRIMARY KEY) WITHOUT ROWID")

    def lines(self, selection: Selection) -> Iterator[Json]:
        """Rollouts come first, so that on a live store none names a call that is missing."""
        reader = self._reader
        is_all = selection == Selection()
        for cursor, rollout in reader.rollouts(selection.step, run=selection.run, discarded=is_all):
            if not selection.has_reward_of(rollout):
                continue
            for call in rollout.calls:
                self._add("calls", call.id)
                yield from self._of_call(call)
            ids = [call.id for call in rollout.calls]
            lost = reader.losses.turns.get(cursor, 0)
            yield {"type": "rollout", **asdict(rollout), "calls": ids, "lost_calls": lost}
        if not is_all:
            return
        for cursor, bare in reader.calls(ids=False):
            query = "SELECT 1 FROM calls WHERE name = ?"
            is_written = self._written.execute(query, (bare.id,)).fetchone()
            if not is_written and (whole := reader.whole_call(cursor)):
                yield from self._of_call(whole)

    def _of_call(self, call: Call) -> Iterator[Json]:
        """A file comes once, before the first call that names it."""
        needed = all_files_of(call)
        for name in needed + files_named_in(call.request):
            if not self._add("files", name):
                continue
            if (data := self._reader.file(name)) is not None:
                yield {"type": "file", "sha256": name, "base64": base64.b64encode(data).decode()}
            elif call.rollout_id and name in needed:
                self._reader.losses.files[name] = call.rollout_id
        yield {"type": "call", **asdict(call)}

    def _add(self, table: str, name: str) -> bool:
        """Whether it is new."""
        query = f"INSERT OR IGNORE INTO {table} VALUES (?)"
        return bool(self._written.execute(query, (name,)).rowcount)
