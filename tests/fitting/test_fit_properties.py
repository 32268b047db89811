import copy
import itertools
import json
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from rollfit.core.images import images_in
from rollfit.fitting.fit import Unfit
from rollfit.fitting.tasks import find_task
from rollfit.fitting.texts import OMITTED
from tests.support.words import assistant, count, fit, measure, system, tool, user, w

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 500}}
sizes = st.one_of(st.integers(1, 12), st.integers(1, 60), st.integers(1, 500))
texts = st.builds(w, sizes, st.sampled_from(["a", "word", "日本語", "🙂", 'q"\\']))
contents = texts | texts.map(lambda text: [{"type": "text", "text": text}, IMAGE])


class History(NamedTuple):
    messages: list  # each has its position as `at`
    first_call: int  # how many of them the conversation began with

    @property
    def task(self):
        return find_task(self.messages, [find_task(self.messages[: self.first_call], [])])


@st.composite
def histories(draw):
    most_calls = draw(st.sampled_from([0, 3, 3]))
    messages = [system(w(draw(st.integers(1, 60))))] * draw(st.booleans())
    for shot in range(draw(st.sampled_from([0, 0, 1, 3]))):
        messages.append(user(draw(contents)))
        if most_calls and draw(st.booleans()):
            messages += [assistant(None, f"d{shot}"), tool(f"d{shot}", draw(texts))]
        messages.append(assistant(draw(texts)))
    messages.append(user(draw(contents)))
    first_call = len(messages)

    for turn in range(draw(st.integers(0, 14))):
        ids = [f"c{turn}-{n}" for n in range(draw(st.integers(0, most_calls)))]
        arguments = json.dumps({"text": draw(texts)}) if ids and draw(st.booleans()) else "{}"
        messages.append(assistant(draw(st.none() | texts), *ids, arguments=arguments))
        messages += [tool(name, draw(contents)) for name in ids]
        if draw(st.integers(0, 9)) == 0:
            messages.append({"role": "developer", "content": w(3)})
        if not ids or draw(st.integers(0, 4)) == 0:
            messages.append(user(draw(contents)))
    return History([message | {"at": at} for at, message in enumerate(messages)], first_call)


budgets = st.fixed_dictionaries(
    {
        "window": st.integers(32, 2000),
        "prompt_cap": st.none() | st.integers(20, 1500),
        "response_cap": st.none() | st.integers(1, 300),
        "observation_cap": st.none() | st.none() | st.integers(16, 200),
        "user_observations": st.booleans(),
        "max_images": st.none() | st.none() | st.integers(1, 8),
        "truncate": st.sampled_from(["all", "all", "history", "off"]),
    }
)
limits = st.none() | st.integers(1, 3000)


def cases(test):
    return settings(max_examples=200)(given(histories(), budgets, limits)(test))


def served(history, budget, limit, **options):
    body = {"messages": history.messages, "max_tokens": limit}
    result = fit(body, task=history.task, **budget, **options)
    return None if isinstance(result, Unfit) else result


def has_few_images(messages, budget):
    return len(images_in(messages)) <= (budget["max_images"] or 1000)


def without_image(message):
    if isinstance(message["content"], list):
        return message | {"content": message["content"][:1]}
    return message


@cases
def test_the_result_fits_with_or_without_a_tokenizer(history, budget, limit):
    before = copy.deepcopy(history)
    for estimate in (measure, None):
        if result := served(history, budget, limit, measure=estimate):
            tokens, reply = count(result.body), result.body["max_tokens"]
            assert result.counts.forwarded == (tokens,)
            assert tokens <= (budget["prompt_cap"] or tokens)
            assert has_few_images(result.body["messages"], budget)
            assert tokens + (reply or 1) <= budget["window"]
            for ceiling in (limit, budget["response_cap"]):
                assert ceiling is None or 1 <= reply <= ceiling
    assert history == before


@cases
def test_what_fits_is_unchanged(history, budget, limit):
    body = {"messages": history.messages, "max_tokens": limit}
    window = count(body) + (limit or 256)
    result = fit(body, window, budget["truncate"], prompt_cap=count(body), task=history.task)
    assert (result.outcome, result.body) == ("passed", body)


@cases
def test_what_can_be_served_is_served(history, budget, limit):
    most = min(budget["window"] - 1, budget["prompt_cap"] or 10**6)
    if count({"messages": history.messages}) <= most and has_few_images(history.messages, budget):
        assert served(history, budget, limit)


@cases
def test_fitting_twice_equals_fitting_once(history, budget, limit):
    if once := served(history, budget, limit):
        kept = once.body["messages"]
        task = find_task([m for m in kept if m["at"] < history.first_call], [])
        if any(m["role"] == "tool" for m in history.messages):
            budget = budget | {"user_observations": False}  # the cut may have left no tool message
        twice = fit(once.body, task=task, **budget)
        assert (twice.outcome, twice.body) == ("passed", once.body)


