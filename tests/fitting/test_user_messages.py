"""What becomes of the messages outside the task: a person's words, observations and reminders."""

import pytest

from rollfit.core.record import Cut
from rollfit.fitting.fit import Unfit
from rollfit.fitting.tasks import find_task
from rollfit.fitting.texts import GAP, OMITTED
from tests.support.words import (
    assistant,
    called,
    demonstrated,
    fit,
    measure,
    observed,
    requests,
    system,
    tool,
    tool_loop,
    user,
    w,
)

ID = user("I am customer 4471, and I live at the old mill by the river.")


def dialogue(rounds):
    messages = [system("Be kind."), user("Help."), assistant(f"Who are you? {w(30)}"), ID]
    for n in range(rounds):
        messages += [*called(2, start=2 * n), assistant(w(20)), user(f"Yes, {n}.")]
    return messages


def test_a_persons_words_outlast_tool_results_and_old_replies():
    for messages in requests(dialogue(12), 2):
        result = fit(messages, 512)
        kept = result.body["messages"]
        assert [m for m in kept if m["role"] == "user"] == [
            m for m in messages if m["role"] == "user"
        ]
        assert not result.user_text_cut
    assert kept[2:4] == [assistant(OMITTED), ID]
    assert 2 in result.cut.replaced


def test_the_latest_user_message_still_stays_once_another_follows_it():
    messages = [*dialogue(0), *called(20), assistant("Anything else?"), user("Yes.")]
    result = fit([*messages, *called(20, start=20)])
    assert (ID in result.body["messages"], result.user_text_cut) == (True, False)


def test_when_a_persons_words_must_go_their_introduction_goes_last():
    result = fit(dialogue(80), 512)
    kept = result.body["messages"]
    assert result.user_text_cut
    assert (ID in kept, user("Yes, 9.") in kept, user("Yes, 70.") in kept) == (True, False, True)


def test_a_long_paste_goes_before_a_persons_other_words():
    paste = [assistant("Show me."), user(w(300, "log"))]
    messages = dialogue(6)
    result = fit([*messages[:2], *paste, *messages[2:]], 512)
    assert result.user_text_cut
    assert all(m in result.body["messages"] for m in messages if m["role"] == "user")


def test_a_user_message_that_outlives_a_tool_call_leaves_no_call_open():
    interrupted = [assistant("Wait.", "a") | {"reasoning": w(9)}, tool("a", w(50)), ID]
    messages = [user("Help."), *interrupted, *dialogue(8)[4:]]
    assert fit(messages).body["messages"][1:3] == [assistant(OMITTED), ID]


def test_the_latest_tool_result_is_shortened_before_a_persons_words():
    words = user(w(140, "please"))
    result = fit([user("Help."), assistant("Yes?"), words, *called(1, size=120)])
    assert (result.cut, result.user_text_cut) == (Cut(shortened=[4]), False)
    assert measure(result.body["messages"][4]["content"]) > 30


def test_old_screenshots_do_not_pass_for_short_messages():
    screenshot = user([{"type": "image_url", "image_url": {"url": "data:,"}}])
    messages = tool_loop(0)
    for turn in range(30):
        messages += [*called(1, start=turn), screenshot]
    kept = fit(messages, 512).body["messages"]
    assert kept.count(assistant(OMITTED)) <= 1


def test_a_second_task_outlasts_longer_observations():
    second = user("Now count the letters too.")
    messages = [user("Sort the parcels."), *observed(3), assistant("Sorted."), second]
    for asked in requests([*messages, *observed(40, start=3)], len(messages)):
        result = fit(asked)
        assert second in result.body["messages"]
    assert result.user_text_cut
    assert not result.task_cut


def test_a_huge_observation_is_shortened_before_a_short_message_goes():
    second = user("Now count the letters too.")
    result = fit([user("Sort."), assistant("Sorted."), second, *observed(1, size=900)])
    assert (result.cut, result.user_text_cut) == (Cut(shortened=[4]), True)


def test_short_observations_do_not_crowd_out_the_recent_exchanges():
    messages = [user("Play.")]
    for turn in range(200):
        messages += observed(1, size=40 * (turn % 2), start=turn)
    for asked in requests(messages, len(messages) - 40):
        assert fit(asked, 1024).body["messages"][-12:] == asked[-12:]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_old_reminders_go_with_their_exchanges(role):
    messages = tool_loop(0)
    for turn in range(60):
        messages += [*called(1, start=turn), {"role": role, "content": w(10, "remember")}]
        result = fit(messages)
        roles = [message["role"] for message in result.body["messages"][2:]]
        assert roles.count(role) == roles.count("assistant")
        assert (result.body["messages"][:2], result.task_cut) == (messages[:2], False)


def test_the_observation_cap_applies_to_user_messages_only_if_asked():
    messages = [user(w(40, "task")), assistant("Look."), user(w(300))]
    assert fit(messages, 1024, observation_cap=32).outcome == "passed"
    assert fit(messages, 1024, user_observations=True).outcome == "passed"

    result = fit(messages, 1024, observation_cap=32, user_observations=True)
    assert (result.cut, result.user_text_cut, result.task_cut) == (Cut(shortened=[2]), True, False)
    capped = result.body["messages"][2]["content"]
    assert GAP in capped
    assert measure(capped) <= 32


def test_the_observation_cap_spares_the_task_and_a_persons_words():
    options = {"observation_cap": 32, "user_observations": True}
    first = demonstrated(w(90, "task"), size=90)
    result = fit([*first, *observed(1, size=90)], 1024, task=find_task(first, []), **options)
    assert result.cut == Cut(shortened=[5])

    result = fit([*tool_loop(1, size=90), *observed(1, size=90)], 1024, **options)
    assert (result.cut, result.user_text_cut) == (Cut(shortened=[3]), False)


@pytest.mark.parametrize("truncate", ["all", "history", "off"])
@pytest.mark.parametrize("form", ["messages", "prompt"])
def test_an_agent_that_compacts_is_refused_once_the_minimum_reply_is_gone(truncate, form):
    def outcome(tokens, max_tokens=None, **limits):
        prompt = w(tokens) if form == "prompt" else [user("Go."), *observed(1, tokens - 12)]
        body = {form: prompt, "max_tokens": max_tokens}
        result = fit(body, 256, truncate, compact=True, **limits)
        return "unfit" if isinstance(result, Unfit) else result.outcome

    assert [outcome(tokens) for tokens in (224, 225, 248, 900)] == ["passed", *["unfit"] * 3]
    assert (outcome(248, 8), outcome(249, 8), outcome(224, 99)) == ("passed", "unfit", "clamped")
    assert (outcome(100, prompt_cap=100), outcome(101, prompt_cap=100)) == ("passed", "unfit")


def test_work_is_linear_in_a_long_dialogue():
    def measured(rounds):
        texts = []
        fit(dialogue(rounds), 512, measure=lambda text: texts.append(text) or measure(text))
        return len(texts)

    assert measured(800) < 9 * measured(100)
