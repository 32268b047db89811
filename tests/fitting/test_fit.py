import json
from itertools import pairwise

import pytest

from rollfit.core.record import Cut
from rollfit.fitting.budget import Budget
from rollfit.fitting.counts import TOO_MANY
from rollfit.fitting.fit import Counts, Unfit, fit_uncounted
from rollfit.fitting.texts import GAP, OMITTED
from tests.support.words import (
    assistant,
    count,
    fit,
    measure,
    render,
    system,
    tool,
    tool_loop,
    user,
    w,
)


def padded(tokens, **fields):
    return {"messages": [user(w(tokens - 3))], **fields}


@pytest.mark.parametrize(
    ("tokens", "fields", "limits", "changes"),
    [
        (200, {"max_tokens": 56}, {}, {}),
        (200, {"max_tokens": 200}, {}, {"max_tokens": 56}),
        (200, {"max_tokens": "200"}, {}, {"max_tokens": 56}),
        (200, {"max_tokens": 10**30}, {}, {"max_tokens": 56}),
        (200, {"max_completion_tokens": 99, "max_tokens": 1}, {}, {"max_completion_tokens": 56}),
        (200, {"max_completion_tokens": None, "max_tokens": 99}, {}, {"max_tokens": 56}),
        (200, {"max_tokens": 99, "min_tokens": 80}, {}, {"max_tokens": 56, "min_tokens": 56}),
        (200, {"max_tokens": 99, "min_tokens": 8}, {}, {"max_tokens": 56}),
        (200, {"min_tokens": 80}, {}, {"min_tokens": 56}),
        (200, {}, {}, {}),
        (250, {"max_tokens": 6}, {}, {}),
        (10, {"max_tokens": 8}, {"response_cap": 32}, {}),
        (10, {}, {"response_cap": 32}, {"max_tokens": 32}),
        (10, {"max_tokens": 0}, {"response_cap": 32}, {}),
        (10, {"max_tokens": "many"}, {"response_cap": 32}, {}),
    ],
)
def test_a_clamp_only_lowers_the_field_in_use(tokens, fields, limits, changes):
    body = padded(tokens, **fields)
    result = fit(body, **limits)
    assert result.body == body | changes
    assert result.outcome == ("clamped" if changes else "passed")


@pytest.mark.parametrize(("room", "limit"), [(100, None), (16, None), (5, 5)])
def test_an_omitted_completions_limit_is_16(room, limit):
    result = fit({"prompt": w(256 - room)}, truncate="off")
    assert result.body.get("max_tokens") == limit


def test_the_prompt_cap_binds_below_the_window():
    assert fit(tool_loop(5), prompt_cap=100).counts.forwarded[0] <= 100
    assert isinstance(fit(tool_loop(5), truncate="off", prompt_cap=100), Unfit)


def test_old_results_go_before_exchanges_and_in_half_of_them_at_most():
    messages = tool_loop(6, size=5)
    messages[3] = tool("c0", w(160))
    result = fit(messages)
    assert result.cut == Cut(replaced=[3])
    assert result.body["messages"][3] == tool("c0", OMITTED)

    kept = fit(tool_loop(40)).body["messages"]
    results = [message["content"] for message in kept if message["role"] == "tool"]
    assert 0 < results.count(OMITTED) <= len(results) / 2


def test_a_huge_latest_result_loses_its_middle_and_the_task_stays():
    messages = [user(w(100, "task")), assistant(None, "a"), tool("a", f"start {w(900)} end")]
    result = fit(messages)
    task, _, result_message = result.body["messages"]
    assert task == messages[0]
    assert not result.task_cut
    assert result.cut == Cut(shortened=[2])
    start, end = result_message["content"].split(GAP)
    assert start.startswith("start word")
    assert end.endswith("word end")


def test_the_task_is_cut_last_even_when_it_is_the_largest_text():
    result = fit([user(w(180, "task")), assistant(None, "a"), tool("a", w(90))])
    assert (result.outcome, result.task_cut) == ("truncated", False)


