import math

import pytest

from rollfit.training import UntrainableError
from tests.training.records import build, call, choice, failure, healthy, metric, rollout, rows


def test_turns_that_extend_each_other_become_one_row_in_verls_layout():
    turns = call([1, 2], [3, 4]), call([1, 2, 3, 4, 5], [6])
    batch = build(rollout(0.5, *turns), max_prompt_tokens=3, max_response_tokens=5, pad_token_id=9)
    assert {key: array[0].tolist() for key, array in batch.arrays.items()} == {
        "prompts": [9, 1, 2],
        "responses": [3, 4, 5, 6, 9],
        "input_ids": [9, 1, 2, 3, 4, 5, 6, 9],
        "attention_mask": [0, 1, 1, 1, 1, 1, 1, 0],
        "position_ids": [0, 0, 1, 2, 3, 4, 5, 5],
        "response_mask": [1, 1, 0, 1, 0],
        "token_level_scores": [0, 0, 0, 0.5, 0],
        "rollout_log_probs": [-3 / 1024, -4 / 1024, 0, -6 / 1024, 0],
        "advantages": [0, 0, 0, 0, 0],
        "is_drop_mask": False,
        "uid": "task",
        "group_id": "task",
        "rollout_id": batch["rollout_id"][0],
        "attempt_id": "",
        "drop_reason": "",
        "turn_index": [0, 0, -1, 1, -1],
        "weight_versions": [-1] * 5,
        "weight_version_min": -1,
        "weight_version_max": -1,
        "model": "",
    }


def test_a_template_that_strips_reasoning_gives_separate_rows_and_a_prefix_break():
    thought = 7
    batch = build(rollout(1, call([1], [thought, 3]), call([1, 3, 4], [thought, 5])))
    assert rows(batch) == [([1], [thought, 3], [1, 1]), ([1, 3, 4], [thought, 5], [1, 1])]
    assert (metric(batch, "prefix_breaks"), metric(batch, "width_breaks")) == (1, 0)


def test_an_equal_reply_after_another_prompt_is_no_extension():
    assert len(build(rollout(1, call([1], [3]), call([2, 3, 4], [5])))) == 2


def test_a_row_that_would_outgrow_its_width_starts_a_new_one():
    turns = (
        call([1], [2]),
        call([1, 2, 3], [4]),
        call([1, 2, 3, 4], [5]),
        call([1, 2, 3, 4, 5], [6]),
    )
    batch = build(rollout(1, *turns), max_response_tokens=3)
    assert rows(batch) == [([1], [2, 3, 4], [1, 0, 1]), ([1, 2, 3, 4], [5, 6], [1, 1])]
    assert (metric(batch, "prefix_breaks"), metric(batch, "width_breaks")) == (0, 1)


def test_a_later_turn_merges_even_if_its_prompt_is_wider_than_the_prompt_width():
    batch = build(rollout(1, call([1], [2]), call([1, 2, 3], [4])), max_prompt_tokens=1)
    assert rows(batch) == [([1], [2, 3, 4], [1, 0, 1])]


@pytest.mark.parametrize("wide", [call([5] * 9, [6]), call([5], [6] * 9)])
def test_a_turn_too_wide_for_any_row_is_left_out_whole(wide):
    batch = build(rollout(1, call([1] * 8, [2] * 8), wide), rollout(0, wide))
    assert rows(batch) == [([1] * 8, [2] * 8, [1] * 8), ([0], [0], [0])]
    assert batch["drop_reason"].tolist() == ["", "too_wide"]
    assert metric(batch, "turns_too_wide") == 2


def test_interleaved_conversations_each_keep_their_row():
    turns = call([1], [2]), call([5], [6]), call([1, 2, 3], [4]), call([5, 6, 7], [8])
    assert rows(build(rollout(1, *turns))) == [
        ([1], [2, 3, 4], [1, 0, 1]),
        ([5], [6, 7, 8], [1, 0, 1]),
    ]


def test_every_choice_is_a_sample_and_the_next_turn_extends_the_one_that_the_agent_took():
    batch = build(rollout(1, call([1], [2], [3], [4]), call([1, 3, 5], [6])))
    assert rows(batch) == [([1], [2], [1]), ([1], [4], [1]), ([1], [3, 5, 6], [1, 0, 1])]
    assert (metric(batch, "extra_choices"), metric(batch, "prefix_breaks")) == (2, 0)


def test_each_choice_of_a_prompt_list_has_its_own_prompt():
    choices = choice([3], prompt_token_ids=[1]), choice([4], prompt_token_ids=[2])
    assert rows(build(rollout(1, call([1], *choices)))) == [([1], [3], [1]), ([2], [4], [1])]


def test_validation_superseded_and_failed_calls_give_no_token():
    first = call([1], [7], id="first")
    second = failure("timeout", id="second", retry_of="first")
    fragment = call([1, 2], [7], is_drop=True, drop_reason="disconnected")
    judge = call([7], [7], mode="val")
    calls = first, second, fragment, call([1], [2], retry_of="second"), judge
    batch = build(rollout(1, *calls), rollout(1, judge), max_drop_rate=0)
    assert rows(batch) == [([1], [2], [1])]
    assert (metric(batch, "calls_superseded"), metric(batch, "rollouts")) == (2, 1)


@pytest.mark.parametrize("bare", [call(None, [2]), call([], [2]), call([1], None), call([1], [])])
def test_a_turn_without_ids_is_left_out_and_counted(bare):
    batch = build(healthy(), rollout(0, bare))
    assert rows(batch)[1] == ([0], [0], [0])
    assert batch["drop_reason"][1] == "ids_missing"
    assert metric(batch, "turns_without_ids") == 1


@pytest.mark.parametrize("logprobs", [None, [-1.0], [-1.0, math.nan], [-1.0, -math.inf]])
def test_a_turn_without_logprobs_carries_no_loss_unless_logprobs_are_not_wanted(logprobs):
    bare = rollout(0, call([1], choice([2, 3], logprobs=logprobs)))
    batch = build(healthy(), bare)
    assert rows(batch)[1] == ([1], [2, 3], [0, 0])
    assert not batch["rollout_log_probs"][1].any()
    with pytest.raises(UntrainableError, match="logprobs_missing: 1"):
        build(bare)
    batch = build(bare, logprobs=False)
    assert rows(batch) == [([1], [2, 3], [1, 1])]
    assert "rollout_log_probs" not in batch.arrays