@cases
def test_the_task_is_kept_or_flagged(history, budget, limit):
    if not (result := served(history, budget | {"observation_cap": None}, limit)):
        return
    asked = history.messages[: history.first_call]
    kept = [message for message in result.body["messages"] if message["at"] < history.first_call]
    assert result.task_cut == (kept != asked)
    assert not result.task_cut or budget["truncate"] == "all"
    assert kept[-1]["at"] == asked[-1]["at"]
    if without_image(kept[-1]) != without_image(asked[-1]):
        assert [m["role"] for m in kept[:-1]] in ([], ["system"])  # no demonstration is left


@cases
def test_a_cut_of_user_text_is_flagged_with_or_without_a_task(history, budget, limit):
    messages = history.messages
    first_user = next(m["at"] for m in messages if m["role"] == "user")
    for task, start in ((history.task, history.first_call), (None, first_user + 1)):
        result = fit({"messages": messages, "max_tokens": limit}, task=task, **budget)
        if not isinstance(result, Unfit):
            later = [message for message in messages[start:] if message["role"] == "user"]
            kept = list(map(without_image, result.body["messages"]))
            assert result.user_text_cut == any(without_image(m) not in kept for m in later)


@cases
def test_pinned_messages_stay_and_the_record_says_what_did_not(history, budget, limit):
    if not (result := served(history, budget, limit)):
        return
    messages = history.messages
    kept = {message["at"]: message for message in result.body["messages"]}
    assert list(kept) == sorted(kept)
    at = {role: [m["at"] for m in messages if m["role"] == role] for role in ("user", "assistant")}
    latest_exchange = range(max([history.first_call, *at["assistant"]]), len(messages))
    after_result = [m["at"] + 1 for m in messages if m["role"] == "tool"]
    by_a_person = [i for i in at["user"] if i not in after_result or not images_in([messages[i]])]
    assert {by_a_person[-1], *latest_exchange} <= {*kept}
    assert all(kept[m["at"]] == m for m in messages if m["role"] == "system")
    assert all(m in messages for m in kept.values() if m["role"] == "developer")
    if cut := result.cut:
        removed = [position for span in cut.removed for position in range(*span)]
        assert removed == [m["at"] for m in messages if m["at"] not in kept]
        changed = {*cut.replaced, *cut.shortened, *cut.lost_images}
        assert changed == {i for i in kept if kept[i] != messages[i]}
        assert cut.replaced == [i for i in kept if kept[i]["content"] == OMITTED]
    else:
        assert result.body["messages"] == messages


@cases
def test_an_agent_that_compacts_gets_its_whole_prompt_and_a_reply_or_nothing(
    history, budget, limit
):
    budget = budget | {"observation_cap": None, "compact": True, "min_reply": 24}
    tokens = count({"messages": history.messages})
    reply = min(24, limit or 24, budget["response_cap"] or 24)
    fits = tokens + reply <= budget["window"] and tokens <= (budget["prompt_cap"] or tokens)
    result = served(history, budget, limit)
    assert bool(result) == (fits and has_few_images(history.messages, budget))
    assert not result or result.body["messages"] == history.messages


@cases
def test_the_conversation_stays_valid(history, budget, limit):
    if not (result := served(history, budget, limit)):
        return
    kept = result.body["messages"]
    calls = [call for message in kept for call in message.get("tool_calls", ())]
    assert [call["id"] for call in calls] == [
        m["tool_call_id"] for m in kept if m["role"] == "tool"
    ]
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls)
    images = [m["content"][1] for m in kept if isinstance(m["content"], list)]
    assert all(each in (IMAGE, {"type": "text", "text": OMITTED}) for each in images)
    json.dumps(kept, ensure_ascii=False).encode()  # raises on a split character
    roles = [m["role"] for m in kept if m["role"] not in ("system", "developer")]
    assert roles[0] == "user"
    assert not any(a == b != "tool" for a, b in itertools.pairwise(roles))


@settings(max_examples=30)
@given(st.randoms(use_true_random=True), st.sampled_from([0, 0.5, 0.9]), st.integers(0, 2))
def test_most_cut_turns_extend_the_one_before(rng, tool_share, shots):
    messages = [user(w(30, "example")), assistant(w(20))] * shots + [user(w(30, "task"))]
    task = find_task(messages, [])
    for turn in range(70):
        if rng.random() < tool_share:
            messages += [assistant("Look.", f"c{turn}"), tool(f"c{turn}", w(rng.randint(20, 80)))]
        else:
            messages += [assistant(w(30)), user(w(rng.randint(1, 50), f"u{turn}"))]
    ends = range(len(messages) - 60, len(messages) + 1, 2)
    prompts = [fit(messages[:end], 2048, task=task).body["messages"] for end in ends]
    assert sum(new[: len(old)] != old for old, new in itertools.pairwise(prompts)) <= 6
