"""Faults that are not the policy's are played again, and never reach its reward."""

import asyncio
import itertools
import pickle
import threading

import pytest

from rollfit.review.reading.steps import read_step
from rollfit.review.reading.stores import Stores
from rollfit.store.browser import StepKey
from rollfit.training import BatchOptions, EnvironmentFault, GatewayError, UntrainableError
from rollfit.training.plugin import Player, check_step, evaluation_metrics, step_metrics
from tests.plugin.playing import ask, earning, failed, options, raising

pytestmark = pytest.mark.slow


def at_first(*tasks):
    """Plays each of `tasks` in turn, and then the last one for ever."""
    coming = itertools.chain(tasks, itertools.repeat(tasks[-1]))
    return lambda base_url: next(coming)(base_url)


def swallowing(task, reward):
    def play(base_url):
        try:
            task(base_url)
        except Exception:
            return reward

    return play


def judge_url(base_url):
    return base_url.removesuffix("/v1") + "/judge/v1"


def fault_in_a_task_group(base_url):
    ask(base_url)
    raise ExceptionGroup("tools", [EnvironmentFault("no sandbox")])


def judge_fails(base_url):
    ask(base_url)
    failed(judge_url(base_url))


def customer_opens(base_url):
    ask(judge_url(base_url))
    raise OSError


FAULTS = {
    "stated": (raising(EnvironmentFault("no sandbox")), "environment_fault"),
    "in a task group": (fault_in_a_task_group, "environment_fault"),
    "before the first call": (raising(OSError(), calls=False), "environment_fault"),
    "after a simulated user's call": (customer_opens, "environment_fault"),
    "the server's": (failed, "upstream_error"),
    "the server's, given a reward": (swallowing(failed, 0), "upstream_error"),
    "the judge's server's": (judge_fails, "upstream_error"),
    "the judge's server's, given a reward": (swallowing(judge_fails, 0), "upstream_error"),
}


def test_a_fault_is_played_again_and_its_try_is_only_in_the_ledger(play, client):
    tasks = [at_first(task, earning(1)) for task, _ in FAULTS.values()] + [earning(0)]
    played, step = play(tasks, step=101)
    step = pickle.loads(pickle.dumps(step))  # as from Ray's workers
    assert [each.reward for each in played] == [1] * len(FAULTS) + [0]
    assert [sample.reward for sample in step] == [1] * len(FAULTS) + [0]
    reasons = [[each.reason for each in scored.failed_tries] for scored in step.rollouts]
    assert reasons == [[reason] for _, reason in FAULTS.values()] + [[]]
    check_step(step, step.options)
    assert +step.ledger.untrained == {"environment_fault": 8, "server_fault": 8, "judge": 4}
    assert step.ledger.sampled == step.ledger.trained + 20
    metrics = step_metrics(step)
    assert metrics["rollfit/agent_errors"] == 0
    assert metrics["rollfit/environment_faults"] == 4
    assert metrics["rollfit/environment_faults/before_first_call"] == 2
    assert metrics["rollfit/environment_fault_tokens/mean"] == 4

    client.record_step(101, step)
    with Stores(list(client.stores.values())) as stores:
        shown = read_step(stores, StepKey(run=client.run, step=101)).figures().train
    assert (shown.reward, shown.ledger) == (metrics["rollfit/reward/mean"], step.ledger)


def test_a_survivor_of_sandboxes_that_are_down_gets_no_advantage_and_the_run_stops(play):
    down = raising(EnvironmentFault("the pool is empty"), calls=False)
    played, step = play([down] * 7 + [earning(1)])
    assert [len(each.failed_tries) for each in played] == [2] * 7 + [0]
    assert [(sample.reward, sample.advantage) for sample in step] == [(1, 0)]
    with pytest.raises(UntrainableError, match=r"(?s)21 of this step's 22 tries.*pool is empty"):
        check_step(step, step.options)


