"""Replicas that serve different models, and adapters that come and go."""

import gc
import logging
import uuid

import pytest

from rollfit.models.model import Model
from rollfit.training import Client
from tests.support.clients import padded
from tests.support.servers import MODEL, wait_for
from tests.support.words import tool_loop

BASE = {"id": MODEL, "root": MODEL, "max_model_len": 256}
JUDGE = {"id": "judge", "root": "/judge", "max_model_len": 1024}
ROLLOUTS = [None, *(f"r{n}" for n in range(12))]


def adapter(name):
    return {"id": name, "root": f"/{name}", "parent": MODEL}


def served_by(agent, model, headers=None):
    """Where a call of each rollout goes."""
    for rollout in ROLLOUTS:
        agent.chat(model=model, rollout=rollout, headers=headers).raise_for_status()
    return [call["upstream"] for call in agent.calls()[-len(ROLLOUTS) :]]


@pytest.fixture
def pair(serve, fake, other_fake, monkeypatch):
    """Gives a gateway that reads the lists only when a call makes it."""
    monkeypatch.setattr("rollfit.gateway.service._UPKEEP_SECONDS", 600)

    def start(**flags):
        agent, urls = serve([fake.url, other_fake.url], **flags), [fake.url, other_fake.url]
        agent.put("/rollfit/upstreams", json={"upstreams": urls}).raise_for_status()
        return agent

    return start


def test_a_judge_on_another_server_has_its_own_window_tokenizer_and_version(pair, fake, other_fake):
    other_fake.configure(models=[JUDGE], max_model_len=1024, version="0.32.0")
    agent = pair(tokenizer=MODEL)
    assert set(served_by(agent, MODEL)) == {fake.url}
    assert set(served_by(agent, "judge")) == {other_fake.url}
    for model in (MODEL, "judge"):
        agent.chat(padded(600), model=model)
    found = [(call["outcome"], call["window"], call["counted_by"]) for call in agent.calls()[-2:]]
    assert found == [("truncated", 256, "local"), ("passed", 1024, "server")]
    assert "/tokenize" not in fake.state["paths"]
    models = agent.get("/rollfit/status").json()["models"]
    assert [model["server_version"] for model in models] == ["0.20.2", "0.32.0"]
    assert [model["id"] for model in agent.get("/v1/models").json()["data"]] == [MODEL, "judge"]


def test_a_judge_whose_server_is_down_goes_to_no_other(pair, fake, other_fake):
    other_fake.configure(models=[JUDGE])
    agent = pair()
    other_fake.configure(down=True)
    agent.chat(model="absent")  # so the lists are read again
    calls = fake.state["calls"]
    assert {agent.chat(model="judge", rollout=each).status_code for each in ROLLOUTS} == {502}
    assert fake.state["calls"] == calls


def test_an_adapter_is_found_the_moment_that_it_is_loaded_or_moved(pair, fake, other_fake):
    agent = pair()
    for step in range(3):
        other_fake.configure(models=[BASE, adapter(f"step-{step}")])
        assert set(served_by(agent, f"step-{step}")) == {other_fake.url}
    assert fake.state["calls"] == 0
    assert {(call["window"], call["is_adapter"]) for call in agent.calls()} == {(256, True)}

    other_fake.configure(models=[BASE])
    fake.configure(models=[BASE, adapter("step-2")])
    assert set(served_by(agent, "step-2")) == {fake.url}
    fake.configure(models=[BASE])
    assert agent.chat(model="step-2").status_code == 404


def test_rollouts_stick_among_the_replicas_of_an_adapter_until_one_unloads_it(
    pair, fake, other_fake
):
    for each in (fake, other_fake):
        each.configure(models=[BASE, adapter("lora")])
    agent = pair()
    assert served_by(agent, "lora") == served_by(agent, "lora") == served_by(agent, MODEL)
    fake.configure(models=[BASE])
    assert set(served_by(agent, "lora")) == {other_fake.url}
    assert {note for call in agent.calls() for note in call["notes"]} == set()


