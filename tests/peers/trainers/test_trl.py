"""`rollout_rows` under a rollout_func of the user's own."""

import copy

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rollfit.training import BatchOptions, Client
from rollfit.training.trl import recorded_reward, rollout_rows
from tests.peers.trainers.agent import FATES, play

DATASET = Dataset.from_dict({"prompt": ["Do the task."]})
OPTIONS = BatchOptions(max_prompt_tokens=128, max_response_tokens=128, overflow_reward=-1.0)
OVERFLOW = list(FATES).index("overflow")


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    return GRPOConfig(
        output_dir=tmp_path,
        max_steps=1,
        num_generations=4,
        per_device_train_batch_size=4,
        optim="sgd",
        learning_rate=0.01,
        max_grad_norm=0,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def gradient(policy, config, rows):
    """Of one real step on `rows`."""
    found = []

    class Capture(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))

    GRPOTrainer(
        model=copy.deepcopy(policy),
        args=config,
        train_dataset=DATASET,
        rollout_func=lambda *_: copy.deepcopy(rows),
        reward_funcs=recorded_reward,
        callbacks=[Capture()],
    ).train()
    return found[0]


def test_grpo_steps_on_real_rollouts_and_the_minimal_rows_tokens_do_not_matter(
    gateway_url, policy, config
):
    fates, before = iter(FATES), policy.model.norm.weight.clone()
    client = Client(gateway_url)

    def rollout_func(prompts, _):
        ids = [f"trl-{index}" for index in range(len(prompts))]
        for rollout_id in ids:
            reward = play(client.base_url(rollout_id), next(fates))
            client.finish(rollout_id, reward, group_id="task", step=0)
        return rollout_rows(client.rollouts(0), ids, OPTIONS)

    trainer = GRPOTrainer(
        model=policy,
        args=config,
        train_dataset=DATASET,
        rollout_func=rollout_func,
        reward_funcs=recorded_reward,
    )
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["reward"] == 0.75
    assert log["rollfit/dropped/prompt_too_long"] == log["rollfit/rows_minimal"] == 1
    assert log["rollfit/calls_truncated"] == log["rollfit/rows_left_out"] == 1
    assert list(trainer._logs["advantages"]) == pytest.approx([0.5] * 3 + [-1.5], abs=1e-3)
    assert not torch.equal(policy.model.norm.weight, before)
    assert 0 < log["grad_norm"] < float("inf")

    rollouts = client.rollouts(0)
    ids = [rollout.rollout_id for rollout in rollouts]
    rows = rollout_rows(rollouts, ids, OPTIONS)
    cut = list(FATES).index("truncated")
    assert rollouts[cut].calls[-1].outcome == "truncated"
    assert rows["prompt_ids"][cut] == rollouts[cut].calls[-1].prompt_token_ids

    del policy.model.layers[2:]  # three more steps follow, and depth adds nothing to them
    policy.config.num_hidden_layers = 2
    baseline = gradient(policy, config, rows)
    assert baseline.any()
    rows["prompt_ids"][OVERFLOW], rows["completion_ids"][OVERFLOW] = [1234], [4321]
    assert torch.equal(gradient(policy, config, rows), baseline)
    rows["env_mask"][OVERFLOW] = [1]  # what an unflagged placeholder would do
    assert not torch.allclose(gradient(policy, config, rows), baseline, atol=1e-3)
