"""What --max-store-bytes removes, and that work on a large store costs no more than on a small."""

import time

import pytest

from rollfit.core.record import Opening, Rollout
from rollfit.store import lifecycle, steps
from rollfit.store.reader import Reader
from rollfit.store.repair.salvage import suspect_unfinished
from rollfit.store.retention import Retention
from tests.store.test_store import NOT_RUNNING, NOW, entry, noise, opened


def prune(tables, limit, now):
    return Retention(limit).prune(tables, now)


def play(tables, name, step=0, *, at=NOW - 8000, finish=True):
    lifecycle.open_rollout(tables, Opening(rollout_id=name, step=step, at=at), **NOT_RUNNING)
    tables.insert(entry(name, [1, 2], at))
    if finish:
        lifecycle.finish(tables, Rollout(rollout_id=name))


def sqlite_steps(tables, work):
    counted = []
    tables.db.set_progress_handler(lambda: counted.append(1), 1)
    work()
    tables.db.set_progress_handler(None, 1)
    return len(counted)


def test_retention_spares_running_rollouts_and_counts_what_it_takes(tmp_path):
    with opened(tmp_path / "s.db") as tables, Reader(tmp_path / "s.db") as reader:
        ages = {"running": 9000, "done": 8000, "abandoned": 10**6, None: 8000}
        for turn in (1, 2):
            for name, age in ages.items():
                tables.insert(entry(name, noise(4000 * turn), NOW - age))
        tables.insert(entry(None, noise(10), NOW - 1))
        lifecycle.finish(tables, Rollout(rollout_id="done"))
        assert not prune(tables, tables.used_bytes(), NOW).removed
        tables.db.execute("BEGIN")
        assert "finished" not in prune(tables, 1, time.time()).removed
        tables.db.rollback()
        assert prune(tables, tables.used_bytes() - 1, NOW).removed == {"finished": 2}
        done = prune(tables, 1, NOW)
        assert (done.removed, done.is_over_limit) == ({"unfinished": 2, "no_rollout": 3}, True)
        tables.insert(entry("done", noise(9000)))  # its earlier prompts are gone
        left = [(call.rollout_id, call.prompt_token_ids) for _, call in reader.calls()]
        assert left == [("running", noise(4000)), ("running", noise(8000)), ("done", noise(9000))]


def test_retention_takes_a_discarded_episode_and_spares_the_one_that_has_its_id(tmp_path):
    with opened(tmp_path / "s.db") as tables, Reader(tmp_path / "s.db") as reader:
        lifecycle.open_rollout(tables, Opening(rollout_id="other run", run="b"), **NOT_RUNNING)
        for name in ("finished", "unfinished", "other run"):
            tables.insert(entry(name, noise(4000), NOW - 4000))
        lifecycle.finish(tables, Rollout(rollout_id="finished", step=1))
        assert (reader.unfinished(), reader.unfinished("a")) == (2, 1)
        lifecycle.discard(tables, None, 0)
        assert reader.unfinished() == 1
        for name in ("finished", "unfinished"):
            tables.insert(entry(name, noise(5000))._replace(era=1))
        assert (reader.unfinished(), reader.stray_calls()) == (3, 0)
        assert prune(tables, 1, NOW).removed == {"discarded": 2}
        left = [call.prompt_token_ids for _, call in reader.calls()]
        assert left == [noise(4000), noise(5000), noise(5000)]


def test_retention_takes_rollouts_that_never_had_a_call(tmp_path):
    with opened(tmp_path / "s.db") as tables:
        for name, age in {"abandoned": 10**6, "finished": 60, "waiting": 60}.items():
            opening = Opening(rollout_id=name, at=NOW - age, metadata={"task": "x" * 9000})
            lifecycle.open_rollout(tables, opening, **NOT_RUNNING)
        lifecycle.finish(tables, Rollout(rollout_id="finished"))
        tables.insert(entry("played", noise(100)))
        lifecycle.finish(tables, Rollout(rollout_id="played"))
        assert not prune(tables, tables.used_bytes() - 22_000, NOW).removed
        assert tables.db.execute("SELECT rollout_id FROM openings").fetchall() == [("waiting",)]
        assert tables.db.execute("SELECT rollout_id FROM rollouts").fetchall() == [("played",)]


def test_no_suspicion_outlasts_its_rollout(tmp_path):
    with opened(tmp_path / "s.db") as tables:
        play(tables, "finished", finish=False)
        play(tables, "abandoned", at=NOW - 10**6, finish=False)
        lifecycle.open_rollout(tables, Opening(rollout_id="idle", run="a", at=NOW), **NOT_RUNNING)
        suspect_unfinished(tables.db)
        query = "SELECT count(*) FROM state WHERE name LIKE 'suspect:%'"
        assert tables.db.execute(query).fetchone() == (3,)
        lifecycle.finish(tables, Rollout(rollout_id="finished"))
        assert prune(tables, 1, NOW).removed == {"finished": 1, "unfinished": 1}
        lifecycle.discard(tables, "a", 0)
        assert tables.db.execute(query).fetchone() == (0,)


def test_a_call_from_a_wrong_clock_holds_up_no_other(tmp_path):
    with opened(tmp_path / "s.db") as tables:
        play(tables, "next year", at=NOW + 3e7, finish=False)
        play(tables, "old")
        assert prune(tables, 1, NOW).removed == {"finished": 1}


@pytest.mark.parametrize("work", ["a little too much", "nothing may go", "soundness"])
def test_the_cost_does_not_grow_with_the_store(tmp_path, work):
    costs = []
    for rollouts in (400, 2000):
        with opened(tmp_path / f"{rollouts}.db") as tables:
            tables.db.execute("BEGIN")
            for number in range(rollouts):
                play(tables, f"{number:04}", number // 10, at=time.time(), finish=number != 75)
            assert steps.soundness(tables.db, None, 7).unfinished == 1
            jobs = {
                "a little too much": lambda: prune(tables, tables.used_bytes() - 2000, NOW),
                "nothing may go": lambda: prune(tables, 1, time.time()),
                "soundness": lambda: steps.soundness(tables.db, None, 7),
            }
            costs.append(sqlite_steps(tables, jobs[work]))
    assert costs[1] < 1.5 * costs[0]


def test_rollouts_that_must_stay_are_passed_once_a_minute(tmp_path):
    with opened(tmp_path / "s.db") as tables:
        tables.db.execute("BEGIN")
        for number in range(500):
            play(tables, str(number), finish=number >= 490)
        retention = Retention(1)
        passes = [retention.prune(tables, NOW) for _ in range(3)]
        assert [each.has_more for each in passes] == [True, True, False]
        assert passes[-1].removed == {"finished": 10}
        assert sqlite_steps(tables, lambda: retention.prune(tables, NOW + 2)) < 500
        lifecycle.finish(tables, Rollout(rollout_id="0"))
        assert retention.prune(tables, NOW + 61).removed == {"finished": 1}
