import re
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from rollfit.core.record import Segment
from rollfit.training import UntrainableError
from rollfit.training.agl_attempts import StepCheck
from rollfit.training.samples.metrics import validation_metrics
from rollfit.training.samples.packing import mode_of, pack
from rollfit.training.samples.sample import score_training, score_validation
from rollfit.training.samples.verdicts import VERDICTS
from tests.support.servers import ROOT
from tests.training.records import (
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
    untrained,
)


def test_the_docs_name_every_reason():
    page = (ROOT / "docs/training.md").read_text()
    in_tables = set(re.findall(r"^\| `(\w+)` \|", page, re.M))
    assert not {verdict.reason for verdict in VERDICTS} - in_tables


@pytest.mark.parametrize(
    ("reason", "turn", "row", "keep"),
    [
        ("impossible_logprobs", call([1], choice([5, 6], logprobs=[-1, -9999])), [5, 6], None),
        ("impossible_logprobs", call([1], choice([5, 6], logprobs=[-1, 0.5])), [5, 6], None),
        ("unknown_token", call([1], [5, 6], notes=["unknown_token"]), [0], "unknown_tokens"),
        ("unknown_token", call([1], [5, 100]), [0], "unknown_tokens"),
        ("saw_media", call([1], [5, 6], notes=["saw_media"]), [0], "media"),
        ("other_model", call([1], [5, 6], model="judge"), [0], "other_models"),
    ],
)
def test_what_is_wrong_to_train_on_is_masked_unless_it_is_kept(reason, turn, row, keep):
    rollouts = healthy(), rollout(0, turn)
    settings = {"vocab_size": 100, "model": "policy"}
    batch = build(*rollouts, **settings)
    assert rows(batch)[1][1:] == (row, [0] * len(row))
    assert not batch["rollout_log_probs"][1].any()
    assert (batch["drop_reason"][1], metric(batch, f"dropped/{reason}")) == (reason, 1)
    assert (untrained(batch), rewards(batch)) == ({reason: 2}, [1, 0])
    kept = build(*rollouts, **settings, **{keep or reason: "keep"})
    assert (rows(kept)[1][2], untrained(kept)) == ([1, 1], {})
    assert metric(batch, f"turns/{reason}") == metric(kept, f"turns/{reason}") == 1


@pytest.mark.parametrize("media", ["keep", "images"])
@pytest.mark.parametrize("reason", ["linked_image", "altered_image", "stray_pad"])
def test_an_image_that_no_trainer_can_repeat_is_never_kept(reason, media):
    odd = rollout(0, call([1], [5, 6], notes=["saw_media", reason]))
    assert untrained(build(healthy(), odd, media=media)) == {reason: 2}


def test_a_trainer_that_takes_only_images_gets_no_sound():
    heard = rollout(0, call([1], [5, 6], notes=["saw_media"], media=[7]))
    assert untrained(build(healthy(), heard, media="images")) == {"other_media": 2}


@pytest.mark.parametrize("token", [-1, 2**31, 2**70])
def test_an_id_that_no_vocabulary_has_is_never_kept(token):
    odd = rollout(0, call([1], choice([token], logprobs=[-1.0])))
    assert untrained(build(healthy(), odd, unknown_tokens="keep")) == {"unknown_token": 1}


@pytest.mark.parametrize(
    ("reason", "fields", "mask"),
    [
        ("forced_tokens", {"notes": ["forced_tokens"]}, {"forced_tokens": "mask"}),
        ("other_sampling", {"sampling": {"temperature": 0}}, {"other_sampling": "mask"}),
        ("stale_weights", {"weight_version": 1}, {"max_staleness": 38}),
    ],
)
def test_what_may_be_wanted_is_counted_and_masked_on_request(reason, fields, mask):
    later = call([1, 2, 3], [4], weight_version=40)
    rollouts = rollout(1, call([1], [2], **fields), later), rollout(0, call([1], [2], **fields))
    batch = build(*rollouts, forced_tokens="keep", other_sampling="keep")
    assert (untrained(batch), metric(batch, f"turns/{reason}")) == ({}, 2)
    batch = build(*rollouts, **mask, max_drop_rate=0)
    assert [row[2] for row in rows(batch)] == [[0, 0, 1], [0]]
    assert (untrained(batch), batch["drop_reason"].tolist()) == ({reason: 2}, ["", reason])


