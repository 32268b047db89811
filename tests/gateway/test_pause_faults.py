"""A pause that lasts too long, cannot drain or is lost is never silent, and a restart ends none."""

import asyncio
import re
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rollfit.store.tables import Tables
from rollfit.training import AsyncClient, Client, GatewayError
from tests.support import servers
from tests.support.clients import Agent
from tests.support.servers import wait_for


def status(agent):
    return agent.get("/rollfit/status").json()


def resume(agent, **body):
    answer = agent.post("/rollfit/resume", json=body).raise_for_status().json()
    return answer["was_paused"]


def logged(caplog, pattern):
    return [found for message in caplog.messages if (found := re.search(pattern, message))]


def test_a_long_pause_is_warned_about_again_and_again(serve, caplog):
    agent = serve(long_pause=2)
    assert agent.metric("rollfit_long_pause_seconds") == 2
    agent.post("/rollfit/pause")
    pool = ThreadPoolExecutor(3)
    held = [pool.submit(agent.chat) for _ in range(3)]
    with pytest.raises(httpx.ReadTimeout):  # a call that leaves is held no more
        agent.post("/v1/completions", json={"prompt": "Hi."}, timeout=1)
    wait_for(lambda: len(logged(caplog, "with 3 calls held.*POST /rollfit/resume")) >= 2)
    ages = [int(found[1]) for found in logged(caplog, r"Paused for (\d+) s")]
    assert 2 <= ages[0] < ages[-1]

    agent.post("/rollfit/pause")  # asking again makes it no younger
    assert agent.metric("rollfit_paused_seconds") >= 4
    assert (status(agent)["paused_seconds"] >= 4, status(agent)["held"]) == (True, 3)

    assert resume(agent)
    assert [call.result().status_code for call in held] == [200] * 3
    assert agent.metric("rollfit_paused_seconds") == 0
    assert (status(agent)["paused_seconds"], status(agent)["held"]) == (0, 0)


def test_a_pause_is_long_only_once_its_trainer_stops_renewing_it(serve, caplog):
    agent = serve(long_pause=2)

    def renew():
        agent.post("/rollfit/pause")
        return agent.metric("rollfit_paused_seconds") > 3

    def alert_fires():
        return agent.metric("rollfit_paused_seconds") >= agent.metric("rollfit_long_pause_seconds")

    wait_for(renew)
    assert not alert_fires() and not logged(caplog, "Paused for")
    wait_for(lambda: alert_fires() and logged(caplog, "Paused for"))
    resume(agent)
    assert agent.metric("rollfit_long_pause_seconds") == 2


def test_a_pause_that_cannot_drain_names_the_oldest_calls(serve, fake, caplog):
    agent = serve(long_pause=0.1)
    fake.configure(hang=True)
    pool = ThreadPoolExecutor(6)
    running = []
    for number in range(6):
        running.append(pool.submit(agent.chat, rollout=f"r{number}"))
        wait_for(lambda: fake.state["running"] == len(running))
    assert status(agent)["waiting_for"] == []

    assert Client(agent.url).pause(0.1) is False
    for answer in (status(agent), agent.post("/rollfit/pause", json={"timeout": 0.1}).json()):
        named = answer["waiting_for"]
        assert [each["rollout_id"] for each in named] == ["r0", "r1", "r2", "r3", "r4"]
        assert named[0]["seconds"] > named[4]["seconds"] >= 0.1
    oldest = rf"\[call '?{named[0]['id']}'?, rollout 'r0'"
    assert logged(caplog, f"^The pause at {agent.url} .*: 6. {oldest}"), "in the trainer's log"
    assert logged(caplog, f"^The pause is still waiting for 6 calls.*{oldest}")
    wait_for(lambda: logged(caplog, f"^Paused for .* 0 calls held.*6 calls.*{oldest}"))

    fake.configure(hang=False)
    assert running[0].result().headers["x-request-id"] == named[0]["id"]
    assert Client(agent.url).pause()
    assert status(agent)["waiting_for"] == []


def test_a_gateway_that_restarts_in_a_pause_comes_back_paused(serve):
    agent = serve()
    resume(agent, weight_version=1)
    agent.chat()
    agent.post("/rollfit/pause")
    agent = serve.restart(serve.restart(agent))
    held = ThreadPoolExecutor(1).submit(agent.chat, stream=True)
    wait_for(lambda: status(agent)["held"] == 1)
    assert resume(agent, weight_version=2)
    assert held.result().status_code == 200
    before, after = agent.calls()
    assert [(call["weight_version"], call["notes"]) for call in (before, after)] == [
        (1, []),
        (2, []),
    ]
    assert before["cache_salt"] != after["cache_salt"]
    assert not status(serve.restart(agent))["paused"]


def test_a_resume_that_is_sent_again_gets_the_same_answer(serve):
    agent = serve()
    agent.post("/rollfit/pause")
    first = {"weight_version": 1, "cache_salt": "first"}
    assert resume(agent, **first) is resume(agent, **first) is True
    agent = serve.restart(agent)
    assert resume(agent, **first)
    assert not resume(agent, weight_version=1, cache_salt="second")


def test_a_pause_that_the_store_failed_to_take_is_stored_later(serve, monkeypatch):
    agent = serve()
    set_state, tries = Tables.set_state, []

    def fail_once(tables, name, value):
        if name == "gates":
            tries.append(value)
            if len(tries) == 1:
                raise sqlite3.OperationalError("database or disk is full")
        set_state(tables, name, value)

    monkeypatch.setattr(Tables, "set_state", fail_once)
    assert agent.post("/rollfit/pause").json()["paused"]
    wait_for(lambda: len(tries) > 1)
    assert status(serve.restart(agent))["paused"]


def test_a_trainer_is_stopped_when_another_ended_its_pause_early_and_not_otherwise(serve):
    agent = serve()
    client, other_rank = Client(agent.url), Client(agent.url)
    for version in (1, 2):
        client.pause()
        other_rank.pause()
        client.resume(version)
        other_rank.resume(version)
    client.pause()
    resume(agent)
    with pytest.raises(GatewayError, match=r"lost its pause.*discard"):
        client.resume(3)
    assert status(agent)["weight_version"] == 3


@pytest.mark.slow
def test_a_kill_in_a_pause_stops_the_trainer_only_if_the_store_went_too(serve, fake, tmp_path):
    steady = serve()
    folder = tmp_path / "volume"
    folder.mkdir()

    async def update(version, *, lose_store):
        async with AsyncClient([steady.url, server.url], run="job") as client:
            assert await client.pause()
            server.stop(signal.SIGKILL)
            for file in folder.iterdir() if lose_store else ():
                file.unlink()
            server.start()
            assert status(agent)["paused"] is not lose_store
            await client.resume(version)

    with servers.rollfit(fake.url, folder / "s.db") as server, Agent(server.url) as agent:
        asyncio.run(update(1, lose_store=False))
        with pytest.raises(GatewayError, match=f"at {server.url} lost its pause"):
            asyncio.run(update(2, lose_store=True))
        for each in (steady, agent):
            assert (status(each)["paused"], status(each)["weight_version"]) == (False, 2)
