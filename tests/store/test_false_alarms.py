"""What happens to a healthy store is neither taken for damage nor a reason to refuse calls."""

import asyncio
import contextlib
import os
import sqlite3
from functools import partial
from pathlib import Path

from rollfit.core.record import Call, Rollout
from rollfit.store import lifecycle, schema
from rollfit.store.reader import Reader
from rollfit.store.repair.watch import Watch
from rollfit.store.tables import NewCall, Tables
from rollfit.store.writer import Writer
from tests.store.damaging import PAGE, as_if_killed, overwrite, write_run


def connected(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


def test_a_kill_between_the_two_writes_of_a_commits_last_frame(tmp_path):
    path = tmp_path / "s.db"
    with connected(path) as db:
        schema.prepare(db, path)
        answered = []
        for number in range(12):
            Tables(db).insert(NewCall(Call(id=str(number), rollout_id="r")))
            killed = as_if_killed(path, f"{number}.db")
            # In a log that is used anew, an older page stands where the last was not yet written.
            log = killed.with_name(f"{killed.name}-wal")
            overwrite(log, log.stat().st_size - PAGE, PAGE, seed=number)
            Writer(killed, (alerts := []).append).close()
            with Reader(killed) as reader:
                assert ([call.id for _, call in reader.calls()], alerts) == (answered, [])
            answered.append(str(number))


def test_a_look_in_the_midst_of_the_checkpoint_that_ends_a_vacuum(tmp_path):
    write_run(path := tmp_path / "s.db")
    with connected(path) as db:
        db.executescript("DELETE FROM calls; PRAGMA wal_checkpoint(TRUNCATE)")
        with contextlib.ExitStack() as stack:
            files = [
                stack.enter_context(Path(f"{path}{end}").open()) for end in ("", "-wal", "-shm")
            ]
            watch = Watch(path, path, *(file.fileno() for file in files))
            before = path.stat().st_size
            db.executescript("VACUUM; PRAGMA wal_checkpoint")
            after = path.stat().st_size
            changes = []
            # A checkpoint writes the header first, and shortens the file last.
            for size in (before, after, after - PAGE):
                os.truncate(path, size)
                changes.append((change := watch.look()) and change.kind)
    assert changes == [None, None, "cut"]


def test_a_store_that_began_as_another_programs_empty_database(tmp_path):
    with connected(path := tmp_path / "s.db") as db:
        db.execute("PRAGMA journal_mode = WAL")

    async def play():
        for _ in range(2):  # the first empties the log, and the second looks at the file
            await writer.probe(1)

    with contextlib.closing(writer := Writer(path, (alerts := []).append)):
        asyncio.run(play())
    assert (alerts, list(tmp_path.glob("*rescued*"))) == ([], [])


def test_a_short_lock_delays_a_finish_and_no_read(tmp_path):
    async def play():
        db.execute("BEGIN IMMEDIATE")
        await writer.look()
        finished = writer.submit(partial(lifecycle.finish, rollout=Rollout(rollout_id="r")))
        await asyncio.sleep(0.3)
        db.rollback()
        return await finished

    path = tmp_path / "s.db"
    with contextlib.closing(writer := Writer(path)), connected(path) as db:
        assert not asyncio.run(play()).is_repeat
