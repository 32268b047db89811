"""The task and the user's words, through a running gateway."""

import pytest

from rollfit.fitting.texts import GAP, OMITTED
from tests.support import servers
from tests.support.clients import Agent, padded
from tests.support.words import (
    assistant,
    called,
    demonstrated,
    observed,
    requests,
    system,
    tool,
    tool_loop,
    user,
    w,
)

WINDOW = 512
TASK = user(f"Sort the parcels {w(50)}")
FIRST = demonstrated(TASK["content"])
CALLS = requests([*FIRST, *observed(14, size=50)], len(FIRST))
ALTERNATING = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Conversation roles must alternate') }}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}"
)


@pytest.fixture(autouse=True)
def _small_window(fake):
    fake.configure(max_model_len=WINDOW)


def play(agent, calls, rollout="r", **options):
    """Send the calls, and give every record so far."""
    for messages in calls:
        agent.chat(messages, rollout=rollout, max_tokens=64, **options).raise_for_status()
    return agent.calls(len(calls))


def forwarded(fake):
    return [body["messages"] for body in fake.bodies]


def test_the_task_after_a_demonstration_is_in_every_prompt(serve, fake):
    calls = play(serve(), CALLS)
    assert calls[-1]["outcome"] == "truncated"
    assert all(messages[:4] == FIRST for messages in forwarded(fake))
    assert not any(call["task_cut"] for call in calls)
    for call in calls:
        assert ("user_text_cut" in call["notes"]) == (call["outcome"] == "truncated")


def test_with_no_rollout_id_its_loss_is_noted(serve, fake):
    calls = play(serve(), [FIRST, CALLS[-1]], rollout=None)
    assert TASK not in forwarded(fake)[-1]
    assert (calls[-1]["task_cut"], calls[-1]["notes"]) == (False, ["user_text_cut"])


def test_the_task_outlasts_edits_and_side_conversations(serve, fake):
    sent = []
    for turn, messages in enumerate(CALLS):
        edited = [assistant(f"Turn {turn}") if m["role"] == "assistant" else m for m in messages]
        sent.append([system(f"It is turn {turn}."), *edited[1:]])
        sent.append([system("Give a title."), FIRST[1]])
        sent.append(demonstrated(f"Weigh letter {turn}."))
    calls = play(serve(), sent)
    assert calls[-3]["outcome"] == "truncated"
    assert all(TASK in messages for messages in forwarded(fake)[::3])
    assert not any(call["task_cut"] for call in calls)


@pytest.mark.parametrize("other", [{"rollout": "s"}, {"headers": {"x-attempt-id": "2"}}])
def test_a_task_of_another_rollout_or_attempt_is_not_taken_for_this_ones(serve, fake, other):
    agent = serve()
    play(agent, [[FIRST[1]]], **other)
    play(agent, [FIRST, CALLS[-1]])
    assert TASK in forwarded(fake)[-1]


@pytest.mark.slow
def test_the_task_outlasts_a_restart(fake, tmp_path):
    with servers.rollfit(fake.url, tmp_path / "s.db") as server, Agent(server.url) as agent:
        play(agent, [FIRST, [user("Give a title.")]])
        server.stop()
        server.start()
        last = play(agent, CALLS[-1:])[-1]
    assert (last["outcome"], last["task_cut"]) == ("truncated", False)
    assert forwarded(fake)[-1][:4] == FIRST


def test_an_overlong_task_after_a_demonstration_is_flagged_or_dropped(serve, fake):
    first = demonstrated(f"Sort {w(900)}")
    sent = [first, [*first, *observed(1)]]
    dropped = play(serve(truncate="history"), sent)
    assert [call["drop_reason"] for call in dropped] == ["prompt_too_long"] * 2
    assert not fake.bodies

    assert all(call["task_cut"] for call in play(serve(), sent))
    for _, task, *_ in forwarded(fake):
        assert task["content"].startswith("Sort")
        assert GAP in task["content"]


def test_a_persons_words_stay_and_a_strict_template_takes_them(serve, fake, tmp_path):
    (tmp_path / "t.jinja").write_text(ALTERNATING)
    fake.configure(chat_template=ALTERNATING)
    messages = [user("Help."), assistant(f"Who are you? {w(20)}"), user("Customer 4471.")]
    for turn in range(8):
        messages += [*called(1, size=90, start=turn), assistant(w(20)), user(f"Yes, {turn}.")]
    calls = play(serve(chat_template=tmp_path / "t.jinja"), requests(messages, 1))
    assert not any(call["is_drop"] or "user_text_cut" in call["notes"] for call in calls)
    assert forwarded(fake)[-1][1:3] == [assistant(OMITTED), user("Customer 4471.")]


