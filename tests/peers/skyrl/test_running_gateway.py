"""Jobs on a gateway that runs already, and that has never heard of SkyRL's servers."""

import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import UntrainableError
from rollfit.training.skyrl.trainers import SyncTrainer
from tests.peers.skyrl.expected import check_batch, check_shown, groups_in, logprob_gaps
from tests.support import servers


def test_the_fully_async_loop_trains_rollouts_that_outlast_an_update(job_of, store):
    job = job_of(
        {"quick": ["waits", "crash"], "slow": ["outlasts"] * 2, "slower": ["lingers"] * 2},
        **{
            "rollfit.play": "tests.peers.skyrl.agent:play_async",
            "rollfit.batch.max_staleness": 1,
            "trainer.fully_async.enabled": True,
            "trainer.algorithm.policy_loss_type": "dppo",
            "trainer.fully_async.max_staleness_steps": 2,
            "trainer.fully_async.num_parallel_generation_workers": 3,
            "trainer.train_batch_size": 1,
            "trainer.policy_mini_batch_size": 1,
            "trainer.algorithm.grpo_norm_by_std": True,
        },
    )
    job.run_here()

    for step, task in [(1, "quick"), (2, "slow"), (3, "slower")]:
        check_batch(job.batch(step), [play for play in job.plays() if play["task"] == task])
        check_shown(job, store, step)
        logged = job.logged()[step]
        assert logged["rollfit/rollouts"] == 2
        assert logged["rollfit/staleness/max"] == logged["async/staleness_max"] == step - 1
        assert (logged["rollfit/tokens/untrained/stale_weights"] > 0) == (step == 3)
    logged = job.logged()[2]
    assert (logged["rollfit/weight_version/min"], logged["rollfit/weight_version/max"]) == (0, 1)


def test_calls_reach_the_adapter_although_the_agent_names_the_base(job_of, model, server):
    untrained = {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
    servers.fetch(f"{server}/collective_rpc", untrained, timeout=300)
    settings = {"trainer.policy.model.lora.rank": 8, "trainer.epochs": 2}
    job = job_of({"task": ["one_turn", "extends"]}, **settings)
    job.run_here()

    for step in (1, 2):
        assert logprob_gaps(job.batch(step)).max() < 1e-2


def test_rloo_with_a_mean_of_each_sequence_and_a_group_that_is_left_out(job_of, store, monkeypatch):
    weighed = []
    weigh = SyncTrainer._normalize_advantages

    def spy(*arguments):
        weighed.append(weigh(*arguments))
        return weighed[-1]

    monkeypatch.setattr(SyncTrainer, "_normalize_advantages", spy)
    train = {"equal": ["one_turn", "one_turn"], "unequal": ["one_turn", "cut_history"]}
    settings = {
        "trainer.algorithm.zero_variance_filter": True,
        "trainer.algorithm.advantage_estimator": "rloo",
        "trainer.algorithm.loss_reduction": "sequence_mean",
    }
    job = job_of(train, **settings)
    job.run_here()

    groups = groups_in(job.batch(1))
    losses = sorted(sum(sum(row.mask) for row in group) for group in groups)
    logged = job.logged()[1]
    assert losses == [0, logged["rollfit/tokens/trained"]]
    assert logged["rollfit/tokens/untrained/equal_rewards"] > 0
    assert logged["reward/num_zero_variance_filtered"] == 1
    assert logged["reward/avg_raw_reward"] == (2 + 2 + 2 + 0.75) / 4
    check_shown(job, store, 1)
    # The two advantages cancel only if the rollout with more rows weighs no more.
    assert max(map(len, groups)) > 2
    weights = weighed[0]["advantages"] * weighed[0]["loss_mask"]
    assert weights.any() and weights.sum() == pytest.approx(0, abs=1e-6)


def test_a_step_that_the_servers_mostly_failed_stops_the_job(job_of):
    job = job_of({"task": ["one_turn", "fault", "fault", "fault"]})
    with pytest.raises(UntrainableError, match="3 of this step's 4 tries"):
        job.run_here()


def test_a_policy_that_the_servers_lack_is_refused_before_any_rollout(job_of):
    settings = {"generator.inference_engine.served_model_name": "another"}
    job = job_of({"task": ["one_turn", "one_turn"]}, **settings)
    with pytest.raises(ConfigError, match="'another'"):
        job.run_here()
    assert not (job.folder / "plays.jsonl").exists()
