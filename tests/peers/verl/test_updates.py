"""A step's rows, as verl's own code cuts them into ranks and mini-batches, and takes their loss."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.utils.losses import ppo_loss

from rollfit.training.verl.losses import allow_masked_micro_batches
from rollfit.training.verl.updates import arrange_updates
from tests.peers.verl.in_memory import Queue, config

ROLLOUTS, SIZE, RANKS, MICRO_BATCH = 256, 32, 8, 2
ACTOR = "actor_rollout_ref.actor"
JOB = f"""
    algorithm.adv_estimator=gae {ACTOR}.ppo_mini_batch_size={SIZE // 4}
    {ACTOR}.ppo_micro_batch_size_per_gpu={MICRO_BATCH}
    critic.ppo_micro_batch_size_per_gpu={MICRO_BATCH}
"""


class Workers:
    """Keeps each mini-batch's keys by rank, as verl's dispatch and its workers would take them."""

    def __init__(self):
        self._dispatch_info = dict.fromkeys(["actor", "train"], range(RANKS))
        self.mini_batches = []

    def update_actor(self, batch):
        self.settings = settings = batch.extra_info
        rows = TensorDict({"row": torch.arange(len(batch))}, len(batch))
        size, options = settings["mini_batch_size"] // RANKS, settings["dataloader_kwargs"]
        by_rank = [
            tensordict_utils.make_iterator(own, size, epochs=1, dataloader_kwargs=options)
            for own in rows.chunk(RANKS)
        ]
        for each in zip(*by_rank, strict=True):
            self.mini_batches.append([[batch.keys[row] for row in own["row"]] for own in each])
        return {"metrics": {"mfu": 0}}

    def train_mini_batch(self, batch):
        output = self.update_actor(batch)
        return SimpleNamespace(get=lambda: output)


class Trainer:
    _update_actor, _update_critic = PPOTrainer._update_actor, PPOTrainer._update_critic
    use_critic = True

    def __init__(self, overrides):
        self.config = config(f"{JOB} {overrides}")
        self.actor_rollout_wg, self.critic_wg = Workers(), Workers()


@pytest.fixture
def step_with(monkeypatch):
    def take(rollouts_with_loss, most_rows=1, overrides=""):
        draw = random.Random(rollouts_with_loss)
        chosen = draw.sample(range(ROLLOUTS), rollouts_with_loss)
        rows = {}
        for rollout in range(ROLLOUTS):
            for index in range(draw.randint(1, most_rows)):
                mask = torch.full((draw.randint(2, 400),), int(rollout in chosen))
                key = f"task{rollout // 4}_{rollout % 4}_{index}"
                rows[key] = {"response_mask": mask, "loss_mask": mask}
        queue, trainer = Queue(monkeypatch), Trainer(overrides)
        batch = queue.batch(dict(draw.sample(list(rows.items()), len(rows))))
        arrange_updates(trainer)
        batch = trainer._update_actor(trainer._update_critic(batch, {}), {})
        assert set(batch.keys) == set(queue.rows), "verl clears only its batch's rows"
        trained = {key for key, row in queue.rows.items() if row["response_mask"].any()}
        assert trained == {key for key, row in rows.items() if row["loss_mask"].any()}
        return SimpleNamespace(
            trained=trained, actor=trainer.actor_rollout_wg, critic=trainer.critic_wg
        )

    return take


@pytest.mark.parametrize("most_rows", [1, 5])
@pytest.mark.parametrize("rollouts", [0, 1, 8, 33, 255, 256])
def test_updates_share_whole_rollouts_evenly_however_many_rows_they_have(
    rollouts, most_rows, step_with
):
    overrides = f"critic.ppo_mini_batch_size={SIZE // 2} {ACTOR}.shuffle=true"
    step = step_with(rollouts, most_rows, overrides)
    for workers, size in ((step.actor, SIZE), (step.critic, 2 * SIZE)):
        assert len(workers.mini_batches) == -(-rollouts // size)
        seen, counts = Counter(), []
        for mini_batch in workers.mini_batches:
            assert workers.settings["global_batch_size"] == size
            assert all(len(keys) % MICRO_BATCH == 0 for keys in mini_batch)
            by_rank = [step.trained.intersection(keys) for keys in mini_batch]
            trained = set().union(*by_rank)
            assert sum(map(bool, by_rank)) == min(len(trained), RANKS)
            seen.update(trained)
            counts.append(len({key.rsplit("_", 1)[0] for key in trained}))
        assert seen == Counter(step.trained)
        assert sum(counts) == rollouts
        assert max(counts, default=0) - min(counts, default=0) <= 1


def test_a_critic_with_only_the_older_micro_batch_size_is_updated(step_with):
    older = "critic.ppo_micro_batch_size_per_gpu=null critic.ppo_micro_batch_size=8"
    assert len(step_with(SIZE, overrides=older).critic.mini_batches) == 1


def test_4_rows_of_256_on_8_ranks_are_one_update_with_their_mean_loss(step_with):
    step = step_with(4)
    (mini_batch,) = step.actor.mini_batches
    masks = [torch.tensor([[key in step.trained] for key in keys]) for keys in mini_batch]
    tokens = sum(int(mask.sum()) for mask in masks)  # every engine adds these up over the ranks
    losses = [agg_loss(torch.ones(mask.shape), mask, "token-mean", RANKS, tokens) for mask in masks]
    assert torch.stack(losses).mean() == 1


def micro_batch(mask):
    """One row of two prompt tokens and three more, and the model's output for it."""

    def nested(values):
        return torch.nested.as_nested_tensor([torch.tensor(values)], layout=torch.jagged)

    row = {"prompts": [1, 2], "responses": [3, 4, 5], "response_mask": mask}
    row |= {"old_log_probs": [-1.0] * 3, "advantages": [1.0] * 3}
    data = TensorDict({name: nested(values) for name, values in row.items()}, 1)
    tensordict_utils.assign_non_tensor(data, dp_size=1, batch_num_tokens=3, global_batch_size=1)
    return {"data": data, "model_output": {"log_probs": -torch.ones(5, requires_grad=True)}}


def test_bypass_mode_takes_the_masked_micro_batch_on_which_verls_own_raises():
    composed = config(f"{JOB} {ACTOR}.policy_loss.loss_mode=bypass_mode")
    actor = omega_conf_to_dataclass(composed.actor_rollout_ref.actor)
    with pytest.raises(ValueError, match="at least one valid token"):
        ppo_loss(actor, **micro_batch([0, 0, 0]))
    given = []
    allow_masked_micro_batches(SimpleNamespace(set_loss_fn=given.append), composed)
    (loss,) = given
    assert loss(**micro_batch([1, 0, 1]))[0] == ppo_loss(actor, **micro_batch([1, 0, 1]))[0] != 0
    masked = micro_batch([0, 0, 0])
    value, metrics = loss(**masked)
    assert value == metrics["actor/pg_loss"].aggregate() == 0
    assert not torch.autograd.grad(value, masked["model_output"]["log_probs"])[0].any()
    assert not masked["data"]["response_mask"].values().any()
