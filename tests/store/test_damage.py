"""Damage costs only the damaged records, and the commands say which those are."""

import asyncio
import contextlib
import json
import os
import random
import re
import shutil
import sqlite3
import struct
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from rollfit.cli import main
from rollfit.core.errors import StoreError
from rollfit.core.record import Call, Rollout
from rollfit.store import lifecycle, retention, schema
from rollfit.store.reader import Reader
from rollfit.store.tables import NewCall, Tables
from rollfit.store.writer import Writer
from tests.store.damaging import (
    GROUP,
    PAGE,
    STEPS,
    TURNS,
    as_if_killed,
    overwrite,
    place_of,
    roots,
    rows_on_pages,
    write_run,
)
from tests.support.servers import ROOT

WIDTHS = ["--max-prompt-tokens", 1000, "--max-response-tokens", 2000]
PLACES = int(os.environ.get("TEST_DAMAGED_PLACES", 40))


@pytest.fixture
def run(capsys):
    """Runs `rollfit ...`, which must succeed, and gives its two outputs."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        assert exit.value.code == 0
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_run(path := tmp_path_factory.mktemp("whole") / "s.db")
    return path


@pytest.fixture
def store(original, tmp_path):
    return Path(shutil.copy(original, tmp_path))


def export(run, store, *flags):
    """Calls and rollouts by their ids, and what was said."""
    out, said = run("export", "--store", store, *flags)
    lines = [json.loads(line) for line in out.splitlines()]
    calls = {line["id"]: line for line in lines if line["type"] == "call"}
    rollouts = {line["rollout_id"]: line for line in lines if line["type"] == "rollout"}
    assert len(calls) + len(rollouts) == len(lines)
    return calls, rollouts, said


def trained(store, step):
    """The rollouts that a trainer gets with their calls, and the number that it gets without."""
    with Reader(store) as reader:
        parts = [part.packed for part in reader.packed(step)]
    whole = {each.rollout.rollout_id: each for each in parts if not each.calls[0].call.is_drop}
    return whole, len(parts) - len(whole), reader.losses.lines()


def test_2_kb_anywhere_cost_little_and_nothing_is_wrong_or_silent(run, original, store):
    calls, rollouts, said = export(run, original)
    assert (len(rollouts), said) == (STEPS * GROUP, "")
    steps = [trained(original, step)[0] for step in range(STEPS)]
    draw, costly = random.Random(1), 0
    for number in range(PLACES):
        shutil.copy(original, store)
        start = draw.randrange(original.stat().st_size - 2048)
        overwrite(store, start, seed=start if number % 2 else None)
        left, finished, said = export(run, store)

        assert left.items() <= calls.items(), start
        lost = calls.keys() - left.keys()
        rows = rows_on_pages(original, start)
        assert len(lost) <= rows * TURNS, start  # the later turns build on a call
        assert len(rollouts) - len(finished) <= min(rows, 18), start
        assert (f"built on a lost one: {len(lost)}" in said) == bool(lost), start
        if unfinished := len(rollouts) - len(finished):
            assert f"reward are lost to damage: {unfinished} " in said, start
        for name, rollout in finished.items():
            kept = [call for call in rollouts[name]["calls"] if call in left]
            assert rollout == rollouts[name] | {"calls": kept, "lost_calls": TURNS - len(kept)}

        for step, expected in enumerate(steps):
            whole, _, lines = trained(store, step)
            intact = [name for name in expected if finished.get(name) == rollouts[name]]
            assert whole == {name: expected[name] for name in intact}, start
            assert lines or whole == expected, start
        costly += bool(lost)
    assert costly > PLACES / 2


@pytest.mark.parametrize("seed", [None, 1])
def test_the_header_the_schema_inner_pages_and_indexes_cost_nothing(run, original, store, seed):
    calls, rollouts, _ = export(run, original)
    inner = {name: at for name, at in roots(original).items() if name.startswith(("call", "roll"))}
    leaf = place_of(original, b"step-1-rollout-7", kind=10) // PAGE * PAGE
    for start, size in [(0, PAGE), (30, 900), (leaf, PAGE), *((at, PAGE) for at in inner.values())]:
        shutil.copy(original, store)
        overwrite(store, start, size, seed)
        assert export(run, store)[:2] == (calls, rollouts), start
        assert len(trained(store, 1)[0]) == GROUP
    overwrite(store, 0, 2048, seed)
    before = store.read_bytes()
    assert export(run, store) == (
        calls,
        rollouts,
        f"rollfit export: The store {store} is damaged. All that is whole in it was read.\n",
    )
    assert store.read_bytes() == before


@pytest.mark.parametrize("column", ["ids", "record"])
def test_one_wrong_bit_costs_its_call_and_the_turns_built_on_it(run, original, store, column):
    name = "step-1-rollout-5"
    with contextlib.closing(sqlite3.connect(store)) as db:
        (blob,) = db.execute(f"SELECT {column} FROM calls WHERE id = ?", (f"{name}/1",)).fetchone()
    at = store.read_bytes().index(blob[len(blob) // 2 :][:24])
    store.write_bytes((data := store.read_bytes())[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])

    calls, rollouts, said = export(run, store)
    assert export(run, original)[0].keys() - calls.keys() == {f"{name}/1", f"{name}/2"}
    assert (rollouts[name]["calls"], rollouts[name]["lost_calls"]) == ([f"{name}/0"], 2)
    assert f"built on a lost one: 2, in the rollouts '{name}'." in said

    out, said = run(
        "batch", "--store", store, "--step", 1, "--out", store.parent / "b.npz", *WIDTHS
    )
    metrics = json.loads(out)
    assert (metrics["rollfit/rollouts"], metrics["rollfit/dropped/gateway_fault"]) == (GROUP, 1)
    assert np.load(store.parent / "b.npz")["response_mask"].sum() == (GROUP - 1) * TURNS * 8
    assert f"not trained on: 1 ('{name}')" in said
    assert "lost to damage" in "".join(run("report", "--store", store))


def test_a_wrong_reward_or_step_is_never_trained_on(run, original, store):
    name = "step-1-rollout-5"
    reward = export(run, original)[1][name]["reward"]
    overwrite(store, place_of(store, struct.pack(">d", reward)) + 3, size=1, seed=1)
    whole, withheld, lines = trained(store, 1)
    assert (len(whole), withheld, name in whole) == (GROUP - 1, 1, False)
    assert lines[-1] == f"Rollouts whose finish and reward are lost to damage: 1 ('{name}')."

    shutil.copy(original, store)
    # In the index, the step of one entry becomes a text, at which SQLite takes step 1 to end.
    entry = place_of(store, bytes([3, 9, 1, 2 * GROUP]), kind=10)
    store.write_bytes((data := store.read_bytes())[: entry + 1] + b"\x0d" + data[entry + 2 :])
    assert len(trained(store, 1)[0]) == GROUP


def test_a_rollout_is_checked_to_its_end_before_its_first_part_goes_out(store):
    overwrite(store, place_of(store, b"step-0-rollout-0/2") + 60, size=8)
    with Reader(store) as reader:
        part = next(reader.packed(0, most_bytes=1))
    assert ([each.call.drop_reason for each in part.packed.calls], part.next_call) == (
        ["gateway_fault"],
        0,
    )


def test_a_call_that_is_lost_with_its_index_entry_still_stops_its_rollout(tmp_path):
    path = tmp_path / "s.db"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        schema.prepare(db, path)
        for name in ("finished/0", "finished/1", "running/0", "running/1"):
            Tables(db).insert(NewCall(Call(id=name, rollout_id=name[:-2])))
        lifecycle.finish(Tables(db), Rollout(rollout_id="finished"))
    for start in (place_of(path, b"finished/1"), place_of(path, b"running/1")):
        overwrite(path, start, size=4)
    overwrite(path, roots(path)["calls_by_episode"], PAGE)
    overwrite(path, 0, 100)
    Writer(path).close()
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        lifecycle.finish(Tables(db), Rollout(rollout_id="running"))
    assert trained(path, None)[:2] == ({}, 2)


def test_what_retention_took_is_neither_brought_back_nor_called_lost(run, store):
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        schema.prepare(db, store)
        retention.Retention(store.stat().st_size * 3 // 4).prune(Tables(db), 2e9)
    calls, rollouts, _ = export(run, store)
    assert 0 < len(rollouts) < STEPS * GROUP
    overwrite(store, 0, PAGE)
    left, finished, said = export(run, store)
    assert (left, finished, "lost" in said) == (calls, rollouts, False)


def test_a_truncated_store_is_read_as_far_as_it_goes(run, original, store):
    size = store.stat().st_size
    os.truncate(store, size // 2)
    calls, rollouts, said = export(run, store)
    assert calls.items() <= export(run, original)[0].items()
    assert (len(calls) > GROUP * TURNS, len(rollouts)) == (True, GROUP)
    assert f"is truncated, to {size // 2} of its {size} bytes" in said


def killed_after_100_calls(folder, name):
    path = folder / "s.db"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        schema.prepare(db, path)
        for number in range(100):
            Tables(db).insert(NewCall(Call(id=str(number), rollout_id="r")))
        return as_if_killed(path, name)


@pytest.mark.parametrize("start", [0, 20_000])
def test_after_a_kill_a_garbled_log_does_not_hide_the_later_calls(run, tmp_path, start):
    killed = killed_after_100_calls(tmp_path, "killed.db")
    overwrite(f"{killed}-wal", start, seed=1)
    calls, _, said = export(run, killed)
    assert (len(calls) > 90, "is damaged" in said) == (True, True)
    Writer(killed).close()
    assert export(run, killed)[0] == calls


@pytest.mark.parametrize("renames", range(5))
def test_a_kill_at_any_point_of_a_repair_loses_nothing(run, tmp_path, monkeypatch, renames):
    store = killed_after_100_calls(tmp_path, "damaged.db")
    (tmp_path / "killed").mkdir()
    overwrite(f"{store}-wal", 0, seed=1)
    calls = export(run, store)[0]
    rename, done = Path.rename, []

    def copy_the_folder_as_a_kill_would_leave_it(source, target):
        if len(done) == renames:
            for file in tmp_path.glob("damaged.db*"):
                shutil.copy(file, tmp_path / "killed")
        done.append(source)
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", copy_the_folder_as_a_kill_would_leave_it)
    Writer(store).close()
    monkeypatch.undo()
    assert (len(calls) > 90, len(done)) == (True, 5)
    Writer(killed := tmp_path / "killed/damaged.db").close()
    assert export(run, killed)[0] == calls


@pytest.mark.parametrize("page", [512, 4096, 65536])
def test_a_store_that_was_given_another_page_size_is_repaired_too(run, original, store, page):
    with contextlib.closing(sqlite3.connect(store)) as db:
        db.executescript(f"PRAGMA journal_mode = DELETE; PRAGMA page_size = {page}; VACUUM")
    overwrite(store, 100, 200, seed=1)
    whole = export(run, original)[:2]
    assert export(run, store)[:2] == whole
    Writer(store).close()
    assert export(run, store) == (*whole, "")


def test_a_store_of_format_1_is_read_past_damage_too(run, tmp_path):
    released = ROOT / "tests/data/store-format-1.db"
    store = Path(shutil.copy(released, tmp_path))
    calls, rollouts, _ = export(run, store)
    starts, kept = range(0, store.stat().st_size - 2048, 1500), 0
    for start in starts:
        shutil.copy(released, store)
        overwrite(store, start, seed=start)
        left, finished, said = export(run, store)
        assert left.items() <= calls.items(), start
        assert said or (left, finished) == (calls, rollouts), start
        kept += len(left) / len(calls)
    assert kept > 0.8 * len(starts)


def test_a_record_from_a_newer_rollfit_is_not_called_damaged(store):
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        Tables(db).insert(NewCall(Call(id="c", notes=["not yet invented"])))
    with pytest.raises(SystemExit, match=r"from a newer rollfit.*Upgrade"):
        main(["export", "--store", str(store)])


def test_a_garbled_index_cannot_hide_a_call_from_its_finish(tmp_path):
    path = tmp_path / "s.db"
    writer = Writer(path)

    async def play():
        for number in range(3):
            new = NewCall(Call(id=str(number), rollout_id="running"))
            await writer.submit(lambda tables, new=new: tables.insert(new))
        await writer.probe(1)  # which empties the log
        overwrite(path, place_of(path, b"running", kind=10), size=1, seed=0)
        await writer.submit(lambda tables: tables.db.execute("PRAGMA shrink_memory"))
        return await writer.submit(partial(lifecycle.finish, rollout=Rollout(rollout_id="running")))

    with contextlib.closing(writer):
        assert (asyncio.run(play()).calls, writer.repairs) == (3, 1)


@pytest.mark.parametrize(("share", "later_calls"), [(0, 0), (0.5, 0), (0.5, 1)])
def test_a_truncated_log_is_noticed_and_its_rollouts_are_not_trained_on(
    tmp_path, share, later_calls
):
    writer, log = Writer(tmp_path / "s.db"), tmp_path / "s.db-wal"

    def insert(tables, calls):
        for number in range(calls):
            tables.insert(NewCall(Call(id=str(number), rollout_id="running")))

    def cut(tables):
        os.truncate(log, int(log.stat().st_size * share))
        insert(tables, later_calls)

    async def play():
        await writer.submit(partial(insert, calls=1))
        await writer.probe(1)  # which moves that call into the file
        for _ in range(9):
            await writer.submit(partial(insert, calls=1))
        await writer.look()
        await writer.submit(cut)
        await writer.look()

    with contextlib.closing(writer), pytest.raises(StoreError, match="wal was truncated") as error:
        asyncio.run(play())
    copy = re.search(r" are in (\S+)\. ", str(error.value))[1]
    with contextlib.closing(sqlite3.connect(copy, isolation_level=None)) as db:
        lifecycle.finish(Tables(db), Rollout(rollout_id="running"))
    assert trained(copy, None)[:2] == ({}, 1)
