"""Agent Lightning 1.0.2's gateway, controller and rollout manager, in front of real vLLM."""

import logging
import logging.handlers
import re
import sys
import urllib.error
from pathlib import Path
from types import SimpleNamespace

import pytest
from agentlightning.schemas import Event
from agentlightning.verl.agl_rollout_manager import AglRolloutManager

from rollfit.core.errors import ConfigError
from rollfit.training import Client, GatewayError, UntrainableError, agl1
from tests.peers.agl0.manual import Manual
from tests.peers.agl1.agent import FATES
from tests.peers.agl1.trainer import TEMPERATURE, hooks_of_a_trainer
from tests.support import servers

WINDOW, MAX_PROMPT, MAX_RESPONSE = 256, 160, 6
KEY = "canary-key-of-agent-lightning"
PROGRAMS = Path(sys.executable).parent


@pytest.fixture(scope="module")
def manual():
    caps = {"WINDOW": WINDOW, "MAX_PROMPT": MAX_PROMPT, "MAX_RESPONSE": MAX_RESPONSE}
    return Manual([8080, 8100], MODEL=servers.MODEL, AGL_KEY=KEY, **caps)


@pytest.fixture(scope="module")
def rollfit(manual, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("agl"), manual.ports[8080]
    gateway = [PROGRAMS / "agl-server", "host=127.0.0.1", f"port={port}", f"key={KEY}"]
    gateway += [
        f"default_proxy.model_name={servers.MODEL}",
        f"default_proxy.train.temperature={TEMPERATURE}",
    ]
    program, *settings = manual.command("agl-controller")
    controller = [PROGRAMS / program, *settings, "local_runner.poll_interval=0.5"]
    with (
        manual.rollfit("--trainer agl-1", folder / "rollfit.db") as rollfit,
        servers.Server(gateway, port, ready="/healthz", cwd=folder),
        # The controller serves nothing, so it counts as up when its gateway is.
        servers.Server(controller, port, ready="/healthz", cwd=folder),
    ):
        yield rollfit


@pytest.fixture(scope="module")
def client(rollfit):
    with Client(rollfit.url) as client:
        yield client


@pytest.fixture(scope="module")
def warnings():
    handler = logging.handlers.BufferingHandler(1000)
    agl1.logger.addHandler(handler)
    yield lambda: [record.getMessage() for record in handler.buffer]
    agl1.logger.removeHandler(handler)


@pytest.fixture(scope="module")
def hooks_with(manual, rollfit, tmp_path_factory):
    """The page's, with a change to its text, under a trainer with these overrides."""

    def hooks_with(*overrides, change=("", "")):
        file = tmp_path_factory.mktemp("hooks") / "hooks.py"
        file.write_text(manual.block("agl1.Hooks").replace(*change))
        return hooks_of_a_trainer(file, *overrides)

    return hooks_with


def stating(option):
    return "overflow_reward=", f"{option}, overflow_reward="


def events_added(hooks, rollout):
    """By other hooks, on a rollout that has ended."""
    added = []
    store = SimpleNamespace(add_event=lambda *event: added.append(event[-1]))
    status = SimpleNamespace(last_attempt_id="0")
    ended = SimpleNamespace(rollout_id=rollout.rollout_id, is_train=True, status=status)
    if rollout.rollout_state == "failed":
        hooks.on_failed(ended, store)
    else:
        own = [Event(**each) for each in rollout.events if each["data"].get("source") != "rollfit"]
        hooks.on_succeeded(ended, {"0": own}, store)
    return added


@pytest.fixture(scope="module")
def manager(manual, hooks_with, warnings, vllm_url):
    """Built as the trainer builds it."""
    manager = AglRolloutManager(
        agl_base_url=manual.url(8080),
        agl_key=KEY,
        model=servers.MODEL,
        step=1,
        hooks=hooks_with(),
        local_agent_class="tests.peers.agl1.agent:Agent",
        local_env_map={"FATE": "input.fate"},
    )
    manager.register_model([vllm_url.removeprefix("http://")])
    return manager


@pytest.fixture(scope="module")
def rollouts(manager):
    done = manager.enqueue_and_wait_until_completed({"fate": list(FATES)}, is_train=True)
    return {rollout.input["fate"]: rollout for rollout in done}


def test_an_agent_that_outgrows_the_window_finishes(rollouts, client):
    rollout = rollouts["outgrows"]
    assert (rollout.rollout_state, rollout.final_reward) == ("succeeded", 0.25)
    calls = client.calls(rollout.rollout_id)
    assert len(rollout.triplets) == len(calls) == len(FATES["outgrows"])
    assert calls[-1].prompt_tokens_original > WINDOW
    assert (calls[0].outcome, calls[-1].outcome) == ("clamped", "truncated")
    assert {(call.attempt_id, call.mode, call.task_cut) for call in calls} == {
        ("0", "train", False)
    }


def test_every_triplet_is_within_the_caps(rollouts):
    triplets = [triplet for rollout in rollouts.values() for triplet in rollout.triplets]
    assert max(len(triplet.prompt["token_ids"]) for triplet in triplets) <= MAX_PROMPT
    assert max(len(triplet.response["token_ids"]) for triplet in triplets) == MAX_RESPONSE
    for triplet in triplets:  # a single row without them costs the whole batch its logprobs
        assert len(triplet.response["log_probs"]) == len(triplet.response["token_ids"])


def test_triplets_hold_the_ids_that_vllm_returns(rollouts, client, vllm_url):
    rollout = rollouts["outgrows"]
    sent = [e["data"]["request"] for e in rollout.events if e["event_type"] == "model_request"]
    assert {request["temperature"] for request in sent} == {TEMPERATURE}
    calls = client.calls(rollout.rollout_id)
    for triplet, request, call in zip(rollout.triplets, sent, calls, strict=True):
        direct = servers.fetch(f"{vllm_url}/v1/chat/completions", request, timeout=300)
        assert triplet.prompt["token_ids"] == direct["prompt_token_ids"] == call.prompt_token_ids
        reply = direct["choices"][0]["token_ids"]
        assert triplet.response["token_ids"] == reply == call.choices[0].token_ids


@pytest.mark.parametrize(
    ("fate", "state", "reward"),
    [
        ("overflow on turn 2", "succeeded", 0.25),
        ("gives up on turn 2", "succeeded", -1.0),
        ("dies on turn 2", "failed", -1.0),
        ("dies of its own", "failed", -1.0),
    ],
)
def test_the_hook_rewards_only_an_agent_with_no_reward(fate, state, reward, rollouts):
    rollout = rollouts[fate]
    assert (rollout.rollout_state, rollout.final_reward) == (state, reward)
    assert [triplet.reward for triplet in rollout.triplets] == [reward]


@pytest.mark.parametrize(("fate", "reward"), [("dies of its own", -2), ("dies on turn 2", -1)])
def test_a_failure_reward_is_for_any_other_death(fate, reward, rollouts, hooks_with):
    hooks = hooks_with(change=stating("failure_reward=-2"))
    assert [event["value"] for event in events_added(hooks, rollouts[fate])] == [reward]


def test_a_turn_that_would_train_wrongly_does_not_reach_the_trainer(rollouts, client):
    rollout = rollouts["narrows turn 2"]
    first, _, last = (call.prompt_token_ids for call in client.calls(rollout.rollout_id))
    assert [triplet.prompt["token_ids"] for triplet in rollout.triplets] == [first, last]
    assert rollout.triplets[-1].reward == 0.25


def test_a_rollout_that_a_server_ended_leaves_its_group(rollouts, client):
    rollout = rollouts["refused on turn 2"]
    assert [call.status for call in client.calls(rollout.rollout_id)] == [200, 401]
    assert (rollout.final_reward, rollout.triplets) == (None, [])


def test_a_server_at_another_temperature_than_the_trainers_stops_the_job(rollouts, hooks_with):
    trainers = "actor_rollout_ref.rollout.temperature=1.0"
    with pytest.raises(SystemExit, match=r"default_proxy\.train\.temperature=1\.0"):
        events_added(hooks_with(trainers), rollouts["outgrows"])
    keeping = hooks_with(trainers, change=stating('other_sampling="keep"'))
    assert not events_added(keeping, rollouts["outgrows"])


def test_a_step_that_is_mostly_masked_stops_the_job_until_the_option_is_stated(
    rollouts, hooks_with
):
    with pytest.raises(SystemExit, match='other_sampling="mask"') as stopped:
        events_added(hooks_with("data.train_batch_size=1"), rollouts["narrows"])
    assert isinstance(stopped.value.code, UntrainableError)
    masking = hooks_with("data.train_batch_size=1", change=stating('other_sampling="mask"'))
    assert len(events_added(masking, rollouts["narrows"])) == 1


def test_a_first_turn_overflow_has_no_row_and_is_counted(rollouts, rollfit, warnings):
    rollout = rollouts["overflow on turn 1"]
    assert (rollout.rollout_state, rollout.triplets) == ("succeeded", [])
    (warning,) = [line for line in warnings() if rollout.rollout_id in line]
    assert "(prompt_too_long), so it leaves its group" in warning
    metrics = servers.fetch(f"{rollfit.url}/metrics")
    counts = re.findall(r"^rollfit_first_turn_drops_total\S* (\S+)$", metrics, re.M)
    assert sum(map(float, counts)) == 1


def test_turns_cut_to_the_same_prompt_are_detected(rollouts, client, warnings):
    rollout = rollouts["stuck"]
    calls = client.calls(rollout.rollout_id)
    erased = len(calls) - len(rollout.triplets)
    assert sum("repeated_prompt" in call.notes for call in calls) == erased > 0
    (warning,) = [line for line in warnings() if "same prompt" in line]
    assert rollout.rollout_id in warning


def test_validation_is_recorded_as_such_and_gets_the_overflow_reward(manager, client):
    (rollout,) = manager.enqueue_and_wait_until_completed(
        {"fate": ["dies on turn 2"]}, is_train=False
    )
    assert rollout.final_reward == -1.0
    assert [call.mode for call in client.calls(rollout.rollout_id)] == ["val", "val"]


def test_the_key_is_checked_upstream_and_kept_nowhere(rollouts, rollfit, client):
    rollout_id = rollouts["outgrows"].rollout_id
    url = f"{rollfit.url}/api/rollouts/{rollout_id}/attempt/0/events"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        servers.fetch(url, {"event_type": "reward"}, headers={"Authorization": "Bearer wrong"})
    assert KEY not in rollfit.log + repr(client.calls(rollout_id))


def test_the_trainers_own_routes_are_not_relayed(rollfit, manual):
    headers = {"Authorization": f"Bearer {KEY}"}
    for route in ("/api/rollouts/terminal", "/proxy/state"):
        assert servers.fetch(manual.url(8080) + route, headers=headers)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            servers.fetch(rollfit.url + route, headers=headers)


def test_a_wrong_set_up_shows_at_start_up(hooks_with, rollfit, client):
    gone = f'"http://127.0.0.1:{servers.free_port()}", retry_seconds=0'
    with pytest.raises(GatewayError):
        hooks_with(change=(f'"{rollfit.url}"', gone))
    with pytest.raises(ConfigError, match="--max-prompt-tokens 100"):
        hooks_with("agentlightning.trace_aggregator.trajectory_max_prompt_length=100")
    with pytest.raises(ConfigError, match="finite"):
        hooks_with(change=("-1.0", "1e999"))
    with pytest.raises(ConfigError, match=r"Client\("):
        agl1.Hooks("http://127.0.0.1:8100", overflow_reward=0)
    with pytest.raises(ConfigError, match=r"agentlightning\.hooks="):
        agl1.Hooks(client, overflow_reward=0)
