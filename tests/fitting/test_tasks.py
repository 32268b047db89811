"""Which messages are the task, over the calls of an attempt, and how it is cut if it must be."""

import pytest

from rollfit.core.record import Task
from rollfit.fitting.fit import Unfit
from rollfit.fitting.tasks import find_task
from rollfit.fitting.texts import GAP
from tests.support.words import (
    assistant,
    called,
    demonstrated,
    fit,
    observed,
    requests,
    system,
    tool,
    tool_loop,
    user,
    w,
)

TASK = f"Sort the parcels {w(30, 'carefully')}"
FIRST = demonstrated(TASK)
CALLS = requests([*FIRST, *observed(14)], len(FIRST))


class Attempt:
    """Remembers tasks as a gateway does."""

    def __init__(self):
        self.known = []

    def find(self, messages):
        task = find_task(messages, self.known)
        if task not in self.known:
            self.known = [*self.known, task][-64:]
        return task

    def fit(self, messages, *args, **options):
        return fit(messages, *args, task=self.find(messages), **options)


def says(result, text):
    return text in str(result.body["messages"])


def test_the_task_after_a_demonstration_stays():
    attempt = Attempt()
    results = [attempt.fit(messages) for messages in CALLS]
    assert results[-1].outcome == "truncated"
    assert all(r.body["messages"][:4] == FIRST and not r.task_cut for r in results)
    assert len(attempt.known) == 1


def test_with_no_task_given_its_loss_is_flagged():
    result = fit(CALLS[-1])
    assert not says(result, TASK)
    assert (result.task_cut, result.user_text_cut) == (False, True)


def edit(role, change):
    def agent(messages, turn):
        return [change(m, turn) if m["role"] == role else m for m in messages]

    return agent


def as_parts(message, turn):
    if turn % 2 == 0:
        return message
    parts = [{"type": "text", "text": text} for text in message["content"].split(" ", 1)]
    return user([parts[0], parts[1] | {"cache_control": {"type": "ephemeral"}}])


AGENTS = {
    "appends to replies": edit("assistant", lambda m, n: assistant(f"{m['content']} ({n})")),
    "changes its system prompt": edit("system", lambda _, n: system(f"It is turn {n}.")),
    "drops its system prompt": lambda ms, n: ms[min(n, 1) :],
    "adds a greeting": lambda ms, n: [ms[0], *[assistant("Hello.")] * min(n, 1), *ms[1:]],
    "moves to parts": edit("user", as_parts),
    "keeps only recent history": lambda ms, _: ms[:4] + ms[4:][-16:],
    "counts steps at the start": lambda ms, n: [ms[0], user(f"Step {n}"), *ms[2:]],
    "adds to its last message": lambda ms, _: [*ms[:-1], user(f"{ms[-1]['content']} Be quick.")],
    "ends with a changing note": lambda ms, n: [*ms, user(f"{n} steps taken.")],
    "ends with the same note": lambda ms, _: [*ms, user("Be quick.")],
}


@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
def test_no_habit_of_an_agent_makes_a_cut_of_history_a_cut_task(agent):
    attempt = Attempt()
    for turn, messages in enumerate(requests([*FIRST, *observed(80)], len(FIRST))):
        result = attempt.fit(agent(messages, turn), 320)
        assert says(result, w(30, "carefully"))
        assert not result.task_cut
    assert result.outcome == "truncated"


@pytest.mark.parametrize(
    "habit",
    ["appends to replies", "changes its system prompt", "adds a greeting", "moves to parts"],
)
def test_only_the_text_of_user_messages_tells_tasks_apart(habit):
    task = find_task(FIRST, [])
    assert find_task(AGENTS[habit](CALLS[5], 5), [task]) is task


def test_a_note_that_ends_every_request_does_not_stretch_the_task_over_a_tool_loop():
    attempt = Attempt()
    for messages in requests(tool_loop(20), 2):
        result = attempt.fit([*messages, user("Be quick.")])
        assert not result.task_cut
    assert result.outcome == "truncated"


SIDE_CALLS = {
    "a title": [system("Give a title."), user(TASK)],
    "a title of the first message": [system("Give a title."), FIRST[1]],
    "the same demonstration": demonstrated("Weigh the letters."),
    "one more demonstration": demonstrated("Weigh the letters.", shots=2),
    "a summary": [*CALLS[3], user("Summarise this.")],
    "a retry": FIRST,
}


@pytest.mark.parametrize("side", SIDE_CALLS.values(), ids=SIDE_CALLS)
def test_side_calls_leave_the_task_as_it_is(side):
    attempt = Attempt()
    task = attempt.find(FIRST)
    for messages in CALLS:
        attempt.find(side)
        assert attempt.find(messages) == task


