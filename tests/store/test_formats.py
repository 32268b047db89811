"""What a released rollfit stored opens whole: as it is for reading, and migrated for serving."""

import ast
import contextlib
import json
import re
import shutil
import sqlite3
from pathlib import Path

import msgspec
import pytest

from rollfit.core.record import Call, Rollout
from rollfit.store import lifecycle, schema
from rollfit.store.reader import Reader
from rollfit.store.tables import Tables
from rollfit.store.writer import Writer
from tests.support import servers
from tests.support.clients import Agent, Fake
from tests.support.servers import ROOT
from tests.support.words import tool_loop

Contents = msgspec.defstruct("Contents", [("calls", list[Call]), ("rollouts", list[Rollout])])


def contents(path):
    with Reader(path) as reader:
        calls = [call for _, call in reader.calls()]
        rollouts = [rollout for _, rollout in reader.rollouts(discarded=True)]
    return Contents(calls, rollouts)


def holds(found, stored):
    """Every stored field has its value. Fields that came later may stand beside them."""
    if isinstance(stored, dict):
        return all(name in found and holds(found[name], stored[name]) for name in stored)
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


def assert_whole(path, format_version=1):
    stored = json.loads((ROOT / f"tests/data/store-format-{format_version}.json").read_bytes())
    assert holds(json.loads(msgspec.json.encode(contents(path))), stored)


def fixture(folder, format_version=1):
    """The files were written once, by a gateway of that format. Never write them again."""
    return Path(shutil.copy(ROOT / f"tests/data/store-format-{format_version}.db", folder / "s.db"))


def version_of(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_a_store_opens_whole_as_it_is_and_after_serving(tmp_path, format_version):
    path = fixture(tmp_path, format_version)
    before = path.read_bytes()
    assert_whole(path, format_version)
    with Reader(path) as reader:
        counts = reader.unfinished(), reader.stray_calls()
    assert path.read_bytes() == before

    Writer(path).close()
    assert version_of(path) == schema.FORMAT_VERSION
    assert_whole(path, format_version)
    with Reader(path) as reader:
        assert (reader.unfinished(), reader.stray_calls()) == counts


def test_a_store_of_format_3_has_its_images(tmp_path):
    with Reader(fixture(tmp_path, 3)) as reader:
        names = {image.file for _, call in reader.calls() for image in call.images}
        assert [reader.file(name)[:4] for name in names] == [b"\x89PNG"] * 4


@pytest.mark.parametrize("format_version", [1, 2])
def test_a_migrated_store_has_the_tables_of_a_new_one(tmp_path, format_version):
    def shape(path):
        Writer(path).close()
        with contextlib.closing(sqlite3.connect(path)) as db:
            names = db.execute("SELECT type, name FROM sqlite_master ORDER BY 2").fetchall()
            return [(n, db.execute(f"PRAGMA {kind}_info({n})").fetchall()) for kind, n in names]

    assert shape(fixture(tmp_path, format_version)) == shape(tmp_path / "new.db")


def test_a_migration_keeps_cursors_even_where_retention_took_the_latest(tmp_path):
    path = fixture(tmp_path)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        (cursor,) = db.execute("SELECT max(seq) FROM rollouts").fetchone()
        db.execute("DELETE FROM rollouts WHERE seq = ?", (cursor,))
        schema.prepare(db, path)
        lifecycle.finish(Tables(db), Rollout(rollout_id="new"))
    with Reader(path) as reader:
        assert [rollout.rollout_id for _, rollout in reader.rollouts(after=cursor)] == ["new"]


def test_a_kill_at_any_point_of_the_migration_loses_nothing(tmp_path):
    """A kill leaves the files as they are at that moment, so a copy of them stands for one."""
    path, kills = fixture(tmp_path), []

    def kill(*_, log_bytes=None):
        copy = tmp_path / f"killed-{len(kills)}.db"
        copy.write_bytes(original)  # nothing but a checkpoint writes to it
        Path(f"{copy}-wal").write_bytes(Path(f"{path}-wal").read_bytes()[:log_bytes])
        kills.append(copy)

    original = path.read_bytes()
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA cache_size = 1")  # so that unfinished work reaches the log
        db.execute("SELECT count(*) FROM calls").fetchone()
        db.set_trace_callback(kill)
        schema.prepare(db, path)
        for log_bytes in range(0, Path(f"{path}-wal").stat().st_size, 1500):
            kill(log_bytes=log_bytes)  # in the middle of a write
        assert path.read_bytes() == original

    formats = set()
    for copy in kills:
        assert_whole(copy)
        formats.add(version_of(copy))
        Writer(copy).close()
        assert_whole(copy)
    assert (formats, len(kills) > 25) == ({1, 2, 3}, True)


@pytest.mark.slow
def test_a_store_of_format_1_with_a_live_log_takes_new_calls(tmp_path):
    """As a kill leaves it: a rollout is running, and its call is only in the log."""
    path = tmp_path / "killed.db"
    with contextlib.closing(sqlite3.connect(fixture(tmp_path), isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("CREATE TEMP TABLE last AS SELECT * FROM calls WHERE rollout_id = 'b'")
        db.execute("DELETE FROM calls WHERE rollout_id = 'b'")
        db.execute("DELETE FROM rollouts WHERE rollout_id = 'b'")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        db.execute("INSERT INTO calls SELECT * FROM last")
        for suffix in ("", "-wal"):
            shutil.copy(tmp_path / f"s.db{suffix}", f"{path}{suffix}")
    stored = json.loads((ROOT / "tests/data/store-format-1.json").read_bytes())["calls"]
    assert holds(json.loads(msgspec.json.encode(contents(path).calls)), stored)

    with (
        servers.fake_vllm() as upstream,
        servers.rollfit(upstream.url, path) as gateway,
        Agent(gateway.url) as agent,
    ):
        assert holds(agent.calls(), stored)
        prompt = agent.chat(tool_loop(1), rollout="b").json()["prompt_token_ids"]
        assert agent.finish("b", reward=0, step=1).json()["calls"] == 2
        assert agent.open("a").status_code == 409
        call = agent.rollouts(step=1)[0]["calls"][-1]
        assert (call["prompt_token_ids"], call["weight_version"]) == (prompt, 1)
        # Its trainer had resumed, so calls are salted from the first.
        assert Fake(upstream).bodies[-1]["cache_salt"] == call["cache_salt"] is not None


def test_the_sql_has_nothing_that_an_old_sqlite_lacks():
    """Each of these came after 3.9, and Ubuntu 20.04 has 3.31."""
    newer = r"sqlite_schema|RETURNING|ON CONFLICT|STRICT|DROP COLUMN|NULLS |FILTER \(|OVER \(|->>"
    newer += r"|\b(iif|unixepoch)\(|IS DISTINCT|\w, \w+\) (=|IN) \("
    sources = (ROOT / "proxy/rollfit/store").rglob("*.py")
    nodes = [node for source in sources for node in ast.walk(ast.parse(source.read_text()))]
    texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    assert any("sqlite_master" in text for text in texts)
    assert [text for text in texts if re.search(newer, text)] == []