@pytest.mark.parametrize(
    ("recorded", "pinned", "trainers", "is_other"),
    [
        (None, False, None, False),
        ({}, False, None, False),
        ({"temperature": 1, "top_k": 0, "seed": 7, "min_tokens": 0}, False, None, False),
        ({"temperature": 1.0, "logit_bias": '{"5":100}'}, False, None, True),
        ({"temperature": 0.7, "top_p": 1.0}, True, None, False),
        ({"temperature": 0.7, "top_p": 1.0}, True, {"temperature": 1.0}, True),
        ({"temperature": 0.7, "top_p": 1.0}, False, '{"temperature": 0.7}', False),
        ({"temperature": 0.7, "top_p": 0.9}, False, {"temperature": 0.7}, True),
    ],
)
def test_which_sampling_is_not_the_trainers(recorded, pinned, trainers, is_other):
    turn = call([1], [2], sampling=recorded, sampling_pinned=pinned)
    batch = build(rollout(1, turn), sampling=trainers, other_sampling="keep")
    assert metric(batch, "turns/other_sampling") == is_other


def test_a_row_shows_its_range_of_weight_versions():
    def versions(*each, **fields):
        turns = [call([1, 2][: n + 1], [2], weight_version=v, **fields) for n, v in enumerate(each)]
        return rollout(1, *turns)

    spanning = versions(3, weight_version_at_end=4, notes=["spans_update"])
    batch = build(versions(1, 40), spanning, versions("v2"), versions(5, None), max_staleness=39)
    assert batch["weight_version_min"].tolist() == [1, 3, -1, -1]
    assert batch["weight_version_max"].tolist() == [40, 4, -1, -1]
    assert batch["weight_version_min"].dtype == "int64"
    names = "weight_version/min", "weight_version/max", "staleness/max"
    assert ([metric(batch, name) for name in names], untrained(batch)) == ([1, 40, 39], {})


def across(first, last, *segments):
    reply = choice([4, 5, 6], segments=[Segment(*each) for each in segments])
    notes = ["continued", "spans_update"]
    return call([1, 2, 3], reply, weight_version=first, weight_version_at_end=last, notes=notes)


@pytest.mark.parametrize(
    ("turn", "by_token", "oldest", "newest"),
    [
        (across(3, 5, (1, 3), (2, 5)), [3, 5, 5], 3, 5),
        (across(3, 5, (3, 4)), [4, 4, 4], 4, 4),  # it waited in a queue, and then was suspended
        (across(3, 5, (1, 3), (1, None), (1, 5)), [3, -1, 5], 3, 5),
        (across(3, 5), [-1, -1, -1], 3, 5),
        (across(3, 3), [3, 3, 3], 3, 4),
        (across(3, None, (1, 3), (2, None)), [3, -1, -1], -1, -1),
        (across("a", "b", (1, "a"), (2, "b")), [-1, -1, -1], -1, -1),
    ],
)
def test_each_token_has_the_version_that_sampled_it(turn, by_token, oldest, newest):
    batch = build(rollout(1, call([1], [2], weight_version=4), turn), max_response_tokens=6)
    assert batch["weight_versions"].tolist() == [[4, -1, *by_token, -1]]
    assert (batch["weight_version_min"][0], batch["weight_version_max"][0]) == (oldest, newest)
    assert metric(batch, "calls_continued") == 1


