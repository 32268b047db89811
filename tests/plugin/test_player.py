"""What all plug-ins share, on a gateway that it starts itself."""

import asyncio
import dataclasses
import pickle
import signal
import socket
import subprocess
import sys
import threading

import openai
import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import Client, GatewayError, UntrainableError
from rollfit.training.plugin import (
    Played,
    Player,
    check_servers,
    check_step,
    connect,
    joined,
    start_from,
    step_metrics,
)
from tests.plugin.playing import act, ask, earning, failed, options, raising
from tests.support import servers
from tests.support.servers import fetch, wait_for

pytestmark = pytest.mark.slow


class Abort(BaseException):
    pass


def test_the_gateway_has_the_trainers_caps_and_serves_only_opened_rollouts(client, job):
    (status,) = client.status().values()
    assert (status["max_prompt_tokens"], status["max_response_tokens"]) == (128, 8)
    assert status["token_in"] is not False
    assert status["truncate"] == "history"
    (store,) = client.stores.values()
    assert store.parent.name == "a%2Fjob"
    with pytest.raises(openai.PermissionDeniedError):
        ask(client.base_url("not-opened"))


def test_no_agent_costs_the_step(play, job, caplog):
    tasks = [
        earning(1),
        raising(KeyError("sk-secret")),
        raising(KeyError("again")),
        raising(SystemExit(3)),
        raising(asyncio.CancelledError()),
        raising(ValueError()),
        earning(None),
        earning(float("nan")),
    ]

    async def act_on_the_loop(base_url, task):
        return task(base_url)

    for agent in act, act_on_the_loop:
        played, step = play(tasks, play=agent)
        assert [each.reward for each in played] == [1] + [-1] * 7
        assert [sample.reward for sample in step] == [1] + [-1] * 7
        assert [sample.row.loss_tokens for sample in step] == [4] * 8
        assert "sk-secret" not in repr([sample.rollout for sample in step])
        check_step(step, options(batch={"max_drop_rate": 0}).batch_options(job))
        assert step_metrics(step)["rollfit/agent_errors"] == 7
    assert caplog.text.count("Later failures with KeyError") == 2  # once for each player


def test_nothing_that_a_play_raises_reaches_the_trainer(play):
    async def act_on_the_loop(base_url, task):
        return task(base_url)

    def cancels_itself(base_url):
        ask(base_url)
        return asyncio.current_task().cancel()

    tasks = [raising(error) for error in (Abort(), GeneratorExit(), StopIteration())]
    played, step = play([*tasks, raising(KeyboardInterrupt())])
    assert [each.error for each in played[2:]] == ["StopIteration", "KeyboardInterrupt"]
    assert [scored.reward for scored in step.rollouts] == [-1] * 4
    played, step = play([*tasks, cancels_itself], play=act_on_the_loop)
    assert [played[0].error, played[3].error] == ["Abort", "CancelledError"]
    assert [scored.reward for scored in step.rollouts] == [-1] * 4


@pytest.mark.parametrize(
    ("task", "shown"),
    [
        (raising(KeyError("sk-secret")), r"(?s)in task\n.*KeyError: 'sk-secret'"),
        (earning("sk-secret"), "What play returns must be a finite number.*'sk-secret'"),
    ],
)
def test_a_step_in_which_every_play_fails_stops_the_run(play, client, job, task, shown):
    usual = options().batch_options(job)
    groups = [play([task] * 2, step=7)[1], play([raising(OSError())] * 2, step=7)[1]]
    groups = pickle.loads(pickle.dumps(groups))  # as from Ray's workers
    with pytest.raises(UntrainableError, match=shown):
        check_step(joined(groups, usual), usual)
    assert "sk-secret" not in repr([client.rollouts(7), groups[0].rollouts])

    lenient = options(batch={"max_drop_rate": 1}).batch_options(job)
    check_step(joined(groups, lenient), lenient)
    _, lucky = play([task] * 3 + [earning(1)])
    check_step(joined([*groups, lucky], usual), usual)
    assert [sample.advantage > 0 for sample in lucky] == [False, False, False, True]


