"""What failed once is tried again, shows in the status meanwhile, and says when it is back."""

import logging

import pytest

from rollfit.core.errors import UncountableError
from rollfit.engines.vllm import rendering
from tests.support.servers import MODEL, wait_for
from tests.support.words import tool_loop

ONLY_ON_THE_SERVER = [{"id": MODEL, "root": "/none", "max_model_len": 256}]


@pytest.fixture(autouse=True)
def _hurried(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rollfit")
    monkeypatch.setattr("rollfit.gateway.service._UPKEEP_SECONDS", 0.05)
    for delays in (
        "discovery._RETRY_SECONDS",
        "tokenizers._RETRY_SECONDS",
        "model._DISTRUST_SECONDS",
    ):
        monkeypatch.setattr(f"rollfit.models.{delays}", (0.05, 0.2))


def shown(agent, field):
    return agent.get("/rollfit/status").json()["models"][0][field]


def counter_of_a_call(agent):
    agent.chat()
    return agent.calls()[-1]["counted_by"]


@pytest.mark.parametrize("status", [404, 500])
def test_tokenize_is_asked_again(serve, fake, caplog, status):
    fake.configure(models=ONLY_ON_THE_SERVER, fail_paths={"/tokenize": status})
    agent = serve()
    assert counter_of_a_call(agent) is None
    wait_for(lambda: fake.state["paths"]["/tokenize"] > 3)
    assert shown(agent, "counted_by") is None

    fake.configure(fail_paths={})
    wait_for(lambda: shown(agent, "counted_by") == "server")
    assert agent.chat(tool_loop(20)).headers["x-rollfit-outcome"] == "truncated"
    assert caplog.text.count("counts no prompts for now") == 1
    assert caplog.text.count("/tokenize counts again") == 1


def test_a_tokenizer_is_loaded_again(serve, monkeypatch, caplog):
    load, tries = rendering.load_counter, []

    def fail(*arguments, **options):
        tries.append(arguments)
        raise UncountableError("the hub is away")

    monkeypatch.setattr(rendering, "load_counter", fail)
    agent = serve()
    wait_for(lambda: len(tries) > 2)
    assert counter_of_a_call(agent) == shown(agent, "counted_by") == "server"

    monkeypatch.setattr(rendering, "load_counter", load)
    wait_for(lambda: shown(agent, "counted_by") == "local", 120)
    assert counter_of_a_call(agent) == "local"
    assert caplog.text.count("the hub is away") == 1
    assert caplog.text.count("Counting with the tokenizer") == 1


@pytest.mark.parametrize("status", [404, 503])
def test_the_version_is_asked_again_and_then_not_forgotten(serve, fake, caplog, status):
    def fail_for_a_while():
        fake.configure(fail_paths={"/version": status})
        asked = fake.state["paths"].get("/version", 0)
        wait_for(lambda: fake.state["paths"].get("/version", 0) > asked + 2)

    fake.configure(fail_paths={"/version": status})
    agent = serve()
    fail_for_a_while()
    assert shown(agent, "server_version") is None
    fake.configure(fail_paths={})
    wait_for(lambda: shown(agent, "server_version") == "0.20.2")
    fail_for_a_while()
    assert shown(agent, "server_version") == "0.20.2"
    assert caplog.text.count("/version gave no version") == 1
    assert caplog.text.count("now gives its version: 0.20.2") == 1


def test_a_mismatch_lasts_as_long_as_its_cause(serve, fake, caplog):
    agent = serve()
    fake.configure(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    assert counter_of_a_call(agent) == "local"
    lists = fake.state["paths"]["/v1/models"]
    while fake.state["paths"]["/v1/models"] < lists + 30:  # several times the longest delay
        assert counter_of_a_call(agent) == "server"

    fake.configure(chat_template=None)
    wait_for(lambda: counter_of_a_call(agent) == "local")
    assert shown(agent, "counted_by") == "local"
    assert caplog.text.count("Count mismatch") == caplog.text.count("agree again") == 1