def test_conversations_that_share_demonstrations_each_have_their_task():
    attempt = Attempt()
    firsts = [demonstrated(f"Task {n}", shots) for n, shots in enumerate([0, 1, 1, 2])]
    tasks = [attempt.find(first) for first in firsts]
    assert [task.user_messages for task in tasks] == [1, 2, 2, 3]
    assert [attempt.find([*first, *observed(9)]) for first in firsts] == tasks


def test_a_task_that_an_earlier_call_hid_is_never_lost_unflagged():
    attempt = Attempt()
    attempt.find([FIRST[1]])
    for messages in CALLS:
        result = attempt.fit(messages)
        assert says(result, TASK) or result.user_text_cut


def test_an_earlier_call_with_only_its_first_message_does_not_shorten_an_opening():
    attempt, opening = Attempt(), [user("Here are the rules."), user(TASK)]
    attempt.find(opening[:1])
    assert attempt.fit([*opening, *observed(14)]).body["messages"][:2] == opening


def test_a_compacted_history_has_a_task_of_its_own():
    attempt, compacted = Attempt(), [user("So far, ten parcels."), *observed(1, start=50)]
    attempt.find(FIRST)
    attempt.find(compacted)
    result = attempt.fit([*compacted, *observed(14)])
    assert (result.body["messages"][:3], result.task_cut) == (compacted, False)


def test_a_history_inside_the_last_message_loses_the_demonstration_first():
    attempt = Attempt()
    calls = [demonstrated(f"{TASK} {w(30 * turn)}", size=60) for turn in range(9)]
    results = [attempt.fit(messages) for messages in calls]
    for messages, result in zip(calls, results, strict=True):
        assert says(result, "Sort the parcels")
        assert result.task_cut == (result.body["messages"] != messages)
    assert results[5].body["messages"] == [calls[5][0], calls[5][-1]]


@pytest.mark.parametrize("ending", [[], called(1, start=90)])
def test_a_tool_loop_that_began_elsewhere_has_only_its_history_cut(ending):
    turns = 8 if ending else 14
    messages = [*tool_loop(turns), assistant("Found."), user("Now fix it."), *ending]
    result = Attempt().fit(messages)
    assert (result.outcome, result.task_cut, result.user_text_cut) == ("truncated", False, False)


def test_a_history_that_cannot_be_told_from_demonstrations_keeps_both_its_ends():
    messages = [user(TASK), *observed(20)]
    result = Attempt().fit(messages)
    kept = result.body["messages"]
    assert (kept[0], kept[-1], result.task_cut) == (messages[0], messages[-1], True)


def test_an_overlong_task_after_a_demonstration_is_flagged_or_dropped():
    first = demonstrated(f"start {w(900)} end")
    for messages in (first, [*first, *observed(3)]):
        task = find_task(first, [])
        assert isinstance(fit(messages, truncate="history", task=task), Unfit)
        result = fit(messages, task=task)
        assert result.task_cut
        assert result.first_turn_too_long == (messages == first)
        assert result.body["messages"][1]["content"].startswith("start")
        assert GAP in result.body["messages"][1]["content"]


def test_demonstrations_go_whole_and_the_same_ones_on_every_turn():
    first = demonstrated(TASK, shots=9, size=100)
    attempt = Attempt()
    for messages in requests([*first, *observed(20)], len(first)):
        result = attempt.fit(messages, 700)
        assert result.task_cut
        assert result.body["messages"][:8] == [*first[:3], *first[-5:]]


def test_a_demonstration_takes_its_tool_calls_with_it():
    shown = [user("Example."), assistant(None, "d"), tool("d", w(300)), assistant("Done.")]
    result = Attempt().fit([*shown, user(TASK)])
    assert (result.body["messages"], result.task_cut) == ([user(TASK)], True)


def test_an_instruction_between_the_demonstrations_and_the_task_stays():
    *shown, task = demonstrated(TASK, shots=3, size=300)
    ending = [system("Now for the real one."), task]
    assert Attempt().fit([*shown, *ending]).body["messages"] == [shown[0], *ending]


@pytest.mark.parametrize("messages", [None, "Hi.", [], [1], [user("Hi."), None], [system("Hi.")]])
def test_malformed_messages_have_no_task(messages):
    assert find_task(messages, [find_task(FIRST, [])]) is None


@pytest.mark.parametrize("content", [None, 3, {"a": 1}, [None, 3, {"text": 4}], "\ud800"])
def test_odd_content_has_a_task(content):
    task = find_task([{"role": ["odd"]}, user(content)], [])
    assert task.user_messages == 1
    assert 0 <= task.digest < 2**63


def test_a_digest_is_the_same_in_every_process_since_stores_hold_it():
    assert find_task(FIRST, []) == Task(2, 677665814325657601)


def test_a_known_task_is_found_without_reading_the_history():
    class Unread(dict):
        def get(self, *_):
            pytest.fail("The history was read.")

    task = find_task(FIRST, [])
    assert find_task([*FIRST, Unread()], [task]) is task
