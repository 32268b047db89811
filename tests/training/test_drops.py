import math
import pickle
from typing import get_args

import pytest

from rollfit.core.errors import ConfigError, ConflictError
from rollfit.core.record import DropReason, Timing
from rollfit.training import UntrainableError
from rollfit.training.samples.verdicts import ENDING_REMEDIES
from tests.training.chats import Chat, system, user
from tests.training.records import (
    INVENTED,
    advantages,
    build,
    call,
    choice,
    failure,
    healthy,
    metric,
    options,
    placeholder,
    rewards,
    rollout,
    rows,
)


def test_three_winners_keep_their_advantage_beside_an_overflow_that_has_no_loss():
    batch = build(healthy(), healthy(), healthy(), rollout(0, placeholder()))
    assert advantages(batch) == pytest.approx([0.5, 0.5, 0.5, 0], abs=1e-5)
    assert rows(batch)[3] == ([0], [0], [0])
    assert batch["is_drop_mask"].tolist() == [False, False, False, True]
    assert batch["drop_reason"].tolist() == ["", "", "", "prompt_too_long"]


def test_a_late_overflow_keeps_its_real_turns_and_placeholders_add_no_row():
    batch = build(healthy(), rollout(-1, call([1], [2]), placeholder(), placeholder()))
    assert rows(batch)[1:] == [([1], [2], [1])]
    assert rewards(batch) == [1, -1]
    assert INVENTED not in batch["input_ids"]
    assert not batch["is_drop_mask"].any()
    assert metric(batch, "dropped/prompt_too_long") == 1


@pytest.mark.parametrize(
    ("calls", "reason"),
    [
        ([placeholder()] * 3, "prompt_too_long"),
        ([placeholder("bad_request")], "bad_request"),
        ([failure("timeout")], "timeout"),
        ([], "no_calls"),
    ],
)
def test_a_reward_with_no_real_turn_sits_on_one_minimal_row(calls, reason):
    batch = build(healthy(), rollout(-1, *calls))
    assert batch["token_level_scores"][1].tolist() == [-1] + [0] * 7
    assert batch["drop_reason"].tolist() == ["", reason]
    assert (metric(batch, "rows_minimal"), metric(batch, "thin_groups")) == (1, 1)


def test_an_error_that_the_agent_recovered_from_is_no_drop():
    compacted = rollout(1, failure("prompt_too_long"), call([1], [2]))
    batch = build(compacted, max_drop_rate=0)
    assert (metric(batch, "drop_rate"), metric(batch, "calls_dropped")) == (0, 1)


@pytest.mark.parametrize("overflow", [placeholder(), failure("prompt_too_long")])
def test_only_an_overflow_gets_the_overflow_reward_and_only_when_one_is_set(overflow):
    died = [rollout(None, overflow), rollout(None, failure("timeout")), healthy(None)]
    rollouts = healthy(-1), healthy(-2), rollout(-3, overflow), *died
    batch = build(*rollouts, max_drop_rate=1, failure_reward=None)
    assert rewards(batch) == [-1, -2, -3]
    assert metric(batch, "unrewarded_share") == 3 / 6
    batch = build(*rollouts, max_drop_rate=1, failure_reward=None, overflow_reward=-5)
    assert rewards(batch) == [-1, -2, -3, -5]
    assert (metric(batch, "unrewarded_share"), metric(batch, "overflow_rewards")) == (2 / 6, 1)


def test_only_turns_that_saw_a_cut_task_lose_their_loss_unless_all_are_to():
    cut = rollout(0, call([1], [2]), call([5], [6], task_cut=True))
    assert rows(build(cut, max_drop_rate=0)) == [([1], [2], [1]), ([5], [6], [0])]
    batch = build(healthy(), cut, normalize_std=False, cut_tasks="mask_rollout")
    assert rows(batch)[1:] == [([1], [2], [0]), ([5], [6], [0])]
    assert advantages(batch) == [0.5, 0, 0]
    assert batch["drop_reason"].tolist() == ["", "task_cut", "task_cut"]
    assert build(cut, cut_tasks="keep")["response_mask"].sum() == 2