def test_arguments_stay_valid_json():
    arguments = json.dumps({"path": "a.py", "n": 3, "edits": [{"new": w(900, 'é"\\')}]})
    result = fit([user("Write."), assistant(None, "a", arguments=arguments), tool("a", "ok")])
    cut = json.loads(result.body["messages"][1]["tool_calls"][0]["function"]["arguments"])
    assert (cut["path"], cut["n"]) == ("a.py", 3)
    assert cut["edits"][0]["new"].startswith('é"\\')
    assert GAP in cut["edits"][0]["new"]


@pytest.mark.parametrize("task", [[user(w(3000))], [user("Count to ten.")] * 3000])
def test_only_mode_all_cuts_the_task(task):
    result = fit([system("Be brief."), *task])
    assert (result.outcome, result.task_cut, result.first_turn_too_long) == ("truncated", 1, 1)
    assert 120 < result.counts.forwarded[0] <= 224
    for mode in ("history", "off"):
        result = fit([system("Be brief."), *task], truncate=mode)
        assert isinstance(result, Unfit)
        assert result.first_turn_too_long


def test_a_prompt_that_no_cut_helps_is_served_with_what_is_left():
    result = fit({"messages": [system(w(240)), user("Hi.")], "max_tokens": 100})
    assert (result.outcome, result.body["max_tokens"]) == ("clamped", 10)


def test_a_result_that_comes_late_stays_with_its_call():
    late = [assistant(None, "a"), assistant(w(100)), tool("a", "done")]
    result = fit([user("Go."), assistant(w(150)), user("More."), assistant(w(9)), user("?"), *late])
    assert result.body["messages"][-3:] == late


def test_the_observation_cap_applies_to_a_prompt_that_fits():
    result = fit(tool_loop(2, size=60), observation_cap=20, truncate="off")
    assert (result.outcome, result.cut) == ("truncated", Cut(shortened=[3, 5]))
    assert all(14 < measure(m["content"]) <= 20 for m in result.body["messages"][3::2])
    assert fit(tool_loop(2, size=20), observation_cap=20).outcome == "passed"


def test_completions_prompts_lose_their_middle():
    ids = list(range(1000))
    result = fit({"prompt": [ids, [1, 2]], "max_tokens": 200})
    long, short = result.body["prompt"]
    assert (long[:3], long[-3:], short) == ([0, 1, 2], [997, 998, 999], [1, 2])
    assert result.body["max_tokens"] == 256 - len(long)
    assert (result.cut, result.task_cut) == (Cut(shortened=[0]), True)

    text = fit({"prompt": f"start {w(900)} end"}).body["prompt"]
    assert text.startswith("start word")
    assert text.endswith("word end")
    assert isinstance(fit({"prompt": ids}, truncate="history"), Unfit)


def test_a_growing_completions_prompt_keeps_its_cut():
    cuts = [fit({"prompt": list(range(n))}).body["prompt"] for n in range(300, 1000, 7)]
    extends = [new[: len(old)] == old for old, new in pairwise(cuts)]
    assert sum(extends) / len(extends) > 0.85


def test_a_request_with_no_count_is_left_to_upstream():
    body = padded(900, max_tokens=900)
    result = fit(body, counter=lambda _: None)
    assert (result.outcome, result.body, result.counts) == ("passed", body, None)
    assert fit(body, counter=lambda _: None, response_cap=9).body["max_tokens"] == 9


def count_below_600(body):
    tokens = count(body)
    return tokens if tokens < 600 else TOO_MANY


HUGE = [{"messages": tool_loop(99)}, {"prompt": w(900)}]


def test_a_prompt_too_long_to_count_is_still_cut():
    result = fit(tool_loop(99), counter=count_below_600)
    assert result.counts.asked == (TOO_MANY,)
    assert 100 < result.counts.forwarded[0] <= 224


@pytest.mark.parametrize("body", HUGE)
def test_a_prompt_too_long_to_count_needs_a_limit_to_be_cut_to(body):
    result = fit(body, window=None, counter=count_below_600)
    assert isinstance(result, Unfit)
    assert result.asked == (TOO_MANY,)

    capped = fit(body, window=None, counter=count_below_600, prompt_cap=200)
    assert capped.counts.forwarded[0] <= 200