def test_a_thousand_adapters_add_no_series_no_log_line_and_no_memory(serve, fake, caplog):
    agent = serve()
    agent.chat()
    caplog.set_level(logging.INFO, "rollfit")
    caplog.clear()

    def series():
        return agent.get("/metrics").text.count("\n")

    def models_alive():
        gc.collect()
        return sum(type(each) is Model for each in gc.get_objects())

    before = series(), models_alive()
    for step in range(50):
        names = [f"step-{step}-{number}" for number in range(20)]
        fake.configure(models=[BASE, *map(adapter, names)])
        agent.chat(model=names[0]).raise_for_status()
    assert (series(), caplog.text) == (before[0], "")
    assert models_alive() <= before[1] + 60
    assert agent.metric("rollfit_requests_total", model_name=MODEL) == 51
    assert fake.state["paths"]["/version"] < 10


def test_a_new_adapter_knows_of_its_bases_mismatch(serve, fake):
    agent = serve()
    fake.configure(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    agent.chat()
    fake.configure(models=[BASE, adapter("lora")])
    agent.chat(tool_loop(20), model="lora")
    assert [call["counted_by"] for call in agent.calls()] == ["local", "server"]


def test_an_adapter_is_its_bases_though_each_replica_keeps_that_at_its_own_path(
    pair, fake, other_fake
):
    fake.configure(models=[BASE | {"root": "/node-0/policy"}])
    other_fake.configure(models=[BASE | {"root": "/node-1/policy"}, adapter("lora")])
    agent = pair(tokenizer=MODEL)
    agent.open("opened", model="lora").raise_for_status()
    agent.chat(rollout="opened")
    assert (agent.call()["model"], agent.call()["counted_by"]) == ("lora", "local")
    assert agent.metric("rollfit_requests_total", model_name=MODEL) == 1


def test_a_replica_that_comes_later_is_asked_with_the_key_that_a_call_lent(serve, three_fakes):
    first, late, added = three_fakes
    for each in three_fakes:
        each.configure(api_key="vllm-key")
    late.configure(down=True)
    agent = serve([first.url, late.url], ready=False)
    key = {"authorization": "Bearer vllm-key"}
    assert set(served_by(agent, MODEL, key)) == {first.url}

    def takes_a_call(replica):
        return (
            agent.chat(rollout=uuid.uuid4().hex, headers=key).is_success and replica.state["calls"]
        )

    late.configure(down=False)
    wait_for(lambda: takes_a_call(late))
    agent.put("/rollfit/upstreams", json={"upstreams": [first.url, added.url]}).raise_for_status()
    wait_for(lambda: takes_a_call(added))


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_a_name_that_nobody_lists_never_reaches_the_judge(pair, other_fake, owner):
    other_fake.configure(models=[JUDGE | {"owned_by": owner}])
    agent = pair()
    assert {agent.chat(model="unloaded", rollout=each).status_code for each in ROLLOUTS} == {404}
    assert other_fake.state["calls"] == 0


def test_the_policy_stands_in_for_a_judge_only_where_no_other_model_is_served(pair, other_fake):
    def judged_by(agent):
        with Client(agent.url) as client, client.rollout(model=MODEL) as rollout:
            body = {"model": "grader", "messages": [{"role": "user", "content": "Grade it."}]}
            path = rollout.judge_url.removeprefix(agent.url)
            return agent.post(f"{path}/chat/completions", json=body).json().get("model")

    assert judged_by(pair()) == MODEL
    other_fake.configure(models=[JUDGE])
    assert judged_by(pair()) is None


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_a_gateway_that_lists_no_models_keeps_its_calls_beside_a_judge(
    pair, fake, other_fake, owner
):
    fake.configure(models=[], tokenize=False)
    other_fake.configure(models=[JUDGE | {"owned_by": owner}])
    agent = pair(tokenizer=MODEL, max_model_len=256)
    assert set(served_by(agent, "policy")) == set(served_by(agent, None)) == {fake.url}
    assert fake.bodies[-1]["return_token_ids"]
    for rollout in ROLLOUTS[1:]:
        agent.post(f"/api/rollouts/{rollout}/attempt/0/events", json={}).raise_for_status()
    assert not any(path.endswith("/events") for path in other_fake.state["paths"])
    (judge,) = agent.get("/rollfit/status").json()["models"]
    assert judge["counted_by"] == "server", "--tokenizer is not the judge's"

    fake.configure(down=True)
    assert {agent.chat(model="policy", rollout=each).status_code for each in ROLLOUTS} == {502}
    assert other_fake.state["calls"] == 0
