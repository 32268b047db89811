"""The policy answers for its own crashes, and never for its gateway's or its servers'."""

import asyncio
import dataclasses
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rollfit.engines.vllm import rendering
from rollfit.gateway.record import recorder
from rollfit.training import AsyncClient, Client, UntrainableError
from tests.gateway.test_trainer_client import OPTIONS, ask, play
from tests.support import servers
from tests.support.clients import CHAT, unread_request
from tests.support.servers import wait_for
from tests.support.words import user
from tests.training.records import advantages, metric, rewards, untrained


def four_die_and_four_go_on(client, begin_fault, end_fault):
    """Each would earn 1, and each has had one turn when the fault begins."""
    names = [client.open(group_id="task", step=1) for _ in range(8)]
    for name in names:
        ask(client.base_url(name)).raise_for_status()
    begin_fault()
    with pytest.raises(httpx.HTTPError):
        ask(client.base_url(names[0])).raise_for_status()
    end_fault()
    for name, reward in zip(names[:4], [None, None, 0.0, 1.0], strict=True):
        ask(client.base_url(name, mode="judge")).raise_for_status()
        client.finish(name, reward)
    for name in names[4:]:
        ask(client.base_url(name)).raise_for_status()
        client.finish(name, 1.0)
    batch = client.batch(1, OPTIONS, expected=8)
    assert set(batch["rollout_id"]) == set(names[4:])
    assert not batch["advantages"].any()
    assert (metric(batch, "dropped/outage"), metric(batch, "server_faults")) == (4, 4)
    assert untrained(batch) == {"server_fault": 16, "judge": 16}

    play(client, step=2)
    with client.rollout(group_id="task", step=2) as later:
        ask(later.base_url)
    assert rewards(client.batch(2, OPTIONS)) == [1, 0], "a later crash is the agent's own"


@pytest.mark.slow
def test_rollouts_that_a_killed_gateway_ended_leave_their_group(fake, tmp_path):
    with servers.rollfit(fake.url, tmp_path / "s.db") as server, Client(server.url) as client:
        four_die_and_four_go_on(client, lambda: server.stop(signal.SIGKILL), server.start)


@pytest.mark.slow
def test_rollouts_that_a_full_disk_ended_leave_their_group(fake, tmp_path):
    with servers.rollfit(fake.url, tmp_path / "s.db") as server, Client(server.url) as client:
        pid = server.process.pid
        _, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)

        def fill():
            size = (tmp_path / "s.db-wal").stat().st_size
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, hard))

        def make_room():
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (hard, hard))
            wait_for(lambda: httpx.get(f"{server.url}/ready").is_success)

        four_die_and_four_go_on(client, fill, make_room)


def test_a_rollout_that_finishes_while_calls_are_refused_leaves_its_group(serve, monkeypatch):
    agent = serve()
    client = Client(agent.url)
    play(client)
    with client.rollout(group_id="task", step=7) as rollout:
        ask(rollout.base_url)
        monkeypatch.setattr(agent.gateway.recorder, "_probe", lambda: asyncio.sleep(0))
        agent.gateway.recorder.failure = "The disk is full."
        assert ask(rollout.base_url).status_code == 503
    assert metric(client.batch(7, OPTIONS), "dropped/outage") == 1


def test_a_gateway_that_stood_still_had_an_outage(serve, monkeypatch):
    agent = serve()
    client = Client(agent.url)
    play(client)
    with client.rollout(group_id="task", step=7) as rollout:
        ask(rollout.base_url)
        monkeypatch.setattr(recorder, "_STANDSTILL_SECONDS", 3)
        agent.loop.call_soon_threadsafe(time.sleep, 3.1)
    assert metric(client.batch(7, OPTIONS), "dropped/outage") == 1


def test_an_outage_also_ends_rollouts_that_were_not_opened_or_had_no_call_yet(serve):
    agent = serve()
    agent.open("no call", step=1)
    for name in ("died", "went on"):
        agent.chat(rollout=name)
    agent = serve.restart(agent)
    for name in ("went on", "began later"):
        agent.chat(rollout=name)
        agent.finish(name, reward=1, step=1)
    for name in ("no call", "died"):
        agent.finish(name, step=1)
    found = Client(agent.url).samples(1, OPTIONS)
    assert {each.rollout.rollout_id: each.reason for each in found.rollouts} == {
        "no call": "outage",
        "died": "outage",
        "went on": None,
        "began later": None,
    }


def test_a_crash_gets_the_lowest_reward_and_a_cancellation_leaves_its_group(serve):
    url = serve().url

    async def episode(client, reward, raises=None):
        async with client.rollout(group_id="task", step=1) as rollout:
            await asyncio.to_thread(ask, rollout.base_url)
            played.append(rollout.id)
            if raises:
                raise raises
            if reward is None:
                await asyncio.Event().wait()
            rollout.reward = reward

    async def step():
        async with AsyncClient(url) as client:
            for reward in (1, 1, -2):
                await episode(client, reward)
            for error in (ValueError, asyncio.CancelledError):  # the agent's own
                with pytest.raises(error):
                    await episode(client, None, error)
            straggler = asyncio.create_task(episode(client, None))
            await asyncio.to_thread(wait_for, lambda: len(played) == 6)
            straggler.cancel()
            await asyncio.wait([straggler])
            return await client.batch(1, OPTIONS, expected=5)

    played = []
    batch = asyncio.run(step())
    assert rewards(batch) == [1, 1, -2, -2, -2]
    assert advantages(batch)[3] < 0
    assert (untrained(batch), metric(batch, "drop_rate")) == ({"cancelled": 4}, 0)


