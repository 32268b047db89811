"""Several upstreams, and none."""

import logging
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.clients import CHAT
from tests.support.servers import MODEL, free_port, wait_for
from tests.support.words import tool_loop, user

ROLLOUTS = [f"r{n}" for n in range(24)]


def placed(agent, rollouts):
    ids = [
        agent.chat(rollout=rollout).raise_for_status().headers["x-request-id"]
        for rollout in rollouts
    ]
    upstreams = {call["id"]: call["upstream"] for call in agent.calls()}
    return [upstreams[call] for call in ids]


@pytest.fixture
def pair(serve, fake, other_fake, caplog):
    """Gives a gateway in front of both fakes, and the rollouts whose home is the first."""
    caplog.set_level(logging.INFO, "rollfit")

    def start(**flags):
        agent = serve([fake.url, other_fake.url], **flags)
        replicas = agent.gateway.upstream.replicas.all
        wait_for(lambda: all(replica.models for replica in replicas))
        homes = zip(ROLLOUTS, placed(agent, ROLLOUTS), strict=True)
        return agent, [rollout for rollout, url in homes if url == fake.url]

    return start


def give_up(agent, rollout, **fields):
    body = {"model": MODEL, "messages": [user("Hi.")], **fields}
    records = len(agent.calls())
    with pytest.raises(httpx.ReadTimeout):
        agent.post(f"/rollouts/{rollout}{CHAT}", json=body, timeout=2)
    agent.calls(records + 1)


def test_a_rollout_sticks_moves_while_its_replica_is_down_and_returns(serve, fake, other_fake):
    agent, rollouts = serve([fake.url, other_fake.url]), [f"r{n}" for n in range(24)]
    wait_for(lambda: agent.metric("rollfit_upstreams", state="up") == 2)
    home = placed(agent, rollouts)
    assert set(home) == {fake.url, other_fake.url}
    assert placed(agent, rollouts) == home == placed(serve([other_fake.url, fake.url]), rollouts)
    other_fake.configure(down=True)
    assert placed(agent, rollouts) == [fake.url] * 24
    assert agent.metric("rollfit_upstreams", state="down") == 1
    other_fake.configure(down=False)
    wait_for(lambda: agent.metric("rollfit_upstreams", state="up") == 2)
    assert placed(agent, rollouts) == home


def test_it_starts_before_upstream_and_replicas_are_replaced_at_run_time(serve, fake, other_fake):
    agent = serve(f"http://127.0.0.1:{free_port()}", ready=False)
    assert "no upstream answers" in agent.get("/ready").json()["reason"]
    assert (agent.chat().status_code, agent.call()["drop_reason"]) == (502, "upstream_error")

    other_fake.configure(max_model_len=128)
    for urls, window in (([fake.url], 256), ([fake.url, other_fake.url], 128)):
        listed = agent.put("/rollfit/upstreams", json={"upstreams": [f"{url}/v1" for url in urls]})
        assert listed.json() == {"upstreams": urls}
        assert (agent.chat().status_code, agent.calls()[-1]["window"]) == (200, window)
    assert agent.get("/ready").status_code == 200
    for bad in ([], ["ftp://127.0.0.1"], "http://127.0.0.1:1"):
        assert agent.put("/rollfit/upstreams", json={"upstreams": bad}).status_code == 400
    assert agent.get("/rollfit/upstreams").json() == {"upstreams": urls}


def test_a_pool_full_of_stale_connections_fails_no_call(serve, fake):
    agent = serve()
    list(ThreadPoolExecutor(8).map(lambda _: agent.chat(fake={"gather": 8}), range(8)))
    fake.configure(stale=True)
    assert [agent.chat().status_code for _ in range(4)] == [200] * 4
    assert agent.metric("rollfit_upstreams", state="up") == 1


def test_a_replica_with_a_dead_engine_is_avoided_though_it_lists_models(serve, fake, other_fake):
    agent = serve([fake.url, other_fake.url])
    wait_for(lambda: agent.metric("rollfit_upstreams", state="up") == 2)
    fake.configure(dead=True)
    statuses = [agent.chat().status_code for _ in range(4)]
    assert statuses == [500, 500, 200, 200]
    assert placed(agent, [f"r{n}" for n in range(8)]) == [other_fake.url] * 8


@pytest.mark.parametrize(("fault", "stream"), [("hang", False), ("stall", True)])
def test_rollouts_leave_a_replica_that_never_answers_and_return_at_no_cost(
    pair, fake, other_fake, caplog, fault, stream
):
    agent, at_home = pair(timeout=2)
    fake.configure(**{fault: True})
    assert agent.chat(rollout=at_home[0], stream=stream).status_code == 504
    calls = fake.state["calls"]
    wait_for(lambda: placed(agent, at_home[:1]) and fake.state["probes"])
    assert set(placed(agent, at_home)) == {other_fake.url}
    assert fake.state["calls"] == calls

    fake.configure(**{fault: False})
    wait_for(lambda: placed(agent, at_home[:1]) == [fake.url])
    assert set(placed(agent, at_home)) == {fake.url}
    assert agent.metric("rollfit_drops_total") == 1
    assert caplog.text.count(f"{fake.url} is failing: its latest call timed out") == 1
    assert caplog.text.count(f"{fake.url} generates again") == 1


