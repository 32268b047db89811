"""What a play is given, what it may return, and the limits on it."""

import asyncio
import datetime
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import Client
from rollfit.training.errors import TurnRewardsError
from rollfit.training.plugin import Player, check_step, step_metrics
from rollfit.training.plugin.tasks import task_id
from tests.plugin.playing import ask, earning, failed, options
from tests.support import servers

slow = pytest.mark.slow


def graded(base_url, task, rollout):
    ask(base_url)
    rollout.scores["style"] = ask(rollout.judge_url) and 0.5
    rollout.metadata["answer"] = "four"
    return {"reward": np.float32(1), "passed": 12, "is_done": True, "log": "text", "f1": np.nan}


@slow
def test_a_play_gets_its_rollout_and_may_return_scores(play):
    _, step = play([{"id": 7}], play=graded)
    (sample,) = step
    assert (sample.reward, sample.rollout.task_id) == (1, "7")
    assert sample.rollout.scores == {"style": 0.5, "passed": 12, "is_done": 1}
    assert sample.rollout.metadata == {"answer": "four"}
    assert (step.ledger.trained, step.ledger.untrained["judge"]) == (4, 4)


@slow
@pytest.mark.parametrize("mode", ["train", "val"])
def test_a_trainer_may_grade_the_plays_that_return_no_reward(client, job, mode):
    async def grader(rollout, task, response):
        if task == "unreadable":
            raise ValueError("the grader cannot read this reply")
        return {"reward": len(response.ids), "style": 0, "turns": response.turns}

    def agent(base_url, task):
        ask(base_url, max_tokens=3)
        return {"reward": 9 if task == "rewarded" else None, "style": 1}

    async def group():
        player = Player(client, options(agent), job, grader)
        tasks = ("plain", "rewarded", "unreadable")
        played = [await player.play(task, group_id="g", step=0, mode=mode) for task in tasks]
        rollouts = await player.validated(played)
        await player.aclose()
        return played, rollouts

    played, rollouts = asyncio.run(group())
    assert [scored.reward for scored in rollouts] == [3, 9, -1]
    assert [each.error for each in played] == [None, None, "ValueError"]
    assert rollouts[0].rollout.scores == {"style": 1, "turns": 1}


@slow
@pytest.mark.parametrize(
    "agent",
    [
        lambda url, task, handle: ask(handle.base_url) and 3,
        lambda url, task, *, rollout: ask(rollout.base_url) and 3,
        lambda url, task, turns=3, rollout=None: ask(rollout.base_url) and turns,
        lambda url, task, turns=3: ask(url) and turns,
        lambda *given, **named: ask(given[0]) and len(given) + len(named) + 1,
        functools.partial(lambda url, task, turns: ask(url) and turns, turns=3),
        lambda url, task, rollout: ask(url) and setattr(rollout, "reward", 3),
    ],
)
def test_only_a_play_that_asks_for_the_rollout_gets_it(play, agent):
    (played,), _ = play([{}], play=agent, retries=0)
    assert (played.reward, played.error) == (3, None)


def test_a_play_with_other_parameters_is_refused():
    with pytest.raises(ConfigError, match=r"\(base_url, task, rollout\).*'more'"):
        options(lambda base_url, task, rollout, more: 0)


@slow
def test_a_crash_or_a_mapping_with_no_reward_gets_the_failure_reward(play):
    def agent(base_url, crashes, rollout):
        ask(base_url)
        if crashes:
            rollout.reward = 5
            raise KeyError
        return {"score": 5}

    played, step = play([True, False], play=agent)
    assert [sample.reward for sample in step] == [-1, -1]
    assert 'What play returns as "reward"' in played[1].traceback


@slow
def test_what_is_only_shown_cannot_stop_a_run_and_wrong_turn_rewards_do(play, caplog):
    def agent(base_url, fields, rollout):
        for name, value in fields.items():
            setattr(rollout, name, value)
        return ask(base_url) and 1

    too_long, penalty = {"metadata": {"log": "x" * 70_000}}, {"turn_rewards": [-0.5]}
    _, step = play([too_long, penalty, too_long | penalty, {"turn_rewards": [np.nan]}], play=agent)
    assert [sample.reward for sample in step] == [1, 0.5, 0.5, -1]
    assert "Keep the rest elsewhere" in caplog.text
    with pytest.raises(TurnRewardsError, match="has 2 entries"):
        play([{"turn_rewards": [2, 2]}], play=agent)


def loops(base_url):
    while True:
        ask(base_url)


@slow
@pytest.mark.parametrize("limit", [{"max_calls": 3}, {"max_sampled_tokens": 9}])
def test_a_limit_ends_an_agent_that_loops_and_that_is_the_policys_doing(play, limit):
    def graded_after_its_limit(base_url):
        with pytest.raises(openai.BadRequestError, match=next(iter(limit))):
            loops(base_url)
        return ask(base_url.removesuffix("/v1") + "/judge/v1") and 0.5

    played, step = play([loops, graded_after_its_limit, earning(1)], **limit)
    assert [each.failed_tries for each in played] == [()] * 3
    assert [scored.reward for scored in step.rollouts] == [-1, 0.5, 1]
    trained = [sum(row.loss_tokens for row in scored.rows) for scored in step.rollouts]
    assert trained == [12, 12, 4]
    check_step(step, step.options)
    metrics = step_metrics(step)
    assert (metrics["rollfit/over_limit"], metrics["rollfit/drop_rate"]) == (2, 0)


@slow
def test_a_limit_counts_parallel_calls_and_no_faults_and_outlasts_a_restart(upstream, tmp_path):
    def is_served(base_url):
        try:
            return bool(ask(base_url, extra_body={"fake": {"delay": 0.5}}))
        except openai.BadRequestError:
            return False

    gateway = servers.rollfit(upstream, tmp_path / "rollfit.db")
    with gateway, Client(gateway.url) as client, ThreadPoolExecutor(6) as pool:
        name = client.open(model=servers.MODEL, max_calls=2)
        base_url = client.base_url(name)
        with pytest.raises(openai.InternalServerError):
            failed(base_url)
        assert sum(pool.map(is_served, [base_url] * 6)) == 2
        gateway.stop()
        gateway.start()
        sdk = anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key="none")
        with pytest.raises(anthropic.BadRequestError, match="max_calls of 2"):
            sdk.messages.create(
                model="m", max_tokens=4, messages=[{"role": "user", "content": "?"}]
            )
        reasons = [call.drop_reason for call in client.calls(name)]
    assert reasons.count("over_limit") == 5  # so the SDK did not retry


def test_a_task_is_named_by_its_id_or_by_what_it_holds():
    assert [task_id({"id": value}) for value in ("a/1", 0, np.int64(7), 7.0)] == [
        "a/1",
        "0",
        "7",
        "7",
    ]
    task = {"prompt": [{"role": "user", "content": "2+2"}], "level": 3, "tags": {"a", "b", "c"}}
    from_parquet = {**dict(reversed(task.items())), "level": np.float64(3), "id": None}
    from_parquet["prompt"] = np.array(task["prompt"], dtype=object)
    assert task_id(from_parquet) == task_id(task) != task_id(task | {"level": 4})
    odd = [{"id": "x" * 300}, {"id": "x" * 301}, {"id": "\ud800"}, {1: b"\xff", "a": object()}]
    odd += [{"day": datetime.date(2020, 1, day)} for day in (1, 2)]
    assert len({task_id(each).encode() for each in odd}) == len(odd)

    script = f"from rollfit.training.plugin.tasks import task_id; print(task_id({task}))"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    elsewhere = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert elsewhere.strip() == task_id(task)