def test_a_cut_reply_is_kept_or_masked_and_is_never_a_drop():
    cut = choice([4, 5], finish_reason="length", cut_by="window")
    rollouts = rollout(1, call([1], [2]), call([1, 2, 3], cut)), rollout(0, call([1], cut))
    assert [mask for *_, mask in rows(build(*rollouts))] == [[1, 0, 1, 1], [1, 1]]
    batch = build(*rollouts, cut_replies="mask", max_drop_rate=0)
    assert [mask for *_, mask in rows(batch)] == [[1, 0, 0, 0], [0, 0]]
    assert batch["token_level_scores"][0, 0] == 1  # where GAE still sees it
    assert (metric(batch, "replies_cut"), metric(batch, "turns_masked")) == (2, 2)
    with pytest.raises(UntrainableError, match="reply_cut: 1"):
        build(rollouts[1], cut_replies="mask")


def test_a_rollout_that_ended_on_a_limit_can_lose_its_loss_or_its_reward():
    cut = choice([4], finish_reason="length")
    rollouts = [
        rollout(1, call([1], cut), call([1, 4, 5], [6])),  # it went on after the cut
        rollout(2, call([1], [2]), call([1, 2, 3], cut), turn_rewards=[0.5, None]),
        rollout(3, call([1], [2]), placeholder()),
        rollout(None, call([1], cut)),
    ]
    masked = build(*rollouts, cut_rollouts="mask", failure_reward=-1)
    assert [sum(mask) for *_, mask in rows(masked)] == [2, 0, 0, 0]
    assert rewards(masked) == [1, 2.5, 3, -1]
    assert metric(masked, "tokens/untrained/rollout_cut") == 4
    unpaid = build(*rollouts, cut_rollout_reward=0, failure_reward=-1)
    assert [sum(mask) for *_, mask in rows(unpaid)] == [2, 2, 1, 1]
    assert rewards(unpaid) == [1, 0, 0, -1]
    assert not unpaid["token_level_scores"][1].any()


def test_a_penalty_limit_is_on_the_main_conversations_whole_response():
    def penalty(*calls, reward=0):
        options = {"penalty_limit": 6, "penalty_tokens": 4, "max_response_tokens": 8}
        (found,) = set(rewards(build(rollout(reward, *calls), failure_reward=0, **options)))
        return -found

    assert penalty(call([1], [2, 3])) == 0
    assert penalty(call([1], [2]), call([1, 2, 3, 4], [5])) == 0.5  # with the observation
    assert penalty(call([1], [2, 3]), call([1], [4, 5, 6], mode="judge")) == 0
    assert penalty(call([1], [2] * 8), call([1, *[2] * 8], [3]), reward=None) == 1.5  # at most R
    chat = Chat()
    history = [user("Fix it."), chat.ask([user("Fix it.")], "One"), user("Go on.")]
    chat.ask([system("You write titles."), user("Fix it.")], "A long title")
    chat.ask(history, "Two", forwarded=history[2:])
    assert penalty(*chat.calls) == 0.5  # after a cut, only the reply and its end token


def test_the_length_penalty_ramps_up_to_each_replys_own_limit():
    def penalties(*calls, **changes):
        rollouts = [rollout(0, each) for each in calls]
        return rewards(build(*rollouts, cut_replies="penalize", max_response_tokens=20, **changes))

    replies = [call([1], [2] * length) for length in (1, 16, 17, 20)]
    assert penalties(*replies) == [0, 0, -0.25, -1]
    assert penalties(*replies, penalty_tokens=8, penalty_factor=2) == [0, -1, -1.25, -2]
    assert penalties(call([1], [2] * 9, max_tokens=10)) == [-0.5]
    assert penalties(call([1], choice([2], cut_by="window"))) == [-1]


