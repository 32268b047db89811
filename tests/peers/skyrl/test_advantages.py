"""Rollouts in several rows get what stock SkyRL gives the same rollouts in one row each."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from skyrl.backends.skyrl_train.utils.ppo_utils import get_kl_controller
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.generators.base import TrajectoryID
from skyrl.train.trainer import RayPPOTrainer

from rollfit.training import samples
from rollfit.training.skyrl import rows
from rollfit.training.skyrl.images import Pixels
from rollfit.training.skyrl.trainers import SyncTrainer
from tests.training.records import call, failure, options, placeholder, rollout

GROUPS, SIZE = 4, 3
OPTIONS = options(max_prompt_tokens=99, max_response_tokens=99, max_drop_rate=1)


def played(draw, tokens):
    """A rollout's calls, and its response and mask as one row. No two tokens have the same id."""
    conversations = [[next(tokens)] for _ in range(draw.randint(1, 3))]
    calls, response, mask = [], [], []
    for _ in range(draw.randint(1, 5)):
        history = draw.choice(conversations)
        observation = list(itertools.islice(tokens, draw.randint(1, 3) * (len(history) > 1)))
        reply = list(itertools.islice(tokens, draw.randint(1, 4)))
        has_loss = draw.random() < 0.8
        calls.append(call(history + observation, reply, task_cut=not has_loss))
        history += observation + reply
        response += observation + reply
        mask += [0] * len(observation) + [int(has_loss)] * len(reply)
    return calls, response, mask


def trainer_of(kind, settings, ranks):
    """With no model: a token's id gives its value and its logprobs."""
    trainer = object.__new__(kind)
    trainer.cfg = SkyRLTrainConfig.from_cli_overrides(
        {
            "generator.n_samples_per_prompt": SIZE,
            "generator.step_wise_trajectories": kind is SyncTrainer,
            "trainer.train_batch_size": GROUPS,
            "trainer.policy_mini_batch_size": 2,
            "trainer.algorithm.gamma": 0.9,
            "trainer.algorithm.lambd": 0.8,
            "trainer.algorithm.max_seq_len": 10,
            "trainer.algorithm.kl_loss_coef": 0.3,
            "trainer.algorithm.kl_ctrl.type": "adaptive",
            "trainer.algorithm.kl_ctrl.horizon": 100,
            **{f"trainer.algorithm.{name}": value for name, value in settings.items()},
        }
    )
    trainer.all_metrics = {}
    trainer.global_step = 1
    trainer.tokenizer = SimpleNamespace(pad_token_id=0)
    trainer.dispatch = SimpleNamespace(get_lcm_dp_size=lambda: ranks)
    trainer.reward_kl_controller = get_kl_controller(trainer.cfg.trainer.algorithm)
    return trainer


def trained(trainer, output, uids):
    """By token id, its advantage, its return, and its advantage as the loss gets it."""
    output, uids = RayPPOTrainer.postprocess_generator_output(trainer, output, uids)
    data = trainer.convert_to_training_input(output, uids)
    ids = data["sequences"][:, -data.metadata["response_length"] :]
    data["values"] = ids.sin() * data["response_mask"]
    data["action_log_probs"] = -(ids * 2).sin().abs()
    data["base_action_log_probs"] = -(ids * 3).sin().abs()
    if trainer.cfg.trainer.algorithm.use_kl_in_reward:
        data = trainer.apply_reward_kl_penalty(data)
    data = trainer.compute_advantages_and_returns(data)
    results = [data["advantages"], data["returns"]]
    boundaries = (data.metadata[f"policy_{each}_boundaries"] for each in ("mini_batch", "prompt"))
    results.append(trainer._normalize_advantages(data, *boundaries)["advantages"])
    has_loss = data["loss_mask"].bool()
    return dict(zip(ids[has_loss].tolist(), torch.stack(results, -1)[has_loss], strict=True))


def through_rollfit(rollouts, settings):
    step = samples(rollouts, OPTIONS)
    groups = {}
    for number, scored in enumerate(step.rollouts):
        uid = scored.rollout.group_id
        groups.setdefault(uid, []).append((TrajectoryID(uid, number), scored))
    trainer = trainer_of(SyncTrainer, settings, ranks=7)
    trainer._in_batch = [each for group in groups.values() for each in rows.for_training(group)]
    trainer._step = step
    trainer._pixels = Pixels(trainer.cfg)
    trainer._gateways = SimpleNamespace(record_step=lambda *_, **__: None)
    output = rows.generator_output(trainer._in_batch, OPTIONS)
    uids = [name.instance_id for name in output["trajectory_ids"]]
    return trainer, trained(trainer, output, uids)


@pytest.mark.parametrize("kl", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"advantage_estimator": "grpo", "loss_reduction": "prompt_mean"},
        {"advantage_estimator": "grpo", "grpo_norm_by_std": True, "loss_reduction": "token_mean"},
        {"advantage_estimator": "rloo", "loss_reduction": "sequence_mean"},
        {"advantage_estimator": "maxrl", "loss_reduction": "seq_mean_token_sum_norm"},
        {"advantage_estimator": "gae", "loss_reduction": "token_mean"},
        {"advantage_estimator": "reinforce++", "advantage_batch_normalize": True},
    ],
    ids=str,
)
def test_split_rollouts_get_what_stock_skyrl_gives_them_unsplit(settings, kl):
    settings = settings | {"use_kl_in_reward": kl}
    draw, tokens = random.Random(1), itertools.count(1)
    plays = [played(draw, tokens) for _ in range(GROUPS * SIZE - 1)]
    plays.insert(4, ([placeholder()], [0], [0]))  # its first prompt did not fit
    rewards = [draw.uniform(2, 5) for _ in plays]
    uids = [f"task-{number // SIZE}" for number in range(len(plays))]
    rollouts = [
        rollout(reward, *calls, group_id=uid)
        for (calls, *_), reward, uid in zip(plays, rewards, uids, strict=True)
    ]
    ours, found = through_rollfit(rollouts, settings)
    assert ours.all_metrics["generate/batch_num_seq"] > len(plays) + 5

    stock = trainer_of(RayPPOTrainer, settings, ranks=1)
    _, responses, masks = map(list, zip(*plays, strict=True))
    unsplit = {"response_ids": responses, "loss_masks": masks, "rewards": rewards}
    expected = trained(stock, unsplit | {"prompt_token_ids": [[0]] * len(plays)}, uids)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert ours.reward_kl_controller.value == pytest.approx(stock.reward_kl_controller.value)
    for name in {"loss/avg_kl", "loss/avg_raw_advantages_abs"} & stock.all_metrics.keys():
        assert ours.all_metrics[name] == pytest.approx(stock.all_metrics[name])


@pytest.mark.parametrize("estimator", ["grpo", "maxrl", "reinforce++"])
def test_a_rollout_that_has_lost_its_group_is_compared_only_with_the_batch(estimator):
    def spoilt(uid):
        return rollout(None, call([1], [2]), failure("aborted", status=503), group_id=uid)

    rollouts = [rollout(5, call([1], [10]), group_id="lone"), spoilt("lone"), spoilt("lost")]
    for number, uid in enumerate("aabb"):
        rollouts.append(rollout(number, call([1], [11 + number]), group_id=uid))
    settings = {"advantage_estimator": estimator, "use_kl_in_reward": estimator == "grpo"}
    _, found = through_rollfit(rollouts, settings)
    rewards = torch.tensor([5.0, 0, 1, 2, 3])
    whitened = float((5 - rewards.mean()) / rewards.std())
    assert found[10][0] == pytest.approx(whitened if estimator == "reinforce++" else 0, abs=1e-5)
