"""Sampling as it is forwarded and recorded, and the salt that keeps weights' caches apart."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.clients import CHAT
from tests.support.servers import wait_for
from tests.support.words import user

APIS = {
    "/v1/chat/completions": {"messages": [user("Hi.")]},
    "/v1/completions": {"prompt": "Hi."},
    "/v1/responses": {"input": "Hi."},
    "/v1/messages": {"messages": [user("Hi.")]},
}
OWN = {"temperature": 0, "top_p": 0.5, "top_k": 3, "seed": 1, "logit_bias": {"5": 9}}
PINNED = {
    "temperature": 0.8,
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


def forwarded(fake):
    return {name: value for name, value in fake.bodies[-1].items() if name in OWN | PINNED}


def salt(agent, fake, **fields):
    agent.chat(**fields).raise_for_status()
    return fake.bodies[-1].get("cache_salt")


def resume(agent, **body):
    return agent.post("/rollfit/resume", json=body).raise_for_status().json()["cache_salt"]


def test_sampling_is_recorded_as_forwarded_on_every_api(serve, fake):
    agent = serve()
    for path, body in APIS.items():
        agent.post(path, json=body)
        agent.post(path, json=body | OWN)
        assert forwarded(fake) == OWN
    expected = [{}, OWN | {"logit_bias": '{"5":9}'}] * 4
    assert [call["sampling"] for call in agent.calls()] == expected
    assert not any(call["sampling_pinned"] for call in agent.calls())


def test_odd_sampling_values_are_recorded_in_bounded_room(serve):
    agent = serve()
    odd = {
        "temperature": "0.5",
        "seed": 10**30,
        "top_p": float("nan"),
        "bad_words": ["\ud800"] * 999,
    }
    agent.post(CHAT, content=json.dumps({"messages": [user("Hi.")], **odd})).raise_for_status()
    recorded = agent.call()["sampling"]
    assert (recorded["temperature"], recorded["seed"]) == (0.5, str(10**30))
    assert len(recorded["bad_words"]) == 256


@pytest.mark.parametrize("by", ["rollout", "gateway", "both"])
def test_a_pin_replaces_the_agents_sampling_on_every_api(serve, fake, by):
    flags = {"gateway": '{"temperature": 0.8}', "both": '{"top_k": 5}'}
    agent = serve(sampling=flags.get(by))
    agent.open("r", sampling=None if by == "gateway" else {"temperature": 0.8})
    for path, body in APIS.items():
        for own in ({}, OWN):
            agent.post(f"/rollouts/r{path}", json=body | own).raise_for_status()
            assert forwarded(fake) == PINNED
    assert [(c["sampling"], c["sampling_pinned"]) for c in agent.calls()] == [(PINNED, True)] * 8


def test_a_pins_stop_strings_join_the_agents_and_stay_in_the_text(serve, fake):
    agent = serve()
    agent.open("r", sampling={"stop": ["</a>", "</b>"]})
    for path, body in APIS.items():
        agent.post(f"/rollouts/r{path}", json=body).raise_for_status()
        assert fake.bodies[-1]["stop"] == ["</a>", "</b>"]
        assert fake.bodies[-1]["include_stop_str_in_output"] is True
    for own, expected in [("END", ["END", "</a>", "</b>"]), (["</b>"], ["</b>", "</a>"])]:
        agent.chat(rollout="r", stop=own).raise_for_status()
        assert fake.bodies[-1]["stop"] == expected
    agent.post("/rollouts/r/judge" + CHAT, json=APIS[CHAT]).raise_for_status()
    assert "stop" not in fake.bodies[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_repeats_the_sampling_that_was_used(serve, stream):
    agent = serve(sampling='{"temperature": 0.8}')
    reply = agent.post("/v1/responses", json={"input": "Hi.", "stream": stream, **OWN})
    if stream:
        response = json.loads(reply.text.rpartition("data: ")[2])["response"]
    else:
        response = reply.json()
    assert (response["temperature"], response["top_p"]) == (0.8, 1)


def test_the_gateways_pin_is_for_training_calls_only(serve, fake):
    agent = serve(sampling="{}")
    agent.open("val", mode="val")
    agent.open("pinned-val", mode="val", sampling={"temperature": 0})
    for rollout in (None, "unopened", "val", "unopened/val", "pinned-val"):
        agent.chat(rollout=rollout, temperature=0.3)
    assert [body["temperature"] for body in fake.bodies] == [1, 1, 0.3, 0.3, 0]


def test_once_the_trainer_has_resumed_every_call_is_salted(serve, fake):
    agent = serve()
    assert (salt(agent, fake), salt(agent, fake, cache_salt="own")) == (None, "own")
    drawn = resume(agent, weight_version=1)
    for path, body in APIS.items():
        for prefix in ("", "/val", "/judge"):
            agent.post(prefix + path, json=body)
            assert fake.bodies[-1]["cache_salt"] == agent.calls()[-1]["cache_salt"] == drawn


def test_the_agents_own_salt_still_keeps_its_cache_apart(serve, fake):
    agent, salts = serve(), []
    for version in (1, 2):
        resume(agent, weight_version=version)
        salts += [salt(agent, fake, cache_salt=own) for own in (None, "a", "b" * 128, "a")]
    assert (len(set(salts)), salts[1] == salts[3]) == (6, True)
    assert max(map(len, salts)) <= 128


def test_the_salt_is_new_whenever_the_weights_may_be(serve):
    agent = serve()
    salts = [resume(agent, weight_version=1)]
    assert resume(agent, weight_version=1, cache_salt="unneeded") == salts[0]
    salts += [resume(agent, weight_version=2), resume(agent), resume(agent, weight_version=1)]
    agent.post("/rollfit/pause")
    salts.append(resume(agent, weight_version=1))
    salts.append(agent.discard(from_step=0).json()["cache_salt"])
    salts.append(resume(serve(), weight_version=1))
    assert len(set(salts)) == 7
    assert resume(agent, weight_version=3, cache_salt="shared") == "shared"


def test_a_restart_keeps_the_salt_and_remembers_that_an_update_was_under_way(serve, fake):
    agent = serve()
    drawn = resume(agent, weight_version=1)
    agent = serve.restart(agent)
    assert salt(agent, fake) == resume(agent, weight_version=1) == drawn
    agent.post("/rollfit/pause")
    assert resume(serve.restart(agent), weight_version=1) != drawn


@pytest.mark.parametrize(("update", "at_end"), [({"weight_version": 2}, 2), ({}, 1)])
def test_a_call_that_outlives_an_update_records_both_versions(serve, fake, update, at_end):
    agent = serve()
    resume(agent, weight_version=1)
    running = ThreadPoolExecutor(1).submit(agent.chat, rollout="long", fake={"gather": 2})
    wait_for(lambda: fake.state["running"])
    resume(agent, **update)
    agent.chat(rollout="short", fake={"gather": 2})
    running.result()
    (long,), (short,) = (agent.calls(rollout_id=name) for name in ("long", "short"))
    fields = ("weight_version", "weight_version_at_end", "notes")
    assert [long[name] for name in fields] == [1, at_end, ["spans_update"]]
    assert [short[name] for name in fields] == [at_end, None, []]


@pytest.mark.parametrize(("timeout", "notes"), [(0, ["spans_update"]), (60, [])])
def test_a_call_that_a_pause_did_not_wait_for_is_noted(serve, fake, timeout, notes):
    agent = serve()
    running = ThreadPoolExecutor(1).submit(agent.chat, fake={"delay": 1})
    wait_for(lambda: fake.state["running"])
    agent.post("/rollfit/pause", json={"timeout": timeout})
    running.result()
    assert (agent.call()["notes"], agent.call()["weight_version_at_end"]) == (notes, None)