def test_more_than_half_dropped_raises_with_the_counts_and_the_remedies():
    half = healthy(), healthy(), rollout(0, placeholder()), rollout(0, placeholder())
    assert metric(build(*half), "drop_rate") == 0.5
    with pytest.raises(UntrainableError) as raised:
        build(*half, rollout(None))
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.counts, error.total) == ({"prompt_too_long": 2, "no_calls": 1}, 5)
    assert "3 of 5 rollouts" in str(error)
    assert "prompt_too_long: 2 (raise --max-prompt-tokens" in str(error)
    assert len(build(*half, rollout(None), max_drop_rate=0.6)) == 5


def test_a_batch_of_only_drops_is_an_error_at_any_rate():
    with pytest.raises(UntrainableError, match="None of the 2 rollouts has a token") as raised:
        build(rollout(0, placeholder()), rollout(1, placeholder()), max_drop_rate=1)
    assert raised.value.counts == {"prompt_too_long": 2}


@pytest.mark.parametrize(
    ("reason", "remedy"),
    [("gateway_full", "--max-in-flight"), ("gateway_fault", "log"), ("aborted", "stopping it")],
)
def test_the_gateways_own_drops_are_counted_apart_with_their_own_remedies(reason, remedy):
    refused = rollout(None, failure(reason))
    assert metric(build(healthy(), refused), f"dropped/{reason}") == 1
    with pytest.raises(UntrainableError, match=f"{reason}: 1 .*{remedy}"):
        build(refused)


def test_every_drop_reason_has_a_remedy():
    assert ENDING_REMEDIES.keys() >= set(get_args(DropReason))


def test_metrics_are_flat_numbers_under_the_same_names_in_every_batch():
    timed = [rollout(1, call([1], [2], timing=Timing(total=total))) for total in (1, 2, 6)]
    calm, rough = build(*timed), build(healthy(), rollout(0, placeholder()), ranks=2)
    assert calm.metrics.keys() == rough.metrics.keys()
    assert {type(value) for value in rough.metrics.values()} == {int, float}
    assert [metric(calm, f"timing/total/{name}") for name in ("mean", "min", "max")] == [3, 1, 6]


@pytest.mark.parametrize("reward", [math.nan, math.inf, 1e39])
def test_a_reward_that_no_tensor_can_hold_is_refused_by_name(reward):
    with pytest.raises(ConfigError, match="rollout 'odd'"):
        build(healthy(reward, rollout_id="odd"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_prompt_tokens", 0),
        ("max_response_tokens", 8.5),
        ("pad_token_id", None),
        ("ranks", 0),
        ("micro_batch_size", -1),
        ("max_drop_rate", 50),
        ("max_drop_rate", math.nan),
        ("overflow_reward", math.nan),
        ("overflow_reward", "1"),
        ("penalty_factor", -1),
        ("cut_replies", "drop"),
        ("failure_reward", math.inf),
        ("server_faults", "mask"),
        ("conversations", "side"),
        ("media", True),
        ("model", ""),
        ("vocab_size", 0),
        ("max_staleness", -1),
        ("sampling", {"temprature": 1}),
        ("sampling", "{"),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=name):
        options(**{name: value})


@pytest.mark.parametrize(("sibling_started", "overflow_rewards"), [(0.5, 1), (3.0, 0)])
def test_only_a_call_made_after_an_overflow_is_a_recovery(sibling_started, overflow_rewards):
    overflow = failure("prompt_too_long", timing=Timing(started_at=1.0, total=0.1))
    sibling = call([1], [2], timing=Timing(started_at=sibling_started, total=2.0))
    batch = build(healthy(), healthy(), rollout(None, overflow, sibling), overflow_reward=-1.0)
    assert metric(batch, "overflow_rewards") == overflow_rewards


def test_one_rollout_finished_in_two_stores_is_an_error():
    twins = [healthy(rollout_id="a", finished_at=when) for when in (1.0, 2.0)]
    with pytest.raises(ConflictError, match="two stores"):
        build(*twins)
