"""Agents with sub-agents, titles and judges, whose rollouts must be judged as a person would."""

import pytest

from rollfit.core.record import Timing
from rollfit.training import samples
from rollfit.training.trl import rollout_rows
from tests.training.chats import WIDE, Chat, ids, system, tool_call, user
from tests.training.records import (
    build,
    call,
    healthy,
    metric,
    options,
    placeholder,
    rollout,
    untrained,
)

START = [system(), user("Fix the parser.")]
SUB_AGENT = [system("You search."), user("Find the lexer.")]
TITLE = [system("Write a title."), user("Fix the parser.")]


def is_left_out(chat, reward=0.0):
    batch = build(healthy(), chat.rollout(reward), **WIDE, failure_reward=-1)
    assert metric(batch, "server_faults") == ("server_fault" in untrained(batch))
    return bool(metric(batch, "server_faults"))


def test_an_orchestrator_that_goes_on_after_its_sub_agents_fault_keeps_its_low_reward():
    chat = Chat()
    history = chat.play(1)
    chat.fail(chat.play(4, SUB_AGENT), "upstream_error", 500)
    assert is_left_out(chat)
    chat.play(2, history)
    assert not is_left_out(chat)


def test_a_fault_on_a_long_title_before_the_only_turn_is_none():
    chat = Chat()
    chat.fail(TITLE, "upstream_error", 500, prompt_tokens=200)
    chat.ask(START, "Fixed.")
    assert not is_left_out(chat)


def test_a_call_that_was_running_already_is_no_recovery():
    chat = Chat()
    history = chat.play(1)
    chat.fail(chat.play(4, SUB_AGENT), "upstream_error", 500)
    chat.ask(history, "Waiting.", timing=Timing(started_at=3.0, total=20.0))
    assert is_left_out(chat)


@pytest.mark.parametrize(("size", "is_the_servers"), [(30, True), (4, False)])
def test_a_failed_call_belongs_to_a_scratchpad_unless_it_is_short(size, is_the_servers):
    chat = Chat()
    chat.ask([user("Give this a title.")], "Words")
    text = "Question: what is it?"
    for turn in range(3):
        text += f" {chat.ask([user(text)], f'Thought {turn}')['content']} Observation: {turn}"
    chat.fail([user(text)], "upstream_error", 500, prompt_tokens_original=size)
    assert is_left_out(chat) == is_the_servers


def test_a_short_completion_that_fails_is_not_the_main_conversations():
    chat = Chat(lineage=False)
    chat.play(3)
    chat.fail(TITLE, "upstream_error", 500, prompt_tokens_original=4)
    assert not is_left_out(chat)


def test_a_fault_on_an_orchestrators_last_call_after_a_longer_sub_agent_is_the_servers():
    chat = Chat()
    history = chat.play(1)
    chat.play(4, SUB_AGENT)
    chat.fail(history, "upstream_error", 500)
    assert is_left_out(chat)


@pytest.mark.parametrize(
    ("reward", "tool_calls", "is_the_servers"),
    [(None, None, True), (0.0, [tool_call("search")], True), (0.0, None, False)],
)
def test_a_fault_on_a_last_side_call_counts_if_it_ended_the_agent(
    reward, tool_calls, is_the_servers
):
    chat = Chat()
    chat.ask(chat.play(2), "Next.", tool_calls=tool_calls)
    chat.fail(SUB_AGENT, "upstream_error", 500)
    assert is_left_out(chat, reward) == is_the_servers


@pytest.mark.parametrize(
    ("paused", "upstream", "is_the_servers"), [(1, 0, True), (1, 0.5, True), (0, 0, False)]
)
def test_an_agent_that_a_pause_outlasted_is_not_to_blame(paused, upstream, is_the_servers):
    chat = Chat()
    timing = Timing(started_at=9.0, total=2.0, paused=paused, upstream=upstream)
    chat.fail(chat.play(2), "disconnected", 499, timing=timing)
    assert is_left_out(chat) == is_the_servers


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_model_that_stops_being_served_is_the_servers_fault(status):
    served, never = Chat(), Chat()
    served.fail(served.play(2), "upstream_error", status)
    never.fail(START, "upstream_error", status)
    assert (is_left_out(served), is_left_out(never)) == (True, False)


GRADING = [system("You grade."), user("Is this right?")]


def adapter(name):
    return {"model": name, "base_model": "qwen", "is_adapter": name != "base"}


@pytest.mark.parametrize(
    ("policy", "opened", "option"),
    [("v7", "v7", None), ("v7", None, "v7"), ("base", "base", None), ("v7", None, None)],
)
def test_a_judge_that_is_an_adapter_on_the_policys_base_is_another_model(policy, opened, option):
    chat = Chat()
    chat.play(2, **adapter(policy))
    for answer in range(3):
        chat.ask([GRADING[0], user(f"Is {answer} right?")], "Yes.", **adapter("judge"))
    batch = build(chat.rollout(model=opened), **WIDE, model=option)
    assert untrained(batch) == {"other_model": 3 * 2}


@pytest.mark.parametrize("opened", ["v7", None])
def test_a_newer_adapter_that_takes_a_conversation_over_is_the_policy(opened):
    chat = Chat()
    chat.play(1, chat.play(2, **adapter("v7")), **adapter("v8"))
    chat.play(1, chat.play(1, SUB_AGENT, **adapter("v8")), **adapter("v9"))
    assert untrained(build(chat.rollout(model=opened), **WIDE)) == {}


