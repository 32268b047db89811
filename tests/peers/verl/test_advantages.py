"""Rollouts that are split into rows get what verl's own trainer gives them as one row each."""

import random
from types import SimpleNamespace

import pytest
import torch
from verl.trainer.ppo.core_algos import get_kl_controller
from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from rollfit.training.verl.advantages import add_advantages
from rollfit.training.verl.refusals import ESTIMATORS_BY_GROUP, ESTIMATORS_BY_TOKEN
from tests.peers.verl.in_memory import Queue, config

ESTIMATORS = [*ESTIMATORS_BY_GROUP, *ESTIMATORS_BY_TOKEN]
KL = "algorithm.use_kl_in_reward=true algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.kl_coef=0.3"
CORRECTION = "algorithm.rollout_correction"
FIGURES = ("rollout_log_probs", "old_log_probs", "ref_log_prob", "values")
# The turns that each row holds, for the rollouts of a group. The third has a sub-agent between its
# turns, and the last has no loss.
SPLITS = [[[0, 1, 2]], [[0], [1], [2], [3]], [[1, 2], [0, 3]], [[0, 1], [], [2]], [[]]]


def stretch(tokens, has_loss):
    figures = {name: -torch.rand(tokens) for name in FIGURES}
    return figures | {"response_mask": torch.full((tokens,), int(has_loss))}


def row_of(stretches, uid, reward):
    row = {name: torch.cat([each[name] for each in stretches]) for name in stretches[0]}
    scores = torch.zeros(len(row["response_mask"]))
    scores[-1] = reward
    return row | {"rm_scores": scores, "uid": uid}


def with_observations(turns):
    return [stretch(2, False), *(part for turn in turns for part in (stretch(3, False), turn))]


def played(groups):
    """The same rollouts as one row each and as several, both by key. Split rows end masked."""
    torch.manual_seed(0)
    draw = random.Random(0)
    whole, split = {}, {}
    for uid, splits in groups.items():
        for seat, rows in enumerate(splits):
            turns = [stretch(draw.randint(1, 5), True) for row in rows for _ in row]
            reward = draw.uniform(-1, 2)
            whole[f"{uid}_{seat}_0"] = row_of(with_observations(turns), uid, reward)
            for index, places in enumerate(rows):
                stretches = with_observations(turns[place] for place in places)
                row = row_of([*stretches, stretch(1, False)], uid, reward)
                row["extra_fields"] = {
                    "rollout_id": f"{uid}_{seat}",
                    "turns": [(place, len(turns[place]["values"])) for place in places],
                    "turn_rewards": [],
                }
                row["loss_mask"] = row["response_mask"]
                split[f"{uid}_{seat}_{index}"] = row
    for index in range(3):  # verl's padding copies another row's extra fields
        split[f"pad_{index}_0"] = row | row_of([stretch(1, False)], "pad", 0)
    return whole, dict(draw.sample(list(split.items()), len(split)))


def trainer_with(overrides):
    composed = config(f"algorithm.gamma=0.9 algorithm.lam=0.8 {overrides}")
    controller = get_kl_controller(composed.algorithm.kl_ctrl)
    return SimpleNamespace(config=composed, kl_ctrl_in_reward=controller)


def by_turn(rows, rollout, name):
    """A figure of each of the rollout's sampled tokens, in the order of its turns."""
    turns = {}
    for key, row in rows.items():
        if key.startswith(f"{rollout}_"):
            sizes = dict(row["extra_fields"]["turns"])
            figures = row[name][row["loss_mask"].bool()]
            turns |= zip(sizes, figures.split(list(sizes.values())), strict=False)
    return [figure for place in sorted(turns) for figure in turns[place].tolist()]


@pytest.fixture
def ours(monkeypatch):
    def run(overrides, split):
        queue, trainer, metrics = Queue(monkeypatch), trainer_with(overrides), {}
        _, known = add_advantages(trainer, queue.batch(split), metrics)
        return SimpleNamespace(rows=queue.rows, trainer=trainer, metrics=metrics, known=known)

    return run


@pytest.fixture
def assert_as_stock(monkeypatch, ours):
    def check(overrides, whole, split, names=("advantages", "returns")):
        found = ours(overrides, split)
        queue, trainer, metrics = Queue(monkeypatch), trainer_with(overrides), {}
        PPOTrainer._compute_advantage(trainer, queue.batch(whole), metrics)
        for key, row in queue.rows.items():
            for name in names:
                expected = row[name][whole[key]["response_mask"].bool()].tolist()
                assert by_turn(found.rows, key[:-2], name) == pytest.approx(expected, abs=1e-5)
        found.stock = SimpleNamespace(trainer=trainer, metrics=metrics)
        return found

    return check


