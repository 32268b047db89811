"""With no option set, a turn that would train wrongly has no loss, and most of a batch raises."""

import pytest
from msgspec.structs import replace

from rollfit.core.record import Timing
from rollfit.training import UntrainableError
from tests.training.chats import WIDE, Chat, system, user
from tests.training.records import (
    build,
    call,
    choice,
    healthy,
    metric,
    rewards,
    rollout,
    rows,
    untrained,
)

WRONG = [
    ("forced_tokens", "forced_tokens", {"notes": ["forced_tokens"]}),
    ("other_sampling", "other_sampling", {"sampling": {"temperature": 0.2}}),
    ("other_sampling", "other_sampling", {"sampling": {}, "default_sampling": {"top_k": 20}}),
    ("raw_logprobs", "raw_logprobs", {"notes": ["raw_logprobs"]}),
    ("restarted_replica", "restarted_replicas", {"notes": ["restarted_replica"]}),
    ("saw_media", "media", {"notes": ["saw_media"]}),
    ("unknown_token", "unknown_tokens", {"notes": ["unknown_token"]}),
    ("task_cut", "cut_tasks", {"task_cut": True}),
]


@pytest.mark.parametrize(("reason", "option", "fields"), WRONG)
def test_half_is_masked_and_more_raises_until_the_option_is_stated(reason, option, fields):
    def wrong(tokens):
        return rollout(0, call([1], [2] * tokens, **fields))

    assert untrained(build(healthy(), wrong(2))) == {reason: 2}
    by_tokens = healthy(), wrong(3)
    by_rollouts = rollout(1, call([1], [2] * 8)), wrong(1), wrong(1)
    for most in (by_tokens, by_rollouts):
        with pytest.raises(UntrainableError, match=f'{option}="mask"') as raised:
            build(*most)
        assert f'{option}="keep"' in str(raised.value)
        assert untrained(build(*most, **{option: "mask"})).keys() == {reason}
        assert untrained(build(*most, **{option: "keep"})) == {}


def test_a_judge_or_another_model_beside_the_named_policy_may_say_much():
    judged = rollout(1, call([1], [2]), call([3], [4] * 8, mode="judge"))
    assert untrained(build(judged)) == {"judge": 8}
    helped = rollout(1, call([1], [2], model="policy"), call([3], [4] * 8, model="helper"))
    assert untrained(build(helped, model="policy")) == {"other_model": 8}


@pytest.mark.parametrize(
    ("sent", "defaults", "trainers", "other", "unknown"),
    [
        ({}, {}, None, 0, 0),
        ({}, {"temperature": 0.7}, None, 1, 0),
        ({}, {"temperature": 0.7}, {"temperature": 0.7}, 0, 0),
        ({}, {}, {"temperature": 0.7}, 1, 0),
        ({"temperature": 1}, {"temperature": 0.7}, None, 0, 0),
        ({"temperature": 1}, {"temperature": 0.7, "top_p": 0.8}, None, 1, 0),
        ({}, None, {"temperature": 0.7}, 0, 1),
        ({"top_p": 0.5}, None, None, 1, 1),
        (None, None, None, 0, 1),
    ],
)
def test_a_field_that_is_left_out_is_the_models_default(sent, defaults, trainers, other, unknown):
    turn = call([1], [2], sampling=sent, default_sampling=defaults)
    batch = build(rollout(1, turn), sampling=trainers, other_sampling="keep")
    counts = metric(batch, "turns/other_sampling"), metric(batch, "turns/unknown_sampling")
    assert counts == (other, unknown)


def test_raw_logprobs_do_not_matter_to_a_batch_without_logprobs():
    raw = rollout(1, call([1], [2], notes=["raw_logprobs"]))
    assert untrained(build(raw, logprobs=False)) == {}


@pytest.mark.parametrize(("earned", "lowest"), [([1, 1, 0], 0), ([2, 3], 0), ([1, -4], -4)])
def test_a_crash_gets_its_steps_lowest_reward_or_0(earned, lowest):
    step = [healthy(reward, step=1, group_id=str(reward)) for reward in earned]
    step += [healthy(None, step=1, group_id="crash"), healthy(-9, step=2, group_id="later")]
    assert rewards(build(*step)) == [*earned, lowest, -9]
    assert rewards(build(*step, failure_reward=None)) == [*earned, -9]


def test_a_stated_none_leaves_out_any_number_of_crashes():
    assert len(build(healthy(), healthy(None), healthy(None), failure_reward=None)) == 1


def asks_as(name, *, quoting=False):
    notes = ["model_replaced", "quotes_answer"] if quoting else ["model_replaced"]
    return {"model_requested": name, "notes": notes}


