"""The middleware and token-in on official vLLM 0.36, whose model runs in executor.py."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.middleware.test_cuts import (  # noqa: F401
    test_a_reply_ends_with_the_window,
    test_a_stop_id,
    test_logprobs_need_not_be_asked_for,
    test_new_tokens_keep_their_alternatives,
    test_reasoning_text_and_two_tool_calls,
    test_stop_strings_and_limits_count_from_the_start,
)
from tests.middleware.test_fields import (  # noqa: F401
    test_ids_are_run_in_place_of_the_messages,
    test_what_is_wrong_gets_a_400_and_the_engine_lives,
)
from tests.middleware.test_shortcuts import (  # noqa: F401
    test_json_that_only_python_takes_is_still_taken,
)
from tests.peers.oracle.official import ENV
from tests.support import by_heart, servers
from tests.support.clients import Agent
from tests.support.words import assistant, user

FLAGS = ["--distributed-executor-backend", "tests.peers.oracle.executor.OnTransformers"]
FLAGS += ["--dtype", "float32"]


def options():
    env = ENV | {"PYTHONPATH": f"{servers.ROOT / 'proxy'}:{servers.ROOT}"}
    return {"executable": servers.environment("oracle-0.36") / "bin/vllm", "env": env}


def official(*flags):
    return by_heart.server(*flags, *FLAGS, **options())


@pytest.fixture(scope="module")
def reciter():
    with official(*servers.MIDDLEWARE) as server:
        yield SimpleNamespace(url=server.url)


def second_turn(url, folder):
    """Why it was rendered, and what the gateway says against token-in."""
    gateway = servers.rollfit(url, folder / "rollfit.db", "--keep-reasoning")
    with gateway, Agent(gateway.url) as agent:
        agent.open("r").raise_for_status()
        chat = {"model": by_heart.CHAT["model"], "rollout": "r", "temperature": 0}
        reply = agent.chat([user("Hi.")], **chat).json()["choices"][0]["message"]
        messages = [user("Hi."), assistant(reply["content"]), user("Go on.")]
        agent.chat(messages, **chat).raise_for_status()
        (model,) = agent.get("/rollfit/status").json()["models"]
        return agent.calls(2)[1]["rendered_because"], model["token_in_obstacle"]


def test_token_in_needs_no_flag_beside_the_middleware(reciter, tmp_path):
    assert second_turn(reciter.url, tmp_path) == (None, None)


def test_token_in_with_vllms_own_flag(tmp_path):
    with official("--enable-prompt-token-ids") as server:
        assert second_turn(server.url, tmp_path) == (None, None)


def test_with_neither_the_gateway_names_both(tmp_path):
    with official() as server:
        reason, obstacle = second_turn(server.url, tmp_path)
    assert reason == "unsupported_server"
    assert obstacle.endswith(f"--enable-prompt-token-ids or {' '.join(servers.MIDDLEWARE)}")


def test_a_server_that_the_middleware_does_not_fit_exits():
    flags = *servers.MIDDLEWARE, "--skip-tokenizer-init", *FLAGS
    server = servers.start_vllm(64, *flags, model=by_heart.trained() / "seed-0", **options())
    with pytest.raises(RuntimeError, match=r"exited with [1-9]"):
        server.start()
    assert "middleware does not work in this server (ValueError: Tokenizer" in server.log


def test_a_suspended_reply_has_the_trainers_versions_on_vllms_ranges(reciter, tmp_path):
    def sampled():
        metrics = servers.fetch(f"{reciter.url}/metrics")
        return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)$", metrics, re.M)[1])

    gateway = servers.rollfit(reciter.url, tmp_path / "rollfit.db")
    with gateway, Agent(gateway.url) as agent, ThreadPoolExecutor() as pool:
        agent.post("/rollfit/resume", json={"weight_version": 1})
        agent.chat(**by_heart.CHAT).raise_for_status()  # so that the probes are over
        before = sampled()
        running = pool.submit(agent.chat, **by_heart.CHAT, max_tokens=400, ignore_eos=True)
        servers.wait_for(lambda: sampled() > before)
        agent.post("/rollfit/pause", json={"timeout": 0})
        servers.fetch(f"{reciter.url}/pause?mode=keep&clear_cache=false", {})
        servers.fetch(f"{reciter.url}/update_weight_version", {"new_version": "next"})
        agent.post("/rollfit/resume", json={"weight_version": 2})
        servers.fetch(f"{reciter.url}/resume", {})
        old, new = running.result().json()["choices"][0]["weight_versions"]
        assert (new["version"], new["end"]) == ("next", 400)
        assert agent.calls(2)[1]["choices"][0]["segments"] == [
            {"tokens": old["end"], "weight_version": 1},
            {"tokens": 400 - old["end"], "weight_version": 2},
        ]