def test_a_sub_agent_that_fails_in_a_task_group_does_not_cost_the_step(play):
    async def sub_agent():
        raise KeyError

    async def agent(base_url, task):
        try:
            async with asyncio.TaskGroup() as sub_agents:
                sub_agents.create_task(sub_agent())
        except ExceptionGroup:
            if task == "gives up":
                raise
        await asyncio.Event().wait()

    played, _ = play(["gives up", "hangs"], play=agent, timeout=2, retries=0)
    assert [each.error for each in played] == ["ExceptionGroup", "TimeoutError"]


def test_a_server_fault_leaves_the_group_although_the_agent_raised(play):
    _, step = play([earning(1), earning(0), failed])
    assert [scored.reward for scored in step.rollouts] == [1, 0, None]
    assert step_metrics(step)["rollfit/agent_errors"] == 0


def test_validation_blames_the_policy_for_a_crash_and_not_for_a_server_fault(client, job):
    def overflow(base_url):
        return ask(base_url, "word " * 300) and 0.5

    async def main():
        player = Player(client, options(), job)
        tasks = [earning(1), overflow, raising(KeyError()), failed]
        played = [await player.play(task, group_id="g", step=0, mode="val") for task in tasks]
        rollouts = await player.validated(played)
        await player.aclose()
        return [scored.reward for scored in rollouts]

    assert asyncio.run(main()) == [1, 0.5, -1, None]


def test_a_group_may_be_all_overflows_and_a_step_may_not(play, job):
    def overflow(base_url):
        return ask(base_url, "word " * 300) and 0.5

    _, lost = play([overflow] * 2, step=1)
    _, good = play([earning(0), earning(1)], step=2)
    assert [(sample.reward, sample.row.loss_tokens) for sample in lost] == [(0.5, 0)] * 2
    usual = options().batch_options(job)
    step = joined([lost, good], usual)
    check_step(step, usual)
    assert step_metrics(step)["rollfit/drop_rate"] == 0.5
    with pytest.raises(UntrainableError, match="prompt_too_long: 2"):
        check_step(lost, usual)
    check_step(lost, options(batch={"max_drop_rate": 1}).batch_options(job))


def test_a_step_of_equal_rewards_goes_on_although_an_agent_crashed(play, job):
    leave_out = {"equal_rewards": "leave_out"}
    usual = options(batch=leave_out).batch_options(job)
    crash = raising(KeyError())
    _, unlucky = play([earning(-1), earning(-1), crash], batch=leave_out)
    check_step(unlucky, usual)
    _, broken = play([crash] * 2, batch=leave_out)
    with pytest.raises(UntrainableError, match="play raised KeyError"):
        check_step(broken, usual)


def test_hung_plays_cost_only_their_own_time(play):
    release = threading.Event()
    tasks = [lambda base_url: ask(base_url) and release.wait()] * 2 + [earning(1)] * 4
    try:
        played, step = play(tasks, timeout=3, concurrency=2)
    finally:
        release.set()
    assert [each.error for each in played] == ["TimeoutError"] * 2 + [None] * 4
    assert [scored.reward for scored in step.rollouts] == [-1] * 2 + [1] * 4


def test_a_play_that_swallows_its_cancellation_loses_its_reward_and_may_clean_up(play):
    cleaned = []

    async def agent(base_url, seconds):
        ask(base_url)
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(seconds)
            cleaned.append(seconds)
        return 1

    _, step = play([0, 1.5], play=agent, timeout=1)
    assert [scored.reward for scored in step.rollouts] == [-1, -1]
    assert cleaned == [0, 1.5]


def test_time_in_a_pause_does_not_count_toward_the_timeout(play, client):
    together = threading.Barrier(3, action=pause_for(client, 4), timeout=60)

    def plain(base_url):
        together.wait()
        return ask(base_url) and 1

    async def on_the_loop(base_url):
        return await asyncio.to_thread(plain, base_url)

    async def hung(base_url):
        await on_the_loop(base_url)
        await asyncio.Event().wait()

    _, step = play([plain, on_the_loop, hung], timeout=3)
    assert [scored.reward for scored in step.rollouts] == [1, 1, -1]


def pause_for(client, seconds):
    def pause():
        client.pause()
        threading.Timer(seconds, client.resume).start()

    return pause


