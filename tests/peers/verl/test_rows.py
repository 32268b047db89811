"""The order of a step's rows."""

import pytest

from rollfit.training.trainers.verl.rows import spread_out


@pytest.mark.parametrize("trained", [1, 3, 8])
@pytest.mark.parametrize("masked", [0, 1, 4, 9])
def test_every_mini_batch_has_loss_if_there_is_enough_to_go_round(trained, masked):
    has_loss = [True] * trained + [False] * masked
    order = spread_out(has_loss)
    assert sorted(order) == list(range(len(has_loss)))
    size = -(-masked // trained) + 2  # one more than the least that could work
    for start in range(0, len(order), size):
        assert any(has_loss[index] for index in order[start : start + size])


def test_a_step_with_no_loss_keeps_its_rows():
    assert spread_out([False, False]) == [0, 1]