def test_a_step_in_which_no_agent_earned_a_reward_raises(serve):
    client = Client(serve().url)
    for _ in range(2):
        play(client, reward=None)
    with pytest.raises(UntrainableError, match="None of the 2 rollouts has a reward"):
        client.batch(7, OPTIONS)


def test_the_time_that_a_rollout_was_paused_outlives_a_restart(serve):
    agent = serve()
    with Client(agent.url, run="job") as client:
        client.pause()
        time.sleep(0.2)
        client.resume(1)
        name = client.open()
        assert client.progress(name).paused_seconds == 0
        client.pause()
        time.sleep(0.2)
    with Client(serve.restart(agent).url, run="job") as client:
        client.resume(2)
        seconds = client.progress(name).paused_seconds
        assert seconds == client.progress(name).paused_seconds >= 0.2


@pytest.mark.parametrize("is_hung", [True, False])
def test_giving_up_on_a_hung_server_is_its_fault_and_on_a_long_reply_the_policys(
    serve, fake, monkeypatch, is_hung
):
    monkeypatch.setattr("rollfit.gateway.send.trials._SILENT_SECONDS", 0.2)
    monkeypatch.setattr("rollfit.gateway.send.trials._TRIAL_SECONDS", 1 if is_hung else 60)
    agent = serve()
    client = Client(agent.url)
    play(client)
    (replica,) = agent.gateway.upstream.replicas.all
    fake.configure(hang=is_hung)
    probes = fake.state["probes"]
    body = {"model": servers.MODEL, "messages": [user("Hi.")], "fake": {"delay": 60}}
    names = [client.open(group_id="task", step=7) for _ in range(2)]
    paths = [f"/rollouts/{name}{CHAT}" for name in names]
    with unread_request(httpx.URL(agent.url).port, body, path=paths[0]):
        with unread_request(httpx.URL(agent.url).port, body, path=paths[1]):
            wait_for(lambda: len(replica.health.waiting) == 2)
            wait_for(lambda: replica.health.is_hung or fake.state["probes"] > probes + 1)
            wait_for(lambda: replica.health.is_hung == is_hung)
        agent.calls(2)
        for name in names:  # the agent of one has hung up, and that of the other still waits
            client.finish(name, None)
    found = client.samples(7, dataclasses.replace(OPTIONS, max_drop_rate=1))
    assert [scored.reward for scored in found.rollouts] == (
        [1, None, None] if is_hung else [1, 0, 0]
    )


def notes_of_a_call(agent, **fields):
    agent.chat(**fields).raise_for_status()
    return agent.calls()[-1]["notes"]


@pytest.mark.slow
def test_a_replica_that_refused_connections_has_no_loss_until_the_next_resume(serve):
    with servers.fake_vllm() as replica:
        servers.fetch(f"{replica.url}/fake/config", {"fail_paths": {"/metrics": 404}})
        agent = serve(replica.url)
        client = Client(agent.url)
        client.resume(40)
        trained = [play(client) for _ in range(2)]
        replica.stop(signal.SIGKILL)
        assert agent.chat().status_code == 502
        replica.start()
        play(client)
        client.resume(41)
        trained.append(play(client))
    batch = client.batch(7, OPTIONS)
    assert batch["rollout_id"][batch["response_mask"].any(axis=1)].tolist() == trained
    assert untrained(batch) == {"restarted_replica": 4}


def test_a_new_start_is_evidence_even_while_the_gateway_is_down_and_a_timeout_is_none(serve, fake):
    agent = serve(timeout=0.2)
    fake.configure(started_at=1000)
    Client(agent.url).resume(40)
    assert agent.chat(fake={"delay": 5}).status_code == 504
    agent = serve.restart(agent)
    assert notes_of_a_call(agent) == []
    agent.stop_gateway()
    fake.configure(started_at=2000)
    agent = serve.restart(agent)
    assert notes_of_a_call(agent) == ["restarted_replica"]
    assert notes_of_a_call(serve.restart(agent)) == ["restarted_replica"]


def test_other_replicas_get_the_calls_of_one_that_restarted(serve, fake, other_fake):
    agent = serve([fake.url, other_fake.url])
    Client(agent.url).resume(40)
    fake.configure(started_at=time.time() + 1)
    wait_for(lambda: agent.metric("rollfit_upstreams_restarted") == 1)
    for number in range(8):
        assert notes_of_a_call(agent, rollout=f"r{number}") == []
    assert (fake.state["calls"], other_fake.state["calls"]) == (0, 8)


def test_real_vllm_says_when_it_started(vllm_url, serve):
    agent = serve(vllm_url)
    Client(agent.url).resume(1)
    (replica,) = agent.gateway.upstream.replicas.all
    assert 0 < time.time() - wait_for(lambda: replica.started_at) < 7 * 86400
    assert notes_of_a_call(agent, max_tokens=1) == []


def test_a_restart_and_the_wait_for_its_tokenizer_count_as_time_paused(serve, monkeypatch):
    agent = serve()
    with Client(agent.url) as client:
        older = client.open()
    load, may_load = rendering.load_counter, threading.Event()
    monkeypatch.setattr(
        rendering, "load_counter", lambda *a, **k: may_load.wait() and load(*a, **k)
    )
    time.sleep(0.3)
    agent = serve.restart(agent, ready=False)
    with Client(agent.url) as client, ThreadPoolExecutor() as pool:
        try:
            assert client.progress(older).paused_seconds >= 0.3
            newer = client.open()
            call = pool.submit(ask, client.base_url(newer))
            wait_for(lambda: client.progress(newer).paused_seconds >= 0.3)
        finally:
            may_load.set()
        call.result().raise_for_status()
        assert client.progress(newer).paused_seconds == client.progress(newer).paused_seconds >= 0.3
        assert client.progress(client.open()).paused_seconds == 0