def test_a_harness_that_exits_before_it_calls_earns_the_policy_nothing(play):
    def agent(base_url, starts, rollout):
        if starts:
            ask(base_url)
        return float(rollout.run(["true" if starts else "false"]).returncode == 0)

    _, step = play([False] * 7 + [True], play=agent, retries=0)
    assert [(sample.reward, sample.advantage) for sample in step] == [(1, 0)]
    with pytest.raises(UntrainableError, match=r"(?s)7 of this step's 8.*the policy got no call"):
        check_step(step, step.options)


def test_a_play_that_skips_its_task_keeps_the_reward_that_it_gave(play):
    (played,), step = play([lambda base_url: 0.5])
    assert (played.failed_tries, step.rollouts[0].reward) == ((), 0.5)


def test_faults_stop_a_run_although_their_replays_went_well(play):
    broken = raising(NameError("typo"), calls=False)
    _, step = play([at_first(broken, broken, earning(1)), at_first(broken, earning(0))])
    assert [sample.reward for sample in step] == [1, 0]
    with pytest.raises(UntrainableError, match=r"(?s)3 of this step's 5 tries.*NameError: typo"):
        check_step(step, step.options)
    check_step(step, BatchOptions(max_prompt_tokens=1, max_response_tokens=1, max_drop_rate=0.6))


def test_what_the_policy_can_cause_gets_no_second_try(play):
    def judge_overflows(base_url):
        ask(base_url)
        ask(judge_url(base_url), "word " * 300)

    def judge_recovers(base_url):
        swallowing(judge_fails, 0)(base_url)
        return ask(judge_url(base_url)) and 1

    def rambles(base_url):
        ask(base_url, extra_body={"fake": {"delay": 20}})  # its only call has no record yet

    tasks = [raising(KeyError()), judge_overflows, rambles, judge_recovers]
    played, step = play(tasks, timeout=4)
    assert [each.failed_tries for each in played] == [()] * 4
    assert [scored.reward for scored in step.rollouts] == [-1, -1, -1, 1]


def test_a_sandbox_that_hangs_as_it_starts_is_a_fault(play):
    release = threading.Event()
    played, _ = play([at_first(lambda _: release.wait(), earning(1))], timeout=3)
    release.set()
    assert (played[0].reward, len(played[0].failed_tries)) == (1, 1)


def test_no_replay_where_server_faults_are_kept(play):
    played, step = play([swallowing(failed, 0.5)], batch={"server_faults": "keep"})
    assert (played[0].failed_tries, step.rollouts[0].reward) == ((), 0.5)


def test_validation_is_played_again_and_its_failed_tries_are_in_no_mean(client, job):
    async def main():
        player = Player(client, options(), job)
        task = at_first(swallowing(failed, 0), earning(1))
        played = await player.play(task, group_id="g", step=102, mode="val")
        rollouts = await player.validated([played])
        await player.aclose()
        return evaluation_metrics(rollouts)

    metrics = asyncio.run(main())
    assert (metrics["rollfit/val/reward/mean"], metrics["rollfit/val/dropped"]) == (1, 1)
    assert client.validation(102) == metrics


def test_in_a_loop_of_your_own_a_fault_takes_its_rollout_out(client, job):
    opening = {"group_id": "g", "step": 103, "model": job.model, "sampling": {}}
    for reward in 0, 1:
        with client.rollout(**opening) as rollout:
            rollout.reward = ask(rollout.base_url) and reward
    with pytest.raises(EnvironmentFault), client.rollout(**opening) as rollout:
        rollout.reward = ask(rollout.base_url) and 9
        raise EnvironmentFault("the tests could not be run")

    usual = options().batch_options(job)
    step = client.samples(103, usual, expected=2)
    assert [sample.reward for sample in step] == [0, 1]
    assert step.metrics["rollfit/tokens/untrained/environment_fault"] == 4
    with pytest.raises(GatewayError, match="2 of the 3 rollouts expected"):
        client.samples(103, usual, expected=3)