@pytest.mark.parametrize("conversations", [None, "main", "all"])
@pytest.mark.parametrize("setup", [[], [system("You grade.")]])
def test_a_grade_under_another_name_has_no_loss(conversations, setup):
    chat = Chat()
    chat.ask([user("Add 2 and 2.")], "It is 4.", **asks_as("policy"))
    grading = [*setup, user("Add 2 and 2. It is 4. Is that answer right or wrong?")]
    for _ in range(2):
        chat.ask(grading, "It is right, and well put too.", **asks_as("gpt-5", quoting=True))
    graded = chat.rollout(model="policy")
    batch = build(graded, **WIDE, conversations=conversations)
    assert [response for _, response, _ in rows(batch)] == [chat.calls[0].choices[0].token_ids]
    assert untrained(batch).keys() == {"other_model"}
    assert untrained(build(graded, **WIDE, other_models="keep")) == {}


def test_a_sub_agent_under_a_second_name_and_a_call_after_a_compaction_are_trained():
    chat = Chat()
    chat.play(2, **asks_as("policy"))
    chat.play(2, [system("You search."), user("Find it.")], **asks_as("small", quoting=True))
    chat.ask([system("Write a title."), user("Fix the parser.")], "Fix", **asks_as("tiny"))
    chat.ask([system(), user("So far: it was found.")], "Done.", **asks_as("policy", quoting=True))
    assert untrained(build(chat.rollout(model="policy"), **WIDE)) == {}


def dialogue(turns, relay=lambda text: text):
    chat = Chat()
    agent = [system("You sell tickets.")]
    customer = [system("You want a ticket."), user("Hello, can I help?")]
    for turn in range(turns):
        asked = chat.ask(customer, f"Wish {turn} is a seat.\n")
        agent.append(user(asked["content"].strip()))
        told = chat.ask(agent, f"Offer {turn}.")
        agent.append(told)
        customer += [asked, user(relay(told["content"]))]
    return chat


def test_both_sides_of_a_simulated_customer_are_masked_unless_conversations_is_stated():
    played = dialogue(3).rollout()
    with pytest.raises(UntrainableError, match=r"judge_url.*conversations="):
        build(played, **WIDE)
    long = rollout(1, call([1], [2] * 100))
    assert untrained(build(played, long, **WIDE)) == {"simulated_user": 27}
    assert untrained(build(played, **WIDE, conversations="all")) == {}


def test_a_conversation_that_only_reads_anothers_replies_is_no_dialogue():
    assert untrained(build(dialogue(3, lambda _: "Go on.").rollout(), **WIDE)) == {}


def test_ids_past_a_stop_string_have_no_loss():
    batch = build(rollout(1, call([1], choice([2, 3, 4], tokens_past_stop=2))))
    assert (rows(batch), untrained(batch)) == ([([1], [2, 3, 4], [1, 0, 0])], {"past_stop": 2})
    assert batch["token_level_scores"][0, :3].tolist() == [1, 0, 0]


def test_tokens_whose_ids_were_hidden_are_in_the_ledger():
    seen, hidden = call([1], [2, 3, 4], reply_tokens=3), call([5], None, reply_tokens=3)
    batch = build(rollout(1, seen, hidden))
    assert (metric(batch, "tokens/sampled"), untrained(batch)) == (6, {"ids_missing": 3})


@pytest.mark.parametrize(("later", "row_count"), [([7, 8], 1), ([9, 8], 2)])
def test_a_turn_whose_old_image_was_replaced_starts_a_row(later, row_count):
    first = call([1], [2], notes=["saw_media"], media=[7])
    second = call([1, 2, 3], [4], notes=["saw_media"], media=later)
    assert len(build(rollout(1, first, second), media="keep")) == row_count


@pytest.mark.parametrize(
    "second",
    [
        Timing(started_at=96.5, total=1),  # as older records have it
        Timing(started_at=96.5, started=11.5, total=9),
    ],
)
def test_a_clock_that_steps_back_does_not_make_an_abandoned_reply_main(second):
    first = Timing(started_at=100, started=second.started and 10, total=1)
    chat = Chat()
    chat.ask([system(), user("Fix it.")], "A bad reply.", timing=first)
    chat.ask([system(), user("Fix it.")], "Good.", timing=second)
    assert untrained(build(chat.rollout(), **WIDE, conversations="main")) == {"abandoned": 4}


def test_staleness_is_against_the_trainers_version():
    old = rollout(1, call([1], [2], weight_version=1))
    assert metric(build(old), "staleness/max") == 0
    assert metric(build(old, weight_version=5), "staleness/max") == 4


def test_a_reply_that_spans_an_update_is_as_stale_as_its_older_version():
    turn = call([1], [2], weight_version=1, weight_version_at_end=3, notes=["spans_update"])
    fresh = replace(turn, weight_version=3)
    batch = build(rollout(1, turn), rollout(1, fresh), max_staleness=1)
    assert untrained(batch) == {"stale_weights": 1}