def test_an_adapter_that_another_rollout_was_opened_with_is_the_policy():
    old, new = Chat(), Chat()
    old.play(2, **adapter("v7"))
    old.play(1, SUB_AGENT, **adapter("v8"))
    new.play(1, **adapter("v8"))
    assert untrained(build(old.rollout(model="v7"), new.rollout(model="v8"), **WIDE)) == {}


def test_the_most_called_adapter_stands_in_for_a_policy_that_a_rollout_never_called():
    old, new = Chat(), Chat()
    old.play(1, **adapter("v7"))
    new.ask(GRADING, "Yes.", **adapter("judge"))
    new.play(2, **adapter("v8"))
    assert untrained(build(old.rollout(), new.rollout(), **WIDE, model="v7")) == {"other_model": 2}


POEM = "A line of verse. " * 20


def trls_row(chat):
    given = rollout_rows([chat.rollout(rollout_id="r")], ["r"], options(**WIDE, max_drop_rate=1))
    return given["completion_ids"][0]


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("title_first", [False, True])
def test_a_title_on_the_same_history_leaves_the_final_answer_in_place(turns, title_first):
    chat = Chat()
    history = chat.play(turns)
    asked = [(history, "The final answer."), ([TITLE[0], *history[1:]], "Parser fix")]
    for messages, text in reversed(asked) if title_first else asked:
        chat.ask(messages, text)
    assert trls_row(chat)[-4:] == ids("The final answer. <end>")
    batch = build(chat.rollout(), **WIDE, conversations="main")
    assert untrained(batch) == {"side_conversation": 3}


@pytest.mark.parametrize("quotes", [True, False])
@pytest.mark.parametrize("fails", [True, False])
def test_a_title_after_a_single_turn_never_stands_for_it(quotes, fails):
    chat = Chat()
    reply = chat.ask(START, POEM)
    messages = [*TITLE, reply, user("Title?")]
    if quotes:
        messages = [TITLE[0], user(f"Fix the parser. {POEM}")]
    if fails:
        chat.fail(messages, "upstream_error", 500, prompt_tokens=100)
    else:
        chat.ask(messages, "Parser fix")
    assert not is_left_out(chat)
    assert trls_row(chat) == ids(f"{POEM} <end>")


@pytest.mark.parametrize("sign", ["tool call", "size"])
def test_a_short_second_turn_with_a_changed_system_prompt_is_no_title(sign):
    chat = Chat()
    first, second = {"tool_calls": [tool_call("read")]}, {}
    if sign == "size":
        first, second = {"prompt_chars": {"system": 100}}, {"prompt_chars": {"system": 103}}
    reply = chat.ask(START, POEM, **first)
    chat.ask([system("You fix bugs. Hurry."), START[1], reply, user("Go on.")], "Done.", **second)
    assert trls_row(chat) == ids("Done. <end>")


def test_an_agent_that_changes_its_system_prompt_on_every_call_can_still_abandon_a_reply():
    chat = Chat()
    history = chat.play(2, edit=lambda history, turn: [system(f"Time {turn}."), *history[1:]])
    chat.ask([system("Time 2."), *history[1:]], "No valid JSON.")
    chat.ask([system("Time 3."), *history[1:]], "Fixed.")
    assert untrained(build(chat.rollout(), **WIDE, conversations="main")) == {"abandoned": 4}


def paid(played):
    """For each row, the places of its turns and the rewards on its tokens."""
    return [
        (
            sorted(set(sample.row.turn_index.tolist()) - {-1}),
            sample.token_rewards[sample.token_rewards != 0].tolist(),
        )
        for sample in samples([played], options(**WIDE, max_drop_rate=1))
    ]


def test_the_choices_of_one_call_share_its_place_and_its_reward():
    calls = call([1], [2], [3]), call([1, 2, 4], [5], [6])
    assert paid(rollout(0, *calls, turn_rewards=[1, 2])) == [
        ([0], [1]),
        ([0, 1], [1, 2]),
        ([1], [2]),
    ]


def test_a_placeholder_takes_a_place_and_its_reward_joins_the_rollouts():
    calls = call([1], [2]), placeholder(), call([1, 2, 3], [4]), call([1, 2, 3, 4], [5])
    assert paid(rollout(0, *calls, turn_rewards=[1, 2, 4, 8])) == [([0, 2, 3], [1, 4, 8 + 2])]


@pytest.mark.parametrize("stated", [[1, 2, 4], [None, 1, 2, 4]])
def test_turn_rewards_are_for_the_main_conversation_if_they_are_as_many(stated):
    chat = Chat()
    chat.ask(TITLE, "Parser fix")
    chat.play(3)
    assert paid(chat.rollout(0, turn_rewards=stated)) == [([0], []), ([1, 2, 3], [1, 2, 4])]


def test_stored_turn_rewards_that_fit_no_count_are_on_no_turn_and_in_the_reward():
    turns = call([1], [2]), call([1, 2], [3])
    batch = build(rollout(1, *turns, turn_rewards=[4]))
    assert batch["token_level_scores"][0, :2].tolist() == [0, 5]
    assert metric(batch, "turn_rewards_mismatched") == 1


def test_a_call_that_its_server_held_in_a_pause_is_not_the_agents_fault():
    for version, is_the_servers in [(None, True), (2, False)]:
        chat = Chat()
        spanning = {"notes": ["spans_update"], "weight_version_at_end": version}
        chat.fail(chat.play(2), "timeout", 504, **spanning)
        assert is_left_out(chat) == is_the_servers


def test_a_placeholder_for_a_misconfigured_server_takes_its_rollout_out_of_its_group():
    chat = Chat()
    chat.fail(chat.play(1), "misconfigured", 200, placeholder=True)
    assert is_left_out(chat)