@pytest.mark.parametrize("kl", ["", KL], ids=["no_kl", "kl"])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_split_rollouts_get_stock_verls_advantages_and_returns(estimator, kl, assert_as_stock):
    whole, split = played({"a": SPLITS, "b": SPLITS[:3], "silent": [[[]], [[]]]})
    if estimator == "opo":  # stock verl's baseline is 0/0 for this group, which has no loss
        whole = {key: row for key, row in whole.items() if row["uid"] != "silent"}
    found = assert_as_stock(f"algorithm.adv_estimator={estimator} {kl}", whole, split)
    assert all(row["advantages"].isfinite().all() for row in found.rows.values())


def test_the_kl_controller_counts_rollouts(assert_as_stock):
    found = assert_as_stock(KL, *played({"a": SPLITS}))
    assert found.metrics == pytest.approx(found.stock.metrics, abs=1e-5)
    coefficient = found.trainer.kl_ctrl_in_reward.value
    assert coefficient == found.stock.trainer.kl_ctrl_in_reward.value != 0.3


@pytest.mark.parametrize("estimator", ["grpo", "gae"])
@pytest.mark.parametrize("rejection", ["token_k1", "seq_sum_k1"])
def test_rollout_correction_judges_whole_rollouts(estimator, rejection, assert_as_stock):
    overrides = f"""algorithm.adv_estimator={estimator} {CORRECTION}.rollout_is=sequence
        {CORRECTION}.rollout_rs={rejection} {CORRECTION}.rollout_rs_threshold='0.5_2.0'"""
    names = ("response_mask", "rollout_is_weights", "advantages")
    found = assert_as_stock(overrides, *played({"a": SPLITS, "b": SPLITS}), names)
    assert 0 < found.metrics["rollout_corr/rollout_rs_masked_fraction"] < 1


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_lone_rollout_has_an_advantage_only_where_no_group_is_needed(estimator, assert_as_stock):
    whole, split = played({"a": SPLITS, "lone": SPLITS[1:2]})
    needs_a_group = estimator in ESTIMATORS_BY_GROUP
    if needs_a_group:
        del whole["lone_0_0"]
    found = assert_as_stock(f"algorithm.adv_estimator={estimator} {KL}", whole, split)
    assert any(by_turn(found.rows, "lone_0", "advantages")) != needs_a_group


@pytest.mark.parametrize("estimator", ["grpo", *ESTIMATORS_BY_TOKEN])
def test_groups_of_one_that_were_asked_for_are_as_in_stock_verl(estimator, assert_as_stock):
    groups = {f"task{index}": [rows] for index, rows in enumerate(SPLITS)}
    overrides = f"algorithm.adv_estimator={estimator} actor_rollout_ref.rollout.n=1"
    assert_as_stock(overrides, *played(groups))


def test_a_turns_reward_is_on_its_own_last_token(assert_as_stock):
    whole, split = played({"a": SPLITS[2:3] * 2})
    for key in ("a_0_0", "a_0_1"):
        split[key]["extra_fields"]["turn_rewards"] = [(0, 0.5)]
    (_, tokens), _ = split["a_0_1"]["extra_fields"]["turns"]
    row = whole["a_0_0"]
    row["rm_scores"][row["response_mask"].nonzero()[tokens - 1]] = 0.5
    row["rm_scores"][-1] -= 0.5
    assert_as_stock("algorithm.adv_estimator=gae", whole, split)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_step_with_no_loss_has_no_advantages(estimator, ours):
    _, split = played({"a": [[[]], [[]]]})
    found = ours(f"algorithm.adv_estimator={estimator} {KL}", split)
    assert not any(row["advantages"].any() for row in found.rows.values())


def test_the_viewer_is_told_an_advantage_only_if_the_trainer_has_one_for_the_rollout(ours):
    _, split = played({"a": SPLITS})
    found = ours("algorithm.adv_estimator=rloo", split)
    with_loss = ["a_0", "a_1", "a_2", "a_3"]
    assert found.known == {name: by_turn(found.rows, name, "advantages")[0] for name in with_loss}
    assert ours("algorithm.adv_estimator=gae", split).known == {}
    assert (
        ours(
            "distillation.enabled=true distillation.distillation_loss.use_task_rewards=false", split
        ).known
        == {}
    )