def test_a_second_task_outlasts_longer_observations(serve, fake):
    second = [assistant("Sorted."), user("Now count the letters.")]
    calls = play(serve(), [FIRST, [*CALLS[2], *second, *observed(14, size=50)]])
    assert second[1] in forwarded(fake)[-1]
    assert calls[-1]["notes"] == ["user_text_cut"]


def test_old_reminders_go_with_their_exchanges(serve, fake):
    messages = tool_loop(0)
    for turn in range(40):
        messages += [*called(1, start=turn), system(f"Remember {w(12)}")]
    last = play(serve(), [messages[:2], messages])[-1]
    assert (last["outcome"], last["task_cut"], last["notes"]) == ("truncated", False, [])
    roles = [message["role"] for message in forwarded(fake)[-1][2:]]
    assert roles.count("system") == roles.count("assistant")


def test_a_flag_lets_the_observation_cap_apply_to_user_messages(serve, fake):
    sent = [[TASK], [TASK, assistant("Look."), user(w(300))]]
    assert play(serve(max_observation_tokens=32), sent)[-1]["outcome"] == "passed"

    last = play(serve(max_observation_tokens=32, user_observations=True), sent)[-1]
    assert (last["cut"]["shortened"], last["notes"]) == ([2], ["user_text_cut"])
    assert forwarded(fake)[-1][0] == TASK


@pytest.mark.parametrize(
    ("flags", "messages"),
    [
        ({}, tool_loop(20)),
        ({"truncate": "off"}, padded(WINDOW - 8)),
        ({"max_prompt_tokens": 200}, padded(201)),
    ],
    ids=["a history that could be cut", "eight tokens left", "past the prompt cap"],
)
def test_an_agent_that_compacts_gets_the_error_that_makes_it(serve, fake, flags, messages):
    agent = serve(on_overflow="compact", **flags)
    response = agent.chat(messages, rollout="r", max_tokens=64)
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert agent.call()["drop_reason"] == "prompt_too_long"
    assert not fake.bodies

    compacted = agent.chat([user("So far, nothing.")], rollout="r", max_tokens=64)
    assert compacted.headers["x-rollfit-outcome"] == "passed"


@pytest.mark.parametrize("edits_at", [[6], [3, 6, 9, 12], range(1, 14)])
def test_an_agent_that_edits_its_task_keeps_it_and_has_only_its_history_cut(serve, fake, edits_at):
    agent, task, history = serve(), TASK, []
    for turn in range(14):
        if turn in edits_at:
            task = user(f"{TASK['content']} Done so far: {turn}")
        agent.chat([task, *history], rollout="r", max_tokens=64, fake={"text": f"Step {turn}."})
        assert forwarded(fake)[-1][0] == task
        history += [assistant(f"Step {turn}."), user(w(600 if turn == 0 else 50))]
    calls = agent.calls(14)
    assert (calls[-1]["outcome"], any(call["task_cut"] for call in calls)) == ("truncated", False)


def test_the_main_task_outlasts_any_number_of_one_call_sub_agents(serve, fake):
    agent = serve()
    play(agent, [[user("Give it a title.")], *CALLS[:2]])
    play(agent, [[user(f"Look up {number}.")] for number in range(70)])
    assert not play(agent, CALLS[-1:])[-1]["task_cut"]
    assert forwarded(fake)[-1][:4] == FIRST


def test_a_tool_loop_that_rewrites_its_task_and_its_replies_keeps_the_task(serve, fake):
    """It moves its instructions to the end of each call, and writes the replies anew."""
    instructions, history = "Answer in JSON.", []
    calls = [[*FIRST[:-1], user(f"{TASK['content']} {instructions}")]]
    for turn in range(3):
        history += [assistant("Rewritten.", f"c{turn}"), tool(f"c{turn}", w(250))]
        calls.append([*FIRST, *history, user(instructions)])
    records = play(serve(), calls)
    assert all(messages[:4] == FIRST for messages in forwarded(fake)[1:])
    assert [(call["task"][0], call["task_cut"]) for call in records] == [(2, False)] * 4
    assert records[2]["outcome"] == "truncated"
