"""A pause that lasts too long, cannot drain or is lost in a restart is never silent."""

import asyncio
import re
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rollfit.gateway import weights
from rollfit.training import AsyncClient, BatchOptions, Client, GatewayError
from tests.support import servers
from tests.support.clients import Agent
from tests.support.servers import wait_for

pytestmark = pytest.mark.filterwarnings("error:The rollfit at")


def status(agent):
    return agent.get("/rollfit/status").json()


def resume(agent, **body):
    answer = agent.post("/rollfit/resume", json=body).raise_for_status().json()
    return answer["was_paused"], answer["pause_lost"]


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

    assert resume(agent) == (True, False)
    assert [call.result().status_code for call in held] == [200] * 3
    assert agent.metric("rollfit_paused_seconds") == 0
    assert (status(agent)["paused_seconds"], status(agent)["held"]) == (0, 0)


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


def test_calls_after_a_lost_pause_have_no_known_version_until_the_resume(serve, caplog):
    agent = serve(long_pause=1)
    resume(agent, weight_version=1)
    agent.chat(rollout="before")
    agent.post("/rollfit/pause")
    agent = serve.restart(serve.restart(agent), long_pause=1)
    caplog.clear()
    wait_for(lambda: len(logged(caplog, "was paused when it last stopped")) >= 2)
    assert (status(agent)["pause_lost"], agent.metric("rollfit_pause_lost")) == (True, 1)
    agent.chat(rollout="between", stream=True)
    assert resume(agent, weight_version=2) == (False, True)
    agent.chat(rollout="after")
    assert (status(agent)["pause_lost"], agent.metric("rollfit_pause_lost")) == (False, 0)

    calls = agent.calls()
    assert [call["notes"] for call in calls] == [[], ["spans_update"], []]
    assert len({call["cache_salt"] for call in calls}) == 3
    for call in calls:
        agent.finish(call["rollout_id"], reward=1, step=0)
    options = BatchOptions(max_prompt_tokens=64, max_response_tokens=8)
    batch = Client(agent.url).batch(0, options)
    assert batch["weight_version_min"].tolist() == [1, -1, 2]
    assert status(serve.restart(agent))["pause_lost"] is False


def test_a_new_pause_does_not_hide_a_lost_one_and_a_retry_gets_the_same_answer(serve):
    agent = serve()
    agent.post("/rollfit/pause")
    agent = serve.restart(agent)
    agent.post("/rollfit/pause")
    first = {"weight_version": 1, "cache_salt": "first"}
    assert resume(agent, **first) == resume(agent, **first) == (True, True)
    agent = serve.restart(agent)
    assert resume(agent, **first) == (True, True)
    assert resume(agent, weight_version=1, cache_salt="second") == (False, False)
    agent.post("/rollfit/pause")
    assert resume(agent, **first) == resume(agent, **first) == (True, False)


def test_a_pause_that_the_store_failed_to_take_is_stored_later(serve, monkeypatch):
    agent = serve()
    expect_update, tries = weights.expect_update, []

    def fail_once(tables):
        tries.append(tables)
        if len(tries) == 1:
            raise sqlite3.OperationalError("database or disk is full")
        expect_update(tables)

    monkeypatch.setattr(weights, "expect_update", fail_once)
    assert agent.post("/rollfit/pause").json()["paused"]
    wait_for(lambda: len(tries) > 1)
    assert status(serve.restart(agent))["pause_lost"]


def test_a_trainer_is_told_when_another_ended_its_pause_and_not_otherwise(serve):
    agent = serve()
    client = Client(agent.url)
    for version in (1, 2):
        client.pause()
        client.resume(version)
        client.resume(version)
    client.pause()
    resume(agent)
    with pytest.warns(RuntimeWarning, match="another client resumed it"):
        client.resume(3)


def test_a_gateway_that_is_down_does_not_hide_the_lost_pause_of_another(serve):
    agent, down = serve(), serve()
    agent.post("/rollfit/pause")
    agent = serve.restart(agent)
    down.stop_gateway()
    client = Client([agent.url, down.url], retry_seconds=0)
    with pytest.warns(RuntimeWarning, match=agent.url), pytest.raises(GatewayError, match=down.url):
        client.resume(1)


@pytest.mark.slow
def test_the_trainer_is_told_which_gateway_was_killed_in_a_pause(serve, fake, tmp_path, caplog):
    steady = serve()
    folder = tmp_path / "volume"
    folder.mkdir()

    async def update(version, *, lose_store):
        async with AsyncClient([steady.url, server.url]) as client:
            assert await client.pause()
            server.stop(signal.SIGKILL)
            for file in folder.iterdir() if lose_store else ():
                file.unlink()
            server.start()
            agent.chat().raise_for_status()
            with pytest.warns(RuntimeWarning, match=f"at {server.url} lost its pause") as told:
                await client.resume(version)
            found = (await client.status()).values()
            assert [(each["paused"], each["weight_version"]) for each in found] == [
                (False, version)
            ] * 2
        (warning,) = (each for each in told if each.category is RuntimeWarning)
        assert str(warning.message) in caplog.messages
        return str(warning.message), agent.calls()[-1]

    with servers.rollfit(fake.url, folder / "s.db") as server, Agent(server.url) as agent:
        message, call = asyncio.run(update(1, lose_store=False))
        assert ("spans_update" in message, call["notes"]) == (True, ["spans_update"])
        assert "was paused when it last stopped" in server.log
        assert "Resumed after a lost pause" in server.log
        message, call = asyncio.run(update(2, lose_store=True))
        assert ("without its store" in message, call["weight_version"]) == (True, None)