def test_a_reply_that_went_on_is_as_stale_as_its_oldest_token():
    rollouts = healthy(), rollout(0, across(3, 5, (1, 3), (2, 5)))
    assert untrained(build(*rollouts, max_staleness=2)) == {}
    assert untrained(build(*rollouts, max_staleness=1)) == {"stale_weights": 3}


def test_the_ledger_has_the_tokens_of_replies_that_were_sent_again():
    batch = build(rollout(1, call([1], [2, 3], notes=["rerun"], wasted_tokens=40)))
    assert (metric(batch, "tokens/sampled"), untrained(batch)) == (42, {"resent": 40})
    assert (metric(batch, "tokens/trained"), metric(batch, "calls_resent")) == (2, 1)


def asks(model, base=None, *, adapter=False):
    token = len(model)
    return call([token], [token], model=model, base_model=base, is_adapter=adapter)


def trained_models(*rollouts, **changes):
    batch = build(*rollouts, **changes, max_drop_rate=1)
    return sorted(set(batch["model"][batch["response_mask"].any(axis=1)]))


def test_the_policy_is_the_opened_model_then_the_options_then_the_most_called():
    both = asks("judge"), asks("policy")
    assert trained_models(rollout(1, *both), rollout(0, both[1])) == ["policy"]
    assert trained_models(rollout(1, *both), rollout(0, both[1]), model="judge") == ["judge"]
    assert trained_models(rollout(1, *both, model="policy"), model="judge") == ["policy"]


def test_where_every_rollout_calls_both_the_policy_holds_a_conversation_or_comes_first():
    assert trained_models(rollout(1, asks("policy"), asks("judge"))) == ["policy"]
    rubric = [call([n], [9], model="judge") for n in (7, 8, 9)]
    turns = call([1], [2], model="policy"), call([1, 2], [3], model="policy")
    assert trained_models(rollout(1, *rubric, *turns)) == ["policy"]


def test_aliases_and_newer_adapters_are_the_policy_and_a_frozen_base_is_not():
    base, alias = asks("base", "qwen"), asks("alias", "qwen")
    old, new = asks("lora-9", "qwen", adapter=True), asks("lora-10", "qwen", adapter=True)
    new = replace(new, prompt_token_ids=[6, 6, 7])  # it goes on with the conversation of `old`
    foreign = asks("x", "llama", adapter=True)
    everything = rollout(1, base, alias, old, new, foreign)
    assert trained_models(everything, model="base") == ["alias", "base"]
    for named in ("lora-9", None):
        batch = build(everything, model=named, other_models="mask")
        assert rows(batch) == [([6], [6, 7, 7], [1, 0, 1])]


def test_a_policy_that_nobody_called_is_an_error_that_names_the_option():
    with pytest.raises(UntrainableError, match=r"other_model: 1 .*model="):
        build(rollout(1, asks("policy")), model="typo")


def test_a_404_for_a_side_model_is_no_drop():
    missing = failure("upstream_error", status=404, model="small")
    batch = build(*(rollout(n, missing, asks("policy"), missing) for n in (0, 1)), max_drop_rate=0)
    assert (metric(batch, "loss_tokens"), metric(batch, "calls_dropped")) == (2, 4)


@pytest.mark.parametrize(
    ("reason", "status", "is_the_servers"),
    [
        ("upstream_error", 500, True),
        ("upstream_error", 429, True),
        ("upstream_error", 200, True),
        ("aborted", 503, True),
        ("bad_output", 502, True),
        ("gateway_full", 429, True),
        ("gateway_fault", 500, True),
        ("upstream_error", 404, False),
        ("timeout", 504, False),
        ("timeout", 200, False),
        ("disconnected", 499, False),
        ("bad_request", 400, False),
    ],
)
def test_only_a_server_fault_takes_a_rollout_out_of_its_group(reason, status, is_the_servers):
    calls = call([1], [2, 3, 4]), failure(reason, status=status)
    winners = healthy(), healthy(), healthy()
    stays = [0.5, 0.5, 0.5, -1.5]
    expected = [0, 0, 0] if is_the_servers else stays
    for reward in (0, None):
        batch = build(*winners, rollout(reward, *calls), failure_reward=0)
        assert advantages(batch) == pytest.approx(expected, abs=1e-5)
        assert metric(batch, "drop_rate") == 0.25
        assert sum(v for k, v in batch.metrics.items() if "/dropped/" in k) == 1
        assert metric(batch, "server_fault_tokens/mean") == 3 * is_the_servers
        assert metric(batch, "rollout_tokens/mean") == 9 / 4
    kept = build(*winners, rollout(0, *calls), server_faults="keep")
    assert advantages(kept) == pytest.approx(stays, abs=1e-5)


