"""What rollfit itself sends again: how often, when, and what the record says of it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest

from tests.support.servers import MODEL, fetch, free_port, wait_for
from tests.support.words import tool_loop

both = pytest.mark.parametrize("stream", [False, True])
CRASH = {"break_after": 0}


def sends(fakes):
    return sum(fake.state["calls"] for fake in fakes)


def all_up(serve, fakes):
    agent = serve([fake.url for fake in fakes])
    wait_for(lambda: agent.metric("rollfit_upstreams", state="up") == len(fakes))
    return agent


@both
def test_a_call_that_breaks_every_connection_is_sent_twice_in_all(serve, three_fakes, stream):
    agent = all_up(serve, three_fakes)
    response = agent.chat(rollout="r", stream=stream, fake=CRASH)
    assert (response.status_code, sends(three_fakes)) == (502, 2)
    assert (agent.call()["drop_reason"], agent.call()["notes"]) == ("upstream_error", ["rerun"])


def test_after_a_lost_connection_the_resend_waits_out_the_pause(serve, three_fakes):
    agent = all_up(serve, three_fakes)
    agent.post("/rollfit/resume", json={"weight_version": 1})
    for fake in three_fakes:
        fake.script(CRASH | {"delay": 60})
    running = ThreadPoolExecutor(1).submit(agent.chat, rollout="r")
    (home,) = wait_for(lambda: [fake for fake in three_fakes if fake.state["running"]])
    agent.post("/rollfit/pause", json={"timeout": 0})
    fetch(f"{home.url}/pause", {})  # which ends its delay, and so its connection
    assert agent.post("/rollfit/pause").json()["drained"]
    fetch(f"{home.url}/resume", {})
    assert (sends(three_fakes), running.done()) == (1, False)

    agent.post("/rollfit/resume", json={"weight_version": 2})
    assert (running.result().status_code, sends(three_fakes)) == (200, 2)
    call = agent.call()
    assert (call["notes"], call["weight_version"], call["upstream"]) == (["rerun"], 2, home.url)


def test_a_replica_that_died_of_a_call_does_not_get_it_again(serve, three_fakes):
    agent = all_up(serve, three_fakes)
    agent.chat(rollout="r")
    (home,) = [fake for fake in three_fakes if fake.state["calls"]]
    home.configure(down=True)
    assert agent.chat(rollout="r").status_code == 200
    assert agent.calls()[-1]["upstream"] != home.url


def test_replicas_that_cannot_be_reached_are_passed_over_with_no_note(serve, fake, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.service._UPKEEP_SECONDS", 600)
    agent = serve([*(f"http://127.0.0.1:{free_port()}" for _ in range(3)), fake.url])
    for replica in agent.gateway.upstream.replicas.all:
        replica.up, replica.models = True, [MODEL]  # as if they had died since the last probe
    assert (agent.chat().status_code, fake.state["calls"]) == (200, 1)
    assert (agent.call()["notes"], agent.metric("rollfit_upstreams", state="down")) == ([], 3)


@both
def test_a_reply_that_broke_off_is_not_sampled_again(serve, fake, stream):
    script = {"events": [{"choices": []}] * 3, "break_after": 1}
    assert (serve().chat(stream=stream, fake=script).status_code, fake.state["calls"]) == (502, 1)


def test_a_stream_that_has_begun_is_not_sent_again_after_a_pause(serve, fake):
    agent = serve()
    body = {"prompt": "a", "stream": True, "fake": {"tokens": 200, "chunk_delay": 0.1}}
    with agent.stream("POST", "/v1/completions", json=body) as response:
        agent.post("/rollfit/pause", json={"timeout": 0})
        fetch(f"{fake.url}/pause", {})
        assert agent.post("/rollfit/pause").json()["drained"]
        agent.post("/rollfit/resume")  # or a resend would be held, and the test would hang
        assert b"aborted" in response.read()
    assert (agent.call()["drop_reason"], fake.state["calls"]) == ("aborted", 1)


def test_an_abort_with_no_pause_is_not_sent_again(serve, fake):
    response = serve().chat(fake={"finish_reason": "abort"})
    assert (response.status_code, fake.state["calls"]) == (503, 1)


def test_a_second_overflow_is_not_sent_again(serve, fake, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.service._UPKEEP_SECONDS", 600)
    agent = serve()
    fake.configure(max_model_len=64, stated_len=200)
    reply = agent.chat(tool_loop(4), max_tokens=8).json()
    assert (reply["rollfit"]["drop_reason"], fake.state["calls"]) == ("prompt_too_long", 2)
    assert agent.call()["notes"] == ["refitted"]


def test_a_count_on_the_server_outlives_a_stale_connection(serve, fake):
    fake.configure(models=[{"id": MODEL, "root": "/none", "max_model_len": 256}])
    agent = serve()
    agent.chat()
    fake.configure(stale=True)
    assert agent.chat(tool_loop(20)).headers["x-rollfit-outcome"] == "truncated"


@both
def test_a_reply_with_no_tokens_is_sampled_once_more(serve, fake, stream):
    agent, empty = serve(), {"token_ids": []}
    fake.script(empty, {}, empty, empty)
    assert [agent.chat(stream=stream).status_code for _ in range(2)] == [200, 502]
    assert [call["drop_reason"] for call in agent.calls()] == [None, "bad_output"]
    assert fake.state["calls"] == 4


def test_other_statuses_are_kept_and_not_retried(serve, fake):
    agent = serve()
    for status in (401, 403, 404, 429, 500, 503):
        response = agent.chat(
            fake={"status": status, "body": "No.", "headers": {"retry-after": "7"}}
        )
        assert (response.status_code, response.headers["retry-after"]) == (status, "7")
        assert response.json()["error"]["message"] == "No."
    assert fake.state["calls"] == agent.metric("rollfit_drops_total", reason="upstream_error") == 6


def test_only_a_connection_that_failed_before_any_reply_is_tried_again(serve, fake):
    agent = serve()
    fake.script({"break_after": 0})
    assert (agent.chat().status_code, fake.state["calls"]) == (200, 2)
    assert agent.call()["notes"] == ["rerun"]
    assert (agent.chat(fake={"break_after": 0}).status_code, fake.state["calls"]) == (502, 4)


@both
def test_a_call_aborted_during_a_pause_runs_again_after_it(serve, fake, stream):
    agent = serve()
    fake.script({"delay": 60})
    running = ThreadPoolExecutor(1).submit(agent.chat, stream=stream)
    wait_for(lambda: fake.state["running"])
    agent.post("/rollfit/pause", json={"timeout": 0})
    fetch(f"{fake.url}/pause", {})
    assert agent.post("/rollfit/pause").json()["drained"]
    fetch(f"{fake.url}/resume", {})
    agent.post("/rollfit/resume", json={"weight_version": "v2"})
    assert b"abort" not in running.result().content
    call = agent.call()
    assert (call["outcome"], call["weight_version"], call["notes"]) == ("passed", "v2", ["rerun"])
    assert len(call["choices"][0]["token_ids"]) == 4


def test_a_call_still_being_fitted_when_a_pause_begins_waits_for_the_resume(serve, fake):
    agent, counting, release = serve(), threading.Event(), threading.Event()
    counter = agent.gateway.models.known[0].counter

    def count_chat(*arguments, count=counter.count_chat):
        counting.set()
        assert release.wait(60)
        return count(*arguments)

    with mock.patch.object(counter, "count_chat", count_chat):
        running = ThreadPoolExecutor(1).submit(agent.chat, padding="a" * 300_000)
        assert counting.wait(60)
        agent.post("/rollfit/pause", json={"timeout": 0})
        release.set()
        assert (agent.post("/rollfit/pause").json()["drained"], fake.state["calls"]) == (True, 0)
    agent.post("/rollfit/resume", json={"weight_version": 2})
    assert running.result().status_code == 200
    assert (agent.call()["weight_version"], agent.call()["notes"]) == (2, [])


def test_a_503_is_sent_again_once_for_each_pause(serve, fake):
    agent = serve()
    fake.script(*[{"gather": 2, "status": 503}, {"gather": 2}] * 2)
    running = ThreadPoolExecutor(1).submit(agent.chat)
    for version in (1, 2):
        wait_for(lambda: fake.state["running"] or running.done())
        assert not running.done()
        agent.post("/rollfit/pause", json={"timeout": 0})
        fetch(f"{fake.url}/v1/completions", {"prompt": "a"})  # a second call lets the 503 go
        assert agent.post("/rollfit/pause").json()["drained"]
        agent.post("/rollfit/resume", json={"weight_version": version})
    assert running.result().status_code == 200
    assert (agent.call()["notes"], agent.call()["weight_version"]) == (["rerun"], 2)


def test_a_call_that_outlasts_a_resume_keeps_the_version_that_it_began_under(serve, fake):
    agent = serve()
    agent.post("/rollfit/resume", json={"weight_version": 1})
    running = ThreadPoolExecutor(1).submit(agent.chat, fake={"gather": 2})
    wait_for(lambda: fake.state["running"])
    agent.post("/rollfit/resume", json={"weight_version": 2})
    second = agent.chat(fake={"gather": 2})
    versions = {call["id"]: call["weight_version"] for call in agent.calls(2)}
    assert [versions[r.headers["x-request-id"]] for r in (running.result(), second)] == [1, 2]


def test_an_overflow_whose_fit_stays_the_same_is_not_sent_again(serve, fake):
    agent = serve()
    overflow = {"status": 400, "body": "This model's maximum context length is 9 tokens."}
    assert agent.chat(fake=overflow).headers["x-rollfit-drop-reason"] == "prompt_too_long"
    assert (fake.state["calls"], agent.call()["notes"]) == (1, [])


def test_with_no_replica_in_reach_each_is_tried_once_and_none_is_recorded(serve):
    tried = []

    def refuse(request):
        if request.url.path.endswith("completions"):
            tried.append(request.url.port)
        raise httpx.ConnectError("refused")

    urls = [f"http://127.0.0.1:{port}" for port in (1, 2, 3)]
    agent = serve(urls, transport=httpx.MockTransport(refuse), ready=False)
    assert (agent.chat(rollout="r").status_code, sorted(tried)) == (502, [1, 2, 3])
    assert (agent.call()["upstream"], agent.call()["notes"]) == (None, ["uncounted"])


def test_with_no_rollout_too_a_lost_call_stays_on_its_replica(serve, three_fakes):
    agent = all_up(serve, three_fakes)
    three_fakes[0].script(CRASH | {"delay": 0.5})
    running = ThreadPoolExecutor(1).submit(agent.chat)
    wait_for(lambda: three_fakes[0].state["calls"])
    agent.gateway.upstream.replicas.all[0].in_flight += 5  # it is now the busiest
    assert running.result().status_code == 200
    assert [fake.state["calls"] for fake in three_fakes] == [2, 0, 0]


def test_an_overflow_before_an_update_is_forgotten_after_it(serve, fake, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.service._UPKEEP_SECONDS", 600)
    agent = serve()
    fake.configure(max_model_len=128)
    fake.script({}, {"delay": 60})
    running = ThreadPoolExecutor(1).submit(agent.chat, tool_loop(4), max_tokens=8)
    wait_for(lambda: fake.state["calls"] == 2)
    agent.post("/rollfit/pause", json={"timeout": 0})
    fetch(f"{fake.url}/pause", {})
    assert agent.post("/rollfit/pause").json()["drained"]
    fetch(f"{fake.url}/resume", {})
    fake.configure(max_model_len=256)
    agent.put("/rollfit/upstreams", json={"upstreams": [fake.url]})
    agent.post("/rollfit/resume")
    assert running.result().headers["x-rollfit-outcome"] == "passed"