def test_plays_that_die_or_time_out_in_an_outage_are_not_blamed(upstream, job, tmp_path):
    gateway = servers.rollfit(upstream, tmp_path / "rollfit.db")
    together = threading.Barrier(2, action=lambda: gateway.stop(signal.SIGKILL), timeout=60)
    restart = threading.Thread(target=gateway.start)
    release = threading.Event()

    def dies(base_url):
        ask(base_url)
        together.wait()
        try:
            ask(base_url)
        finally:
            restart.start()

    def waits(base_url):
        ask(base_url)
        together.wait()
        release.wait()

    async def main(client):
        player = Player(client, options(timeout=3, retries=0), job)
        plays = [player.play(task, group_id="g", step=0) for task in (dies, waits)]
        step = await player.samples(await asyncio.gather(*plays))
        await player.aclose()
        return step

    with gateway, Client(gateway.url) as client:
        step = asyncio.run(main(client))
        release.set()
        restart.join()
    assert [(scored.reward, scored.reason) for scored in step.rollouts] == [(None, "outage")] * 2
    with pytest.raises(UntrainableError, match="2 of this step's 2 tries ended in a fault"):
        check_step(step, step.options)


def test_plays_that_a_server_ended_do_not_count_as_a_broken_agent(play):
    _, step = play([failed, raising(KeyError())], retries=0)
    check_step(step, step.options)
    _, step = play([failed, raising(KeyError()), raising(KeyError())], retries=0)
    with pytest.raises(UntrainableError, match="No play of this step returned a reward"):
        check_step(step, step.options)


def test_an_option_that_is_not_stated_cannot_take_over_half_of_a_step(play):
    def forced(base_url):
        schema = {"name": "answer", "schema": {"type": "object"}}
        return ask(base_url, response_format={"type": "json_schema", "json_schema": schema}) and 1

    tasks = [forced, forced, earning(0)]
    _, step = play(tasks)
    with pytest.raises(UntrainableError, match='forced_tokens="mask"'):
        check_step(step, step.options)
    _, step = play(tasks, batch={"forced_tokens": "mask"})
    check_step(step, step.options)


HUNG_TRAINER = """
import asyncio, httpx, pickle, sys, threading
from rollfit.training.plugin import Player, PluginOptions

async def stubborn():
    while True:
        try:
            await asyncio.sleep(1000)
        except:
            pass

def play(base_url, hang):
    messages = [{"role": "user", "content": "Hello."}]
    httpx.post(f"{base_url}/chat/completions", json={"messages": messages}, trust_env=False)
    return hang()

async def main(client, job):
    options = PluginOptions.load({"play": play, "failure_reward": -1, "timeout": 3})
    player = Player(client, options, job)
    forever = lambda: threading.Event().wait()
    hangs = [forever, stubborn, lambda: asyncio.to_thread(forever)]
    played = await asyncio.gather(*(player.play(hang, group_id="g", step=0) for hang in hangs))
    print([scored.reward for scored in (await player.samples(played)).rollouts])

asyncio.run(main(*pickle.load(sys.stdin.buffer)))
"""


def test_no_hung_play_keeps_the_trainer_from_exiting(client, job):
    command = [sys.executable, "-c", HUNG_TRAINER]
    given = pickle.dumps((client, job))
    ended = subprocess.run(command, input=given, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (0, b"[-1.0, -1.0, -1.0]\n"), ended.stderr


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_during_an_async_play_stops_the_trainer(play, presses):
    async def agent(base_url, task):
        for _ in range(presses):  # asyncio.run cancels at the first, and raises at the second
            signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            play([None], play=agent)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_play_that_is_given_up_during_a_call_is_no_drop(play, job):
    async def agent(base_url, task):
        async with openai.AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0) as sdk:
            messages = [{"role": "user", "content": "Hello."}]
            slow = {"fake": {"delay": 60}}
            await sdk.chat.completions.create(model="any", messages=messages, extra_body=slow)

    _, good = play([earning(1)])
    _, late = play([None], play=agent, timeout=3)
    assert [scored.reward for scored in late.rollouts] == [-1]
    strict = options(batch={"max_drop_rate": 0}).batch_options(job)
    check_step(joined([good, late], strict), strict)