def test_a_crashed_agent_gets_the_failure_reward_and_an_overflow_its_own():
    rollouts = healthy(), healthy(None), rollout(None, placeholder()), rollout(None)
    batch = build(*rollouts, failure_reward=-2, overflow_reward=-1)
    assert rewards(batch) == [1, -2, -1, -2]
    assert batch["drop_reason"].tolist() == ["", "", "prompt_too_long", "no_calls"]
    assert (metric(batch, "failure_rewards"), metric(batch, "loss_tokens")) == (2, 4)
    assert untrained(build(*rollouts, max_drop_rate=1, failure_reward=None)) == {"no_reward": 2}


def test_groups_with_equal_rewards_are_counted_and_left_out_on_request():
    equal = healthy(1, group_id="a"), healthy(1, group_id="a")
    others = healthy(1), healthy(0), healthy(group_id="alone")
    assert metric(build(*equal, *others), "equal_reward_groups") == 1
    batch = build(*equal, *others, equal_rewards="leave_out", max_drop_rate=0)
    assert batch["uid"].tolist() == ["task", "task", "alone"]
    assert (untrained(batch), metric(batch, "equal_reward_groups")) == ({"equal_rewards": 4}, 1)
    with pytest.raises(UntrainableError, match='equal_rewards="keep"'):
        build(*equal, equal_rewards="leave_out")


def test_turn_rewards_land_on_their_turns_and_add_to_the_rollouts_reward():
    aside = call([9], [9], mode="judge"), failure("timeout")
    turns = call([1], [2, 3]), *aside, call([1, 2, 3, 4], [5]), call([1, 2, 3, 4, 5, 6], [7, 8])
    paid = rollout(1, *turns, turn_rewards=[0.5, None, 2])
    batch = build(paid, healthy(0.5), normalize_std=False)
    assert batch["turn_index"][0].tolist() == [0, 0, -1, 1, -1, 2, 2, -1]
    assert batch["token_level_scores"][0].tolist() == [0, 0.5, 0, 0, 0, 0, 3, 0]
    assert advantages(batch) == [1.5, -1.5]


def test_no_turn_reward_is_lost_with_a_masked_or_missing_turn():
    turns = call([1], [2]), call([1, 2], [3], task_cut=True), call([1, 2, 3], [4]), call([5], None)
    batch = build(rollout(1, *turns, turn_rewards=[0, 2, 0, 4]))
    assert batch["token_level_scores"][0, :3].tolist() == [2, 0, 1 + 4]
    assert metric(batch, "turn_rewards_unplaced") == 1


def test_each_row_has_its_own_turns_rewards():
    batch = build(rollout(1, call([1], [2]), call([3], [4]), turn_rewards=[2, 4]))
    assert (rewards(batch), metric(batch, "reward/mean")) == ([3, 5], 7)


def test_a_judge_changes_neither_mode_nor_model_nor_verdict():
    cut = choice([9], finish_reason="length")
    judged = call([9], cut, mode="judge", model="big", task_cut=True)
    failed = failure("upstream_error", status=500, mode="judge", model="big")
    training = rollout(1, judged, judged, asks("policy"), failed)
    validation = rollout(0, call([1], [2], mode="val"), judged)
    batch = build(training, validation, cut_replies="penalize", cut_tasks="mask_rollout")
    assert (rewards(batch), batch["drop_reason"].tolist()) == ([1], [""])
    assert (untrained(batch), metric(batch, "loss_tokens")) == ({"judge": 2}, 1)


