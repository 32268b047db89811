"""`rollfit serve` as a process, while things are done to its store."""

import contextlib
import os
import re
import resource
import shutil
import sqlite3
import subprocess
import time
from pathlib import Path

import pytest

from rollfit.store.reader import Reader
from rollfit.store.writer import Writer
from rollfit.training import BatchOptions, Client
from tests.store.damaging import GROUP, PAGE, overwrite, place_of, roots, write_run
from tests.support import servers
from tests.support.clients import Agent
from tests.support.servers import wait_for
from tests.support.words import tool_loop

pytestmark = pytest.mark.slow
OPTIONS = BatchOptions(max_prompt_tokens=1000, max_response_tokens=2000)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run/s.db"


@pytest.fixture
def gateway(fake, store, tmp_path, monkeypatch):
    """Starts the process, and gives its agent."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with contextlib.ExitStack() as stack:

        def start(path=store):
            server = servers.rollfit(fake.url, path)
            agent = stack.enter_context(Agent(stack.enter_context(server).url))
            agent.server = server
            return agent

        yield start


def stored(path):
    with Reader(path) as reader:
        return [call.id for _, call in reader.calls()]


def answered(agent, turns=3, rollout="r"):
    responses = [agent.chat(tool_loop(turn), rollout=rollout) for turn in range(turns)]
    return [response.headers["x-request-id"] for response in responses if response.is_success]


def unwritable(agent, fake):
    """Waits for every sign of it, and gives the reason."""
    reason = wait_for(lambda: agent.get("/ready").json()["reason"], 60)
    sent = fake.state["calls"]
    refused = agent.chat(rollout="r")
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "store_error")
    assert b"store_error" in agent.chat(stream=True).content
    assert fake.state["calls"] == sent
    assert agent.metric("rollfit_store_errors_total") >= 3
    assert f"ERROR {reason}" in agent.server.log
    return reason


def refusal(path, *before):
    """What a `rollfit serve` that must not start says."""
    server = servers.rollfit("http://127.0.0.1:1", path)
    ended = subprocess.run(
        [*before, *server.command], env=server.env, capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1), ended.stderr
    return ended.stderr


def put_another_in_its_place(store):
    write_run(other := store.with_name("other.db"))
    other.replace(store)


def copy_another_over_it(store):
    write_run(other := store.with_name("other.db"))
    shutil.copyfile(other, store)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Path.unlink, "s.db was deleted"),
        (put_another_in_its_place, "s.db was replaced"),
        (copy_another_over_it, "copied over its file|was truncated"),
    ],
)
def test_a_store_that_is_taken_away_stops_service_and_is_saved(gateway, fake, store, fault, cause):
    agent = gateway()
    ids = answered(agent)
    fault(store)
    ids += answered(agent)  # any that slip in before it is noticed
    reason = unwritable(agent, fake)
    assert re.search(cause, reason)
    assert agent.get("/rollfit/calls").json()["error"]["message"] == reason
    assert agent.finish("r", reward=1).status_code == 503
    agent.server.stop()

    copy = Path(re.search(r" in (\S+)\. Restart rollfit with --store", reason)[1])
    assert (stored(copy), copy.stat().st_mode & 0o077) == (ids, 0)
    if store.exists():
        with Reader(store) as reader:
            assert (len(list(reader.rollouts())), reader.losses.lines()) == (3 * GROUP, [])
    else:
        Writer(store, (alerts := []).append).close()
        assert f"saved as {copy}" in alerts[0]


def test_a_store_is_saved_again_if_its_folder_goes_too_even_just_before_the_end(gateway, store):
    agent = gateway()
    ids = answered(agent)
    store.unlink()
    wait_for(lambda: "is saved in" in agent.server.log)
    shutil.rmtree(store.parent)
    agent.server.stop()
    assert stored(re.findall(r"is saved in (\S+)\. ", agent.server.log)[-1]) == ids


def test_a_moved_store_is_whole_where_it_is_and_serves_again_once_back(gateway, fake, store):
    link = store.parent.parent / "link.db"
    link.symlink_to(store)
    agent, ids = gateway(link), []
    for name in (store, store.parent, link):
        ids += answered(agent)
        moved = name.rename(name.with_name("moved"))
        assert "was moved away" in unwritable(agent, fake)
        # A copy of the file alone, since any log stays behind.
        file = moved / "s.db" if moved.is_dir() else moved
        assert stored(shutil.copy(file, link.with_name(f"{len(ids)}.db"))) == ids
        moved.rename(name)
        wait_for(lambda: agent.get("/ready").is_success)
    ids += answered(agent)
    assert (stored(store), len(ids)) == (ids, 12)


@pytest.mark.parametrize("suffix", ["-wal", "-shm"])
def test_a_deleted_log_stops_service_and_loses_no_call(gateway, fake, store, suffix):
    agent = gateway()
    ids = answered(agent)
    Path(f"{store}{suffix}").unlink()
    ids += answered(agent)
    assert f"s.db{suffix}, which is part of it, was deleted" in unwritable(agent, fake)
    agent.server.stop(9)
    assert stored(store) == ids


def test_a_store_that_is_truncated_while_serving_stops_service(gateway, fake, store):
    write_run(store)
    agent = gateway()
    os.truncate(store, store.stat().st_size // 2)
    reason = unwritable(agent, fake)
    assert "s.db was truncated, from" in reason
    assert "step-0-rollout-0/0" in stored(re.search(r" are in (\S+)\. ", reason)[1])


def test_a_second_gateway_is_refused_under_any_name(gateway, store, tmp_path, monkeypatch):
    agent = gateway()
    ids = answered(agent)
    assert len(agent.calls()) == 3  # a reader that closes must not take the lock with it
    (tmp_path / "link.db").symlink_to(store)
    (tmp_path / "hard.db").hardlink_to(store)
    (tmp_path / "folder").symlink_to(store.parent)
    monkeypatch.chdir(tmp_path)
    for name in ("link.db", "hard.db", "folder/s.db", "run/../run/s.db"):
        Path(f"{store}-lock").unlink(missing_ok=True)
        assert f"another rollfit is serving from {tmp_path / name}," in refusal(name)
    ids += answered(agent)
    assert (stored("link.db"), len(ids)) == (ids, 6)


def test_sqlites_own_tools_are_no_fault(gateway, store):
    write_run(store)
    agent = gateway()
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("DELETE FROM calls WHERE rollout_id ISNULL")
        for statement in ("ANALYZE", "VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"):
            db.execute(statement)
    time.sleep(0.5)  # so that the next call has it looked at
    assert (len(answered(agent)), "ERROR" in agent.server.log) == (3, False)


def test_a_full_disk_refuses_calls_first_until_there_is_room_for_them(gateway, fake, store):
    agent = gateway()
    responses = [agent.chat(tool_loop(turns), rollout="r") for turns in range(4)]
    pid, log = agent.server.process.pid, Path(f"{store}-wal")
    # A limit on file size fails writes as a full disk does, and needs no mount.
    _, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (log.stat().st_size, hard))
    assert agent.chat(tool_loop(4), rollout="r").status_code == 503
    assert "no file may grow past" in unwritable(agent, fake)

    # Room for a few small writes is not enough, however many probes are made.
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (log.stat().st_size + 20_000, hard))
    assert agent.chat(messages="no list").status_code == 503
    errors = agent.metric("rollfit_store_errors_total")
    wait_for(lambda: agent.metric("rollfit_store_errors_total") >= errors + 2)
    assert "written again" not in agent.server.log

    resource.prlimit(pid, resource.RLIMIT_FSIZE, (hard, hard))
    wait_for(lambda: agent.get("/ready").is_success)
    responses.append(agent.chat(tool_loop(4), rollout="r"))
    prompts = [response.json()["prompt_token_ids"] for response in responses]
    assert [call["prompt_token_ids"] for call in agent.calls()] == prompts


def test_a_lock_and_a_want_of_descriptors_are_named_and_pass(gateway, store):
    agent = gateway()
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        assert "another program has it locked" in agent.chat().json()["error"]["message"]
    wait_for(lambda: agent.get("/ready").is_success)

    pid = agent.server.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    assert agent.calls() == []
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    assert "no file descriptors are left" in agent.get("/rollfit/calls").json()["error"]["message"]
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert len(answered(agent)) == 3


def test_a_store_that_cannot_be_served_is_left_alone_and_its_fault_named(store):
    write_run(store)
    size = store.stat().st_size
    os.truncate(store, size // 2)
    before = store.read_bytes()
    assert f"is truncated, to {size // 2} of its {size} bytes. Copy it again" in refusal(store)
    assert store.read_bytes() == before

    store.parent.chmod(0o555)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    assert "this user lacks the permission" in refusal(store.with_name("new.db"), *as_a_user)


def test_damage_while_serving_is_repaired_and_the_trainer_is_told(gateway, store, caplog):
    write_run(store)
    overwrite(store, 0, 2048, seed=1)
    agent = gateway()
    assert "is repaired. Calls lost: 0. Finishes lost: 0." in agent.server.log
    assert Path(f"{store}-damaged").exists()
    ids = answered(agent, rollout="running")
    with contextlib.closing(sqlite3.connect(store)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    for call_id in ("step-1-rollout-5/0", ids[2]):
        overwrite(store, place_of(store, call_id.encode()) + 70, size=8)

    with Client(agent.url) as client, pytest.warns(RuntimeWarning):
        client.finish("running", 1.0, step=1, group_id="g")
        metrics = client.batch(1, OPTIONS, expected=GROUP + 1).metrics
        assert (metrics["rollfit/rollouts"], metrics["rollfit/server_faults"]) == (GROUP + 1, 2)
        assert [call.drop_reason for call in client.rollouts(1)[-1].calls] == ["gateway_fault"]
        assert [call.id for call in client.calls("running")] == ids[:2]
    assert "not trained on: 2 ('step-1-rollout-5', 'running')" in caplog.text
    assert "Calls lost: 2." in agent.server.log
    page = agent.get("/rollfit/calls", params={"rollout_id": "step-1-rollout-5"}).json()
    assert (page["calls"], "lost one: 3" in page["lost"][0]) == ([], True)

    # What only the writer meets: the index in which each new call is entered.
    start = roots(store)["calls_by_episode"]
    overwrite(store, start, PAGE)
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("REPLACE INTO state VALUES ('probe', 1)")  # which empties the writer's cache
    assert len(answered(agent, rollout="later")) == 3
    assert agent.server.log.count("and is repaired") == 3
    assert "another rollfit" in refusal(store.with_name("s.db"))
