import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import UntrainableError
from tests.training.records import advantages, build, call, healthy, metric, rewards, rollout, rows


def test_a_long_loser_has_one_vote():
    loser = rollout(0, *(call([turn], [9]) for turn in range(6)))
    batch = build(healthy(1), healthy(0.5), loser)
    assert advantages(batch) == pytest.approx([1, 0] + [-1] * 6, abs=1e-5)


def test_without_normalisation_the_advantage_is_the_distance_from_the_mean():
    assert advantages(build(healthy(3), healthy(-1), normalize_std=False)) == [2, -2]


def test_an_advantage_that_no_tensor_can_hold_is_refused():
    rollouts = healthy(3e38), healthy(-3e38), healthy(-3e38)
    assert max(advantages(build(*rollouts))) == pytest.approx(2 / 3**0.5)
    with pytest.raises(ConfigError, match="Scale the rewards down"):
        build(*rollouts, normalize_std=False)


def test_equal_rewards_give_exactly_no_advantage():
    assert advantages(build(*(healthy(1e9 + 0.1) for _ in range(3)))) == [0, 0, 0]


def test_a_group_is_one_group_id_in_one_step():
    rollouts = healthy(1, step=0), healthy(0, step=0), healthy(7, step=1), healthy(5, step=1)
    batch = build(*rollouts, normalize_std=False)
    assert advantages(batch) == [0.5, -0.5, 1, -1]
    assert batch["uid"].tolist() == ["task@0", "task@0", "task@1", "task@1"]
    assert rewards(build(*rollouts, healthy(9), step=0)) == [1, 0]
    with pytest.raises(UntrainableError, match="No training rollout has finished in step 2"):
        build(*rollouts, step=2)


def test_rollouts_without_a_group_stand_alone_and_are_reported():
    batch = build(healthy(1, group_id=None), healthy(0.2, group_id=None))
    assert advantages(batch) == [0, 0]
    assert len(set(batch["uid"])) == metric(batch, "thin_groups") == 2


def test_names_that_look_alike_do_not_join_groups():
    batch = build(
        healthy(group_id="a", step=1),
        healthy(group_id="a@1"),
        healthy(rollout_id="a@1", group_id=None),
        healthy(group_id="padding"),
        micro_batch_size=5,
    )
    assert len(set(batch["uid"])) == 5


def test_attempts_never_merge():
    first = rollout(0, call([1], [2]), rollout_id="r", attempt_id="1")
    second = rollout(1, call([1, 2, 3], [4]), rollout_id="r", attempt_id="2")
    batch = build(first, second)
    assert rows(batch) == [([1], [2], [1]), ([1, 2, 3], [4], [1])]
    assert (batch["attempt_id"].tolist(), rewards(batch)) == (["1", "2"], [0, 1])


def test_a_rollout_given_twice_counts_once():
    twice = healthy(0)
    assert rewards(build(twice, healthy(1), twice)) == [0, 1]