def test_a_pause_does_not_wait_for_a_trial(pair, fake, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.send.trials._TRIAL_SECONDS", 600)
    agent, at_home = pair(timeout=2)
    fake.configure(hang=True)
    agent.chat(rollout=at_home[0])
    wait_for(lambda: placed(agent, at_home[:1]) and fake.state["probes"])
    assert agent.post("/rollfit/pause", json={"timeout": 30}).json()["drained"]


def test_a_timeout_counts_though_a_pause_was_waiting_for_it(pair, fake, other_fake):
    agent, at_home = pair(timeout=2)
    fake.configure(hang=True)
    hung = ThreadPoolExecutor(1).submit(agent.chat, rollout=at_home[0])
    wait_for(lambda: fake.state["running"] or hung.done())
    assert agent.post("/rollfit/pause").json()["drained"]
    agent.post("/rollfit/resume")
    assert set(placed(agent, at_home)) == {other_fake.url}


def test_with_no_timeout_clients_that_give_up_show_a_hung_replica(pair, fake, other_fake):
    agent, at_home = pair()
    fake.configure(hang=True)
    for _ in range(2):
        give_up(agent, at_home[0])
    body = {"model": MODEL, "messages": [user("Hi.")]}
    agent.post(f"/rollouts/{at_home[0]}{CHAT}", json=body, timeout=30).raise_for_status()
    assert agent.calls()[-1]["upstream"] == other_fake.url


def test_cancelled_rollouts_are_not_held_against_a_replica_whose_replies_take_longer(serve, fake):
    agent = serve()
    agent.chat(fake={"delay": 10}).raise_for_status()

    def leave(_):
        with pytest.raises(httpx.ReadTimeout):
            agent.post(CHAT, json={"messages": [user("Hi.")], "fake": {"delay": 60}}, timeout=2)

    list(ThreadPoolExecutor(2).map(leave, range(2)))
    agent.calls(3)
    assert agent.metric("rollfit_upstreams_failing") == 0


def test_a_long_reply_that_times_out_moves_nobody(pair, fake):
    agent, at_home = pair(timeout=2)
    script = {"tokens": 200, "chunk_delay": 0.05}
    agent.chat(rollout=at_home[0], stream=True, fake=script)
    assert agent.calls()[-1]["drop_reason"] == "timeout"
    assert set(placed(agent, at_home)) == {fake.url}


@pytest.mark.parametrize(
    "script",
    [{"tokens": 9, "break_after": 3}, {"events": [{"error": {"message": "Dead.", "code": 500}}]}],
)
def test_a_replica_whose_streams_break_after_a_200_is_left(pair, fake, other_fake, script):
    agent, at_home = pair()
    fake.configure(probe={"status": 500})
    fake.script(script, script)
    for _ in range(2):
        agent.chat(rollout=at_home[0], stream=True)
    assert set(placed(agent, at_home)) == {other_fake.url}


def test_a_refusal_is_no_sign_that_the_engine_lives(pair, fake, other_fake):
    agent, at_home = pair()
    fake.configure(probe={"status": 500})
    fake.script({"status": 500}, {"status": 400}, {"status": 500})
    for _ in range(3):
        agent.chat(rollout=at_home[0])
    assert set(placed(agent, at_home)) == {other_fake.url}


def test_when_all_are_failing_calls_are_still_tried(pair, fake, other_fake):
    agent, _ = pair()
    for each in (fake, other_fake):
        each.configure(dead=True)
    assert {agent.chat(rollout=rollout).status_code for rollout in ROLLOUTS} == {500}
    for each in (fake, other_fake):
        each.configure(dead=False)
    assert {agent.chat(rollout=rollout).status_code for rollout in ROLLOUTS} == {200}


def test_nothing_waits_for_a_replica_whose_list_hangs(pair, fake, other_fake, monkeypatch):
    monkeypatch.setattr("rollfit.upstream.client._PROBE_SECONDS", 600)
    agent, _ = pair()
    agent.timeout = httpx.Timeout(30)
    fake.configure(hang_paths=["/v1/models"])
    assert agent.chat(model="absent").status_code == 404
    base = {"id": MODEL, "root": MODEL, "max_model_len": 256}
    other_fake.configure(models=[base, {"id": "new", "root": "/new", "parent": MODEL}])
    assert agent.chat(model="new").status_code == 200
    assert [model["id"] for model in agent.get("/v1/models").json()["data"]] == [MODEL, "new"]


def test_a_replica_that_generates_is_not_down_for_a_slow_list(pair, fake, monkeypatch):
    agent, at_home = pair()
    monkeypatch.setattr("rollfit.upstream.client._PROBE_SECONDS", 1)
    fake.configure(hang_paths=["/v1/models"])
    body = {"prompt": "a", "stream": True, "fake": {"tokens": 250, "chunk_delay": 0.1}}
    body["max_tokens"] = 250
    with agent.stream("POST", f"/rollouts/{at_home[0]}/v1/completions", json=body):
        asked = fake.state["paths"]["/v1/models"]
        wait_for(lambda: fake.state["paths"]["/v1/models"] >= asked + 2)
        assert agent.metric("rollfit_upstreams", state="down") == 0


def test_counts_leave_a_replica_whose_tokenize_hangs(pair, fake, other_fake, monkeypatch):
    for each in (fake, other_fake):
        each.configure(models=[{"id": MODEL, "root": "/none", "max_model_len": 256}])
    agent, at_home = pair()
    monkeypatch.setattr("rollfit.models.counting._SILENT_SECONDS", 1)
    fake.configure(hang_paths=["/tokenize"])
    agent.chat(tool_loop(20), rollout=at_home[0])
    monkeypatch.setattr("rollfit.models.counting._SILENT_SECONDS", 600)
    agent.timeout = httpx.Timeout(30)
    agent.chat(tool_loop(20), rollout=at_home[0])
    for call in agent.calls()[-2:]:
        assert (call["outcome"], call["counted_by"]) == ("truncated", "server")
        assert (call["upstream"], "refitted" in call["notes"]) == (fake.url, False)