@pytest.mark.parametrize(
    ("stated", "modes", "expected"),
    [
        ("val", [], True),
        ("val", ["train"], True),
        ("train", ["val"], False),
        (None, ["val", "judge"], True),
        (None, ["val", "train"], False),
        (None, ["judge"], False),
        (None, [], False),
    ],
)
def test_what_is_validation(stated, modes, expected):
    each = rollout(1, *(call([1], [2], mode=mode) for mode in modes), mode=stated)
    assert (mode_of(pack(each)) == "val") == expected


def test_validation_counts_in_no_training_check_and_has_its_own_numbers():
    cut = call(None, [2], mode="val", outcome="truncated")
    died = [rollout(None, mode="val") for _ in range(3)]
    graded = rollout(1, cut, scores={"f1": 0.5}), rollout(0, failure("timeout", mode="val"))
    batch = build(healthy(), *died, *graded, max_drop_rate=0)
    assert (metric(batch, "rollouts"), metric(batch, "tokens/sampled")) == (1, 2)
    expected = {"rollouts": 5, "unrewarded": 3, "dropped": 4, "truncated": 1, "scores/f1": 0.5}
    expected |= {"reward/mean": 0.5, "reward/min": 0, "reward/max": 1}
    found = validation_metrics(score_validation(map(pack, [*died, *graded]), options()))
    assert found == {f"rollfit/val/{name}": value for name, value in expected.items()}


@pytest.mark.parametrize("called_as", ["val", "train"])
def test_validation_has_rows_of_its_agents_calls_and_keeps_their_mode(called_as):
    turns = call([1], [2], mode=called_as), call([1, 2, 3], [4], mode="val")
    played = rollout(1, *turns, call([5], [6], mode="judge"), mode="val")
    (scored,) = score_validation([pack(played)], options())
    assert [row.response.tolist() for row in scored.rows] == [[2, 3, 4]]
    assert [each.mode for each in scored.calls] == [called_as, "val"]
    assert +scored.untrained == {"judge": 1}


def test_runs_never_share_a_group_nor_a_newest_version():
    def played(reward, run, version):
        turn = call([1], [2], weight_version=version)
        return rollout(reward, turn, run=run, rollout_id=f"r{reward % 2}")

    rollouts = played(1, "a", 1), played(0, "a", 1), played(9, "b", 50), played(6, "b", 50)
    batch = build(*rollouts, normalize_std=False, max_staleness=0)
    assert (advantages(batch), len(set(batch["uid"]))) == ([0.5, -0.5, 1.5, -1.5], 2)


def test_scores_late_calls_and_discarded_rollouts():
    scored = healthy(scores={"f1": 1, "length": 30}, late_calls=2), healthy(scores={"f1": 0})
    batch = build(*scored, healthy(), healthy(discarded_at=1.0))
    names = "scores/f1", "scores/length", "calls_late", "rollouts"
    assert [metric(batch, name) for name in names] == [0.5, 30, 2, 3]


def test_agent_lightnings_drops_in_two_steps_are_not_added_up():
    config = SimpleNamespace(
        data=SimpleNamespace(train_batch_size=25),
        actor_rollout_ref=SimpleNamespace(rollout=SimpleNamespace(n=4)),
    )
    check = StepCheck(config, options(), least_rows=8)
    sound, dropped = score_training(
        map(pack, [healthy(), rollout(0, failure("timeout"))]), options()
    )
    for scored in [sound] * 70 + [dropped] * 60 + [sound] * 70 + [dropped] * 50:
        check.add(scored, rows=int(scored.trainable))
    with pytest.raises(UntrainableError, match="51 of 100"):
        check.add(dropped)
