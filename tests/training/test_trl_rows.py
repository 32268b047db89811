"""The shape of TRL's rows. tests/peers/trainers has the real trainer."""

import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import UntrainableError, samples
from rollfit.training.trl import rollout_rows
from rollfit.training.trl import rows as layout
from tests.training.records import call, choice, failure, healthy, options, placeholder, rollout


def test_each_id_gets_one_row_in_the_order_asked():
    cut = choice([9], cut_by="window")
    rollouts = [
        rollout(1, call([1], [2]), call([3], [4]), call([5], cut), rollout_id="broken"),
        rollout(-1, placeholder(), rollout_id="overflow"),
        healthy(None, rollout_id="died"),
        rollout(2, call([1], [2]), call([1, 2, 3], [4]), rollout_id="retried", attempt_id="1"),
        healthy(None, rollout_id="retried", attempt_id="2"),
        healthy(rollout_id="of another process"),
    ]
    ids = ["died", "retried", "overflow", "broken"]
    rows = rollout_rows(rollouts, ids, options(cut_replies="mask", failure_reward=None))
    assert rows["prompt_ids"] == [[0], [1], [0], [3]]
    assert rows["completion_ids"] == [[0], [2, 3, 4], [0], [4]]
    assert rows["env_mask"] == [[0], [1, 0, 1], [0], [1]]
    assert list(map(len, rows["logprobs"])) == [1, 3, 1, 1]
    assert rows["rollfit_reward"] == [None, 2, -1, 1]
    assert rows["drop_reason"] == ["no_reward", None, "prompt_too_long", None]
    assert rows["rollfit_metrics"]["rollfit/rows_left_out"] == 2


def test_an_unfinished_rollout_is_an_error_and_not_a_shifted_group():
    with pytest.raises(ConfigError, match="'unfinished'"):
        rollout_rows([healthy(rollout_id="a")], ["unfinished", "a"], options())


def test_the_drop_rate_is_that_of_all_processes():
    dropped = rollout(0, placeholder(), rollout_id="a")
    assert rollout_rows([dropped, healthy()], ["a"], options())["env_mask"] == [[0]]
    with pytest.raises(UntrainableError):
        rollout_rows([dropped], ["a"], options())


@pytest.mark.parametrize(
    ("choose", "completion", "share"),
    [(layout.best_row, [4, 4], 3 / 6), (layout.every_row, [2, 2, 4, 4, 6], 0)],
)
def test_the_plug_in_gives_one_sequence_for_each_rollout(choose, completion, share):
    broken = rollout(1, call([1], [2, 2]), call([3], [4, 4]), call([5], [6]))
    spoiled = rollout(0, call([1], [2]), failure("upstream_error", status=500))
    step = samples([broken, spoiled], options())
    chosen = [choose(scored, options()) for scored in step.rollouts]
    output = layout.training_output(step.rollouts, chosen, {}, options())
    assert output["completion_ids"] == [completion, [0]]
    assert output["env_mask"] == [[1] * len(completion), [0]]
    assert output["rollfit_reward"] == [1, None]
    metrics = layout.metrics_given(step, chosen, options(max_drop_rate=1))
    assert metrics["rollfit/left_out_share"] == share


def test_losing_over_half_of_the_loss_to_one_row_a_rollout_raises_until_that_is_allowed():
    rewrites = rollout(1, *(call([turn], [9] * 8) for turn in range(5)), rollout_id="a")
    step = samples([rewrites], options())
    best = [layout.best_row(scored, options()) for scored in step.rollouts]
    remedy = "only 8 of the 40 tokens .* EveryRowTrainer .* max_drop_rate=1"
    with pytest.raises(UntrainableError, match=remedy):
        layout.metrics_given(step, best, options())
    with pytest.raises(UntrainableError, match=remedy):
        rollout_rows([rewrites], ["a"], options())
    rows = rollout_rows([rewrites], ["a"], options(max_drop_rate=1))
    assert rows["rollfit_metrics"]["rollfit/tokens/untrained/row_left_out"] == 32