def test_with_no_limit_a_lost_recount_drops_nothing():
    counts = iter([900, None])
    result = fit(tool_loop(2), window=None, counter=lambda _: next(counts), observation_cap=20)
    assert (result.outcome, result.counts) == ("passed", None)


def test_with_no_window_nothing_is_lowered():
    body = padded(900, max_tokens=10**30, min_tokens=10**30)
    result = fit(body, window=None)
    assert (result.outcome, result.body, result.counts) == ("passed", body, Counts((900,), (900,)))


@pytest.mark.parametrize("body", [padded(900), {"prompt": list(range(900))}, *HUGE])
@pytest.mark.parametrize("counter", [count, count_below_600])
def test_a_prompt_is_counted_as_the_server_will_cut_it(body, counter):
    result = fit(body, counter=counter, server_keeps=100)
    assert (result.outcome, result.counts) == ("passed", Counts((100,), (100,)))


def test_only_the_response_cap_applies_to_a_prompt_that_is_left_to_the_server():
    body = padded(900, max_tokens=900)
    result = fit_uncounted(body, "chat", Budget(256, 32))
    assert (result.outcome, result.body, result.counts) == ("passed", body, None)

    result = fit_uncounted(body, "chat", Budget(256, 32, response_cap=9))
    assert (result.outcome, result.body) == ("clamped", body | {"max_tokens": 9})


def rollout(turns, window, size=lambda _: 94, **options):
    messages, fits = [user(w(97))], []
    for turn in range(turns):
        fits.append(fit(messages, window, **options))
        messages = [*messages, assistant(f"s{turn}"), user(w(size(turn) + 1, f"r{turn}"))]
    return fits


def extends(fits):
    prompts = [render(each.body) for each in fits]
    return [False] + [new[: len(old)] == old for old, new in pairwise(prompts)]


def test_cuts_come_once_per_third_of_the_high_mark():
    fits = rollout(60, 3256, min_reply=256)
    breaks = [turn for turn, same in enumerate(extends(fits), 1) if not same]
    assert breaks == [1, 31, 42, 53]
    sizes = [fits[turn - 1].counts.forwarded[0] for turn in (30, 31, 41, 42)]
    assert sizes == [3000, 2000, 3000, 2000]


def test_cuts_are_stable_with_no_tokenizer():
    fits = rollout(120, 3256, min_reply=256, measure=None)
    assert sum(extends(fits)[31:]) / 89 > 0.8


def test_a_cut_task_stays_the_same_on_later_turns():
    fits = [fit([user(w(5000)), *tool_loop(n, 10)[2:]], 1024) for n in range(30)]
    assert all(each.task_cut for each in fits)
    assert len({each.body["messages"][0]["content"] for each in fits}) == 1
    assert sum(extends(fits)) >= 24


def test_a_template_that_hides_old_text_does_not_cause_deep_cuts():
    def hiding(body):
        return count({"messages": [{**m, "reasoning": ""} for m in body["messages"]]})

    messages = [m | {"reasoning": w(200)} if "tool_calls" in m else m for m in tool_loop(200)]
    assert fit(messages, 2048, counter=hiding).counts.forwarded[0] > 1000


def test_few_candidates_are_counted_however_long_the_history():
    for turns in (10, 1000):
        counted = []
        fit(
            tool_loop(turns),
            counter=lambda body, seen=counted: seen.append(count(body)) or seen[-1],
        )
        assert len(counted) <= 5
        assert max(counted[1:]) <= 256


def test_a_prompt_that_is_only_scored_needs_no_room_for_a_reply():
    assert fit({"prompt": w(250), "echo": True, "max_tokens": 0}).outcome == "passed"


def test_work_is_linear_when_a_pinned_message_of_many_texts_forces_a_cut_at_every_turn():
    parts = [{"type": "text", "text": w(20)}] * 300
    measured = []
    messages = [user("Go."), assistant("A"), user(parts), *tool_loop(300, 1)[2:]]
    fit(messages, 1024, measure=lambda text: measured.append(text) or measure(text))
    assert len(measured) < 40 * (300 + len(messages))
