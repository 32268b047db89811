import asyncio
import contextlib
import json
import random
import sqlite3
import time
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollfit.core.errors import StoreError
from rollfit.core.record import Call, Choice, Rollout, Timing
from rollfit.store import delta, lifecycle, schema
from rollfit.store.reader import Reader
from rollfit.store.rows import Codec
from rollfit.store.tables import EarlierCall, EpisodeKey, NewCall
from rollfit.store.writer import Writer
from tests.support.filling import Filler

NOT_RUNNING = {"has_running_call": False}
NOW = time.time() + 2 * 3600


@contextlib.contextmanager
def opened(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        schema.prepare(db, path)
        yield Filler(db)


def entry(rollout, ids, started_at=NOW):
    call = Call(id=uuid.uuid4().hex, rollout_id=rollout, timing=Timing(started_at=started_at))
    return NewCall(call, json.dumps(ids).encode(), json.dumps({"prompt": ids}).encode())


def noise(count, seed=0):
    return random.Random(seed).choices(range(50_000), k=count)


edits = st.tuples(st.sampled_from(["a", "b", None]), st.floats(0, 1.5), st.integers(0, 400))


@settings(max_examples=40)
@given(st.lists(edits, max_size=25))
def test_prompts_come_back_whole_however_they_grow_or_are_cut(tmp_path_factory, steps):
    path, latest, written = tmp_path_factory.mktemp("store") / "s.db", {}, []
    with opened(path) as tables:
        for seed, (rollout, kept, added) in enumerate(steps):
            old = latest.get(rollout, [])
            latest[rollout] = ids = old[: int(len(old) * kept)] + noise(added, seed)
            tables.insert(entry(rollout, ids))
            written.append(ids)
    for after in {0, len(written) // 2, max(0, len(written) - 1)}:
        with Reader(path) as reader:
            calls = [call for _, call in reader.calls(after=after)]
        assert [call.prompt_token_ids for call in calls] == written[after:]
        assert [call.request["prompt"] for call in calls] == written[after:]


@given(st.none() | st.lists(st.floats(allow_nan=False, width=32) | st.floats(allow_nan=False)))
def test_logprobs_keep_every_digit(logprobs):
    call = Call(id="c", choices=[Choice(logprobs=logprobs), Choice(logprobs=[-0.5])])
    assert Codec().decode(Codec().encode(call)).call == call


def test_size_grows_linearly_even_with_two_conversations_interleaved(tmp_path):
    def size(turns):
        with opened(tmp_path / f"{turns}.db") as tables:
            empty, conversations = tables.used_bytes(), [noise(300 * turns, s) for s in (1, 2)]
            for turn in range(1, turns + 1):
                for ids in conversations:
                    tables.insert(entry("r", ids[: 300 * turn]))
            return tables.used_bytes() - empty

    assert size(80) < 4.5 * size(20)


@pytest.mark.parametrize("room", [0, 2100, 30_000])
def test_prompts_come_back_whole_however_small_the_cache(tmp_path, monkeypatch, room):
    monkeypatch.setattr("rollfit.store.reader._CACHE_BYTES", room)
    written = [(name, noise(1000 * turn, ord(name))) for turn in (1, 2, 3) for name in "aab"]
    with opened(tmp_path / "s.db") as tables, Reader(tmp_path / "s.db") as reader:
        for name, ids in written:
            tables.insert(entry(name, ids))
        assert [(call.rollout_id, call.prompt_token_ids) for _, call in reader.calls()] == written


def test_earlier_calls_are_found_by_digest_within_their_attempt(tmp_path):
    with opened(tmp_path / "s.db") as tables:
        for name, attempt, digest in [("a", None, 1), ("b", "2", 1), ("c", None, 2)]:
            tables.insert(NewCall(Call(id=name, rollout_id="r", attempt_id=attempt), digest=digest))
        assert tables.calls_with_digest(EpisodeKey("r", "", 0), 1) == [
            EarlierCall("a", 0, None, False)
        ]
        assert [call.id for call in tables.calls_with_digest(EpisodeKey("r", "", 0), 2, 1)] == [
            "a",
            "c",
        ]


def test_a_call_after_the_finish_does_not_change_the_rollout(tmp_path):
    with opened(tmp_path / "s.db") as tables, Reader(tmp_path / "s.db") as reader:
        tables.insert(entry("r", [1]))
        assert reader.unfinished() == 1
        lifecycle.finish(tables, Rollout(rollout_id="r", reward=1))
        tables.insert(entry("r", [1, 2]))
        ((_, rollout),) = reader.rollouts()
        assert (len(rollout.calls), len(list(reader.calls("r"))), reader.unfinished()) == (1, 2, 0)
        tables.insert(entry(None, [1]))
        assert reader.stray_calls() == 2


def test_a_failed_commit_leaves_no_prompt_that_points_at_it(tmp_path):
    writer = Writer(tmp_path / "s.db")

    lost = entry("r", noise(1000))
    later = entry("r", noise(2000))._replace(ids_base=delta.Base(lost.call.id, 1000))

    def insert_then_fail(tables):
        tables.insert(lost)
        tables.db.execute("INSERT INTO state VALUES (NULL, NULL)")

    async def write():
        with pytest.raises(StoreError):
            await writer.submit(insert_then_fail)
        await writer.submit(lambda tables: tables.insert(later))

    asyncio.run(write())
    writer.close()
    with Reader(tmp_path / "s.db") as reader:
        assert [call.prompt_token_ids for _, call in reader.calls()] == [noise(2000)]


@pytest.mark.parametrize("opener", [Writer, Reader])
@pytest.mark.parametrize(
    ("change", "message"),
    [("user_version = 4", "format 4.*Upgrade rollfit"), ("application_id = 0", "not a rollfit")],
)
def test_a_newer_or_foreign_file_is_refused_and_left_alone(tmp_path, opener, change, message):
    path = tmp_path / "s.db"
    with opened(path) as tables:
        tables.db.execute(f"PRAGMA {change}")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=message):
        opener(path)
    assert path.read_bytes() == before
