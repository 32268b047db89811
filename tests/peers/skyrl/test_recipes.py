"""PPO and DAPO, as SkyRL's users set them, on real vLLM."""

import pytest
import torch

from rollfit.core.errors import RollfitError
from rollfit.training import UntrainableError
from tests.peers.figures import shown_as_logged
from tests.peers.skyrl.agent import REWARDS
from tests.peers.skyrl.expected import check_batch, check_shown, groups_in, logprob_gaps

EQUAL = ["one_turn"] * 2
FILTER = {
    "trainer.algorithm.dynamic_sampling.type": "filter",
    "trainer.algorithm.grpo_norm_by_std": True,
    "trainer.train_batch_size": 2,
    "trainer.policy_mini_batch_size": 2,
}
ASYNC_FILTER = {
    "trainer.fully_async.enabled": True,
    "trainer.fully_async.sample_full_batch": True,
    "trainer.fully_async.num_parallel_generation_workers": 2,
    "trainer.algorithm.zero_variance_filter": True,
    "trainer.algorithm.policy_loss_type": "dppo",
    "trainer.algorithm.grpo_norm_by_std": True,
    "trainer.train_batch_size": 2,
    "trainer.policy_mini_batch_size": 2,
}


def sampled(plays):
    return sum(len(reply) for play in plays for _, reply, _ in play["calls"])


def test_ppo_with_a_critic_and_kl_in_the_reward(job_of, model):
    # Each task is a mini-batch. Its odd number of rows is padded for the two ranks.
    roles = ["extends", "masked_last", "crash", "overflow"]
    settings = {
        "trainer.algorithm.advantage_estimator": "gae",
        "trainer.algorithm.use_kl_in_reward": True,
        "trainer.algorithm.kl_estimator_type": "k1",
        "trainer.algorithm.kl_loss_coef": 0.5,
        "trainer.critic.model.path": model,
        "trainer.policy_mini_batch_size": 1,
        "trainer.critic_mini_batch_size": 1,
        "trainer.epochs": 2,
    }
    job = job_of({"first": roles, "second": roles}, **settings)
    job.run_here()

    for step in (1, 2):
        batch = job.batch(step)
        assert batch.metadata["policy_mini_batch_boundaries"] == [(0, 5), (5, 10)]
        assert logprob_gaps(batch).max() < 1e-3
        assert job.logged()[step]["critic/critic_loss"] > 0
        # With no discount, the return at a rollout's first token is its reward less its whole KL.
        kl = (batch["action_log_probs"] - batch["base_action_log_probs"]) * batch["loss_mask"]
        first = batch["response_mask"].argmax(dim=1, keepdim=True)
        at_first = batch["returns"].gather(1, first)[:, 0] + 0.5 * kl.sum(dim=1)
        # Both of masked_last's rows lead to its reward, and only the first has any KL.
        assert at_first.sort().values.tolist() == pytest.approx(
            sorted([1, 0.5, 0.5, -1, -0.5] * 2), abs=1e-4
        )
        # The advantage is the return less the value, whitened over the whole step.
        raw = (batch["returns"] - batch["values"])[batch["response_mask"] == 1]
        found = batch["advantages"][batch["response_mask"] == 1]
        torch.testing.assert_close(found, (raw - raw.mean()) / raw.std(), atol=1e-4, rtol=0)
    assert kl.abs().max() > 0.01


def test_stop_strings_overlong_filtering_and_no_reward_without_a_stop(job_of, store):
    stops = ["e", "a"]  # which end most of a random model's replies within two tokens
    settings = {
        "generator.sampling_params.stop": stops,
        "generator.apply_overlong_filtering": True,
        "generator.zero_reward_on_non_stop": True,
        "rollfit.batch.max_drop_rate": 0.9,
    }
    job = job_of({"task": ["one_turn"] * 3 + ["brief"] * 24 + ["late_overflow"]}, **settings)
    job.run_here()

    plays = job.plays()
    stopped = [play for play in plays if play["replies"][-1][1] == "stop"]
    assert {play["role"] for play in plays if play not in stopped} >= {"brief", "late_overflow"}
    assert all(play["replies"][-1][0].endswith(tuple(stops)) for play in stopped)
    rewards = [REWARDS[play["role"]] for play in stopped]
    mean = sum(rewards) / len(plays)
    (rows,) = groups_in(job.batch(1))
    found = sorted((row.response, row.advantage) for row in rows if any(row.mask))
    expected = sorted((play["calls"][0][1], REWARDS[play["role"]] - mean) for play in stopped)
    assert [response for response, _ in found] == [response for response, _ in expected]
    assert [each for _, each in found] == pytest.approx([each for _, each in expected], abs=1e-5)
    logged = job.logged()[1]
    assert logged["rollfit/tokens/untrained/rollout_cut"] == sampled(plays) - sampled(stopped)
    check_shown(job, store, 1)


@pytest.mark.parametrize("settings", [FILTER, ASYNC_FILTER], ids=["dynamic", "full_batch"])
def test_groups_of_equal_rewards_are_replaced_and_counted(job_of, store, settings):
    unequal = {"long": ["cut_history", "one_turn"], "short": ["extends", "crash"]}
    equal = dict.fromkeys("abcd", EQUAL)
    job = job_of(equal | unequal, **settings, **{"trainer.max_training_steps": 1})
    job.run_here()

    check_batch(job.batch(1), [play for play in job.plays() if play["task"] in unequal])
    logged = job.logged()[1]
    replaced = [play for play in job.plays() if play["task"] in equal]
    assert 0 < logged["rollfit/tokens/untrained/equal_rewards"] <= sampled(replaced)
    assert logged["rollfit/tokens/untrained/equal_rewards"] == 6 * (logged["rollfit/rollouts"] - 4)
    assert logged["rollfit/tokens/trained"] == job.batch(1)["loss_mask"].sum()
    shown_as_logged(store, f"skyrl/{job.settings['trainer.run_name']}", 1, logged)


@pytest.mark.parametrize("settings", [FILTER, ASYNC_FILTER], ids=["dynamic", "full_batch"])
def test_a_filter_does_not_hide_an_agent_that_always_fails(job_of, settings):
    job = job_of({name: ["crash"] * 2 for name in "abcd"}, **settings)
    with pytest.raises(UntrainableError, match="play raised KeyError"):
        job.run_here()


def test_a_filter_that_never_fills_a_step_stops_the_job(job_of):
    most = {"trainer.algorithm.dynamic_sampling.max_sample_batches": 2}
    job = job_of(dict.fromkeys("abcdef", EQUAL), **FILTER, **most)
    with pytest.raises(RollfitError, match="2 batches had too few groups"):
        job.run_here()
    assert len(job.plays()) == 8