def test_sync_plays_run_at_once_and_each_has_its_own_task(play):
    together = threading.Barrier(120, timeout=120)  # more than one query's worth of ids

    def agent(base_url, task):
        task["prompt"].append("mine")
        together.wait()
        return len(task["prompt"])

    played, step = play([{"prompt": []}] * 120, play=agent)
    assert [sample.reward for sample in step] == [1] * 120
    assert [sample.rollout.rollout_id for sample in step] == [each.rollout_id for each in played]


def test_the_trainer_can_cancel_a_play(client, job):
    async def main():
        started = asyncio.Event()

        async def agent(base_url, task):
            started.set()
            await asyncio.Event().wait()

        player = Player(client, options(agent), job)
        playing = asyncio.create_task(player.play({}, group_id="g", step=0))
        await started.wait()
        playing.cancel()
        with pytest.raises(asyncio.CancelledError):
            await playing
        with pytest.raises(GatewayError, match="1 of 1 rollouts"):
            await player.samples([Played("never-opened", None, None)])
        await player.aclose()

    asyncio.run(main())


def test_a_resumed_job_leaves_out_its_first_try_and_ends_a_pause(play, client):
    play([earning(1)], step=40)
    play([earning(1)], step=41)
    client.pause()
    start_from(client, step=41, weight_version=40)
    played, step = play([earning(0)], step=41)
    assert [rollout.rollout_id for rollout in client.rollouts(41)] == [played[0].rollout_id]
    assert len(client.rollouts(40)) == 1
    assert step.metrics["rollfit/weight_version/max"] == 40


def test_running_gateways_are_found_and_held_to_the_trainers_caps(client, job, monkeypatch):
    monkeypatch.setenv("ROLLFIT_ADMIN_KEY", client.admin_key)
    given = options(gateways=list(client.urls), run="mine")
    with connect(given, job) as found:
        assert (type(found), found.run) == (Client, "mine")
    with pytest.raises(ConfigError, match="--max-prompt-tokens 64 or less"):
        connect(given, dataclasses.replace(job, max_prompt_tokens=64))
    with pytest.raises(ConfigError, match="--max-response-tokens 8 or less"):
        connect(options(serve={"max-response-tokens": 9}), job)
    with pytest.raises(ConfigError, match="Give it --routed-experts"):
        connect(given, dataclasses.replace(job, replays_routes=True))


def test_a_server_that_would_spoil_every_rollout_is_refused(client, job, upstream):
    check_servers(client, options(), job)
    assert fetch(f"{upstream}/fake/state")["requests"][-1]["body"]["tools"]
    check_servers(client, options(tools=False), job)
    assert "tools" not in fetch(f"{upstream}/fake/state")["requests"][-1]["body"]

    message = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'
    fetch(f"{upstream}/fake/script", [{"status": 400, "body": {"error": {"message": message}}}])
    with pytest.raises(ConfigError, match=r"--tool-call-parser.*option tools"):
        check_servers(client, options(), job)
    fetch(f"{upstream}/fake/script", [{"no_ids": True}])
    with pytest.raises(ConfigError, match="token ids"):
        check_servers(client, options(), job)


def test_the_first_call_has_the_key_however_its_flag_is_written(job, tmp_path):
    given = options(store_dir=tmp_path, serve={"--api-key": 12345})  # Hydra reads it as a number
    with connect(given, job) as client:
        check_servers(client, given, job)


def test_a_gateway_that_cannot_start_says_why(job, tmp_path):
    with pytest.raises(GatewayError, match="--no-such-flag"):
        connect(options(store_dir=tmp_path, serve={"no_such_flag": 1}), job)


def test_a_gateway_ends_with_its_trainer(upstream, tmp_path):
    trainer = f"""
import os
from rollfit.training.plugin import Job, PluginOptions, connect
options = PluginOptions.load(dict(play="operator:add", failure_reward=0, store_dir=r"{tmp_path}"))
job = Job(run="r", model="m", upstreams=("{upstream}",), prompt_width=1, response_width=1)
print(connect(options, job).urls[0], flush=True)
os._exit(1)"""
    ended = subprocess.run([sys.executable, "-c", trainer], capture_output=True, text=True)
    assert ended.stdout.startswith("http://127.0.0.1:"), ended.stderr

    def is_gone():
        # Only a connection, since the gateway may end in the middle of an answer.
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(ended.stdout.rpartition(":")[2]))) != 0

    assert wait_for(is_gone)
