"""What a server's sampler does that no reply shows: its defaults, and raw logprobs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rollfit.gateway.send import trials
from rollfit.training import UntrainableError
from tests.gateway.trained import batch_of, list_marked_model, notes
from tests.support import servers
from tests.support.clients import Fake, unread_request
from tests.support.servers import wait_for
from tests.support.tiny_model import DEFAULTS
from tests.support.words import user
from tests.training.records import untrained

COOL = {"temperature": 0.7}
RAW = ["raw_logprobs"]


def test_a_neutral_model_is_trained_with_no_pin_and_no_probe(serve, fake):
    agent = serve()
    agent.chat(rollout="r")
    assert (agent.call()["default_sampling"], fake.state["probes"]) == ({}, 0)
    assert untrained(batch_of(agent, "r")) == {}


def test_a_field_that_is_left_out_counts_as_the_models_default(serve, fake, tmp_path):
    list_marked_model(fake, tmp_path, top_p=0.8, temperature=1.0)
    agent = serve()
    agent.chat(rollout="leaves-out", temperature=1)
    agent.chat(rollout="names", top_p=1)
    agent.chat(rollout="names-too", top_p=1)
    assert [call["default_sampling"] for call in agent.calls()] == [{"top_p": 0.8}] * 3
    assert untrained(batch_of(agent, "leaves-out", "names", "names-too")) == {"other_sampling": 4}


@pytest.mark.parametrize(
    ("stated", "rendered", "expected"),
    [(DEFAULTS, {"temperature": 1.0, "top_k": 0}, {}), ({}, COOL | {"max_tokens": 1}, COOL)],
)
def test_the_servers_own_word_beats_the_file(serve, fake, tmp_path, stated, rendered, expected):
    list_marked_model(fake, tmp_path, **stated)
    fake.configure(rendered_sampling=rendered)
    agent = serve()
    agent.chat()
    assert agent.call()["default_sampling"] == expected


@pytest.mark.parametrize("card", [{"root": "/elsewhere", "max_model_len": 256}, {}])
def test_defaults_are_unknown_without_the_file_or_behind_a_gateway(serve, fake, card):
    fake.configure(models=[{"id": servers.MODEL, **card}])
    agent = serve(**({} if card else {"tokenizer": servers.MODEL, "max_model_len": 256}))
    agent.chat(rollout="r")
    assert agent.call()["default_sampling"] is None
    assert untrained(batch_of(agent, "r")) == {}


def test_the_first_calls_share_one_probe_and_only_shaped_ones_are_noted(serve, fake):
    fake.configure(raw_logprobs=True)
    agent = serve()
    agent.chat(temperature=1, seed=3)
    agent.chat(temperature=0)
    agent.chat(headers={"x-rollout-mode": "val"}, **COOL)
    assert fake.state["probes"] == 0
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: agent.chat(stream=number < 4, **COOL), range(8)))
    agent.chat(temperature=1)
    assert notes(agent) == [[]] * 3 + [RAW] * 8 + [[]]
    assert fake.state["probes"] == 2  # a greedy call and a cold one


@pytest.mark.parametrize(
    "probe",
    [{"status": 400}, {"status": 500}, {"no_ids": True}, {"logprobs": [-0.7, 0, 0, 0]}],
    ids=["refused", "failed", "no ids", "one tie"],
)
def test_a_probe_that_proves_nothing_is_no_alarm_and_is_not_sent_for_ever(serve, fake, probe):
    fake.configure(raw_logprobs=True, probe=probe)
    agent = serve(sampling=COOL)
    for _ in range(6):
        agent.chat().raise_for_status()
    assert notes(agent) == [[]] * 6
    assert fake.state["probes"] <= 3


def test_a_pause_ends_a_probe_and_it_runs_again_afterwards(serve, fake):
    fake.configure(raw_logprobs=True, hang=True)
    agent = serve(sampling=COOL)
    running = ThreadPoolExecutor(1).submit(agent.chat)
    wait_for(lambda: fake.state["probes"])
    assert agent.post("/rollfit/pause").json()["drained"]
    fake.configure(hang=False)
    assert (fake.state["probes"], fake.state["calls"]) == (1, 0)
    agent.post("/rollfit/resume")
    running.result().raise_for_status()
    assert notes(agent) == [RAW]


def test_an_agent_that_leaves_a_probe_of_a_hung_server_is_not_blamed(serve, fake, monkeypatch):
    for limit in ("_SILENT_SECONDS", "_TRIAL_SECONDS"):
        monkeypatch.setattr(trials, limit, 0.2)
    fake.configure(hang=True)
    agent = serve(sampling=COOL)
    with unread_request(agent.base_url.port, {"messages": [user("Hi.")]}):
        wait_for(lambda: agent.gateway.upstream.replicas.all[0].health.is_hung)
    assert (agent.call()["drop_reason"], fake.state["calls"]) == ("upstream_error", 0)


def test_a_replaced_or_restarted_server_is_probed_anew(serve, fake):
    agent = serve(sampling=COOL)
    agent.chat()
    port = servers.free_port()
    for is_raw in (True, False):
        with servers.fake_vllm(port=port) as server:
            Fake(server).configure(raw_logprobs=is_raw)
            if is_raw:
                agent.put("/rollfit/upstreams", json={"upstreams": [server.url]}).raise_for_status()
            agent.chat().raise_for_status()
        wait_for(lambda: agent.gateway.upstream.replicas.down)
    assert notes(agent) == [[], RAW, []]


def test_real_vllms_raw_logprobs_are_found_and_raised(serve, vllm_url):
    agent = serve(vllm_url)
    agent.open("r", step=0, group_id="g", sampling={"temperature": 0.01})
    agent.chat(rollout="r", max_tokens=2)
    agent.chat(max_tokens=1)
    assert (notes(agent), agent.calls()[1]["default_sampling"]) == ([RAW, []], {})
    with pytest.raises(UntrainableError, match="--logprobs-mode processed_logprobs"):
        batch_of(agent, "r")


def test_real_vllms_processed_logprobs_and_its_models_defaults(serve, tiny):
    agent = serve(tiny.url)
    agent.chat(model=tiny.name, max_tokens=2)
    assert (agent.call()["notes"], agent.call()["default_sampling"]) == ([], DEFAULTS)
