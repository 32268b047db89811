import copy
import itertools
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from rollfit.fitting.fit import Unfit
from rollfit.fitting.texts import OMITTED
from tests.support.words import assistant, count, fit, measure, system, tool, user, w

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 500}}
sizes = st.one_of(st.integers(1, 12), st.integers(1, 60), st.integers(1, 500))
texts = st.builds(w, sizes, st.sampled_from(["a", "word", "日本語", "🙂", 'q"\\']))
contents = texts | texts.map(lambda text: [{"type": "text", "text": text}, IMAGE])


@st.composite
def histories(draw):
    messages = [system(w(draw(st.integers(1, 60))))] * draw(st.booleans()) + [user(draw(contents))]
    for turn in range(draw(st.integers(0, 14))):
        ids = [f"c{turn}-{n}" for n in range(draw(st.integers(0, 3)))]
        arguments = json.dumps({"text": draw(texts)}) if ids and draw(st.booleans()) else "{}"
        messages.append(assistant(draw(st.none() | texts), *ids, arguments=arguments))
        messages += [tool(name, draw(contents)) for name in ids]
        if draw(st.integers(0, 9)) == 0:
            messages.append({"role": "developer", "content": w(3)})
        if not ids or draw(st.integers(0, 4)) == 0:
            messages.append(user(draw(contents)))
    return [message | {"at": position} for position, message in enumerate(messages)]


budgets = st.fixed_dictionaries(
    {
        "window": st.integers(32, 2000),
        "prompt_cap": st.none() | st.integers(20, 1500),
        "response_cap": st.none() | st.integers(1, 300),
        "observation_cap": st.none() | st.none() | st.integers(16, 200),
        "truncate": st.sampled_from(["all", "all", "history", "off"]),
    }
)
limits = st.none() | st.integers(1, 3000)


def cases(test):
    return settings(max_examples=200)(given(histories(), budgets, limits)(test))


def served(messages, budget, limit, **options):
    result = fit({"messages": messages, "max_tokens": limit}, **budget, **options)
    return None if isinstance(result, Unfit) else result


@cases
def test_the_result_fits_with_or_without_a_tokenizer(messages, budget, limit):
    before = copy.deepcopy(messages)
    for estimate in (measure, None):
        if result := served(messages, budget, limit, measure=estimate):
            tokens, reply = count(result.body), result.body["max_tokens"]
            assert result.counts.forwarded == (tokens,)
            assert tokens <= (budget["prompt_cap"] or tokens)
            assert tokens + (reply or 1) <= budget["window"]
            for ceiling in (limit, budget["response_cap"]):
                assert ceiling is None or 1 <= reply <= ceiling
    assert messages == before


@cases
def test_what_fits_is_unchanged(messages, budget, limit):
    body = {"messages": messages, "max_tokens": limit}
    window = count(body) + (limit or 256)
    result = fit(body, window, budget["truncate"], prompt_cap=count(body))
    assert (result.outcome, result.body) == ("passed", body)


@cases
def test_what_can_be_served_is_served(messages, budget, limit):
    most = min(budget["window"] - 1, budget["prompt_cap"] or 10**6)
    if count({"messages": messages}) <= most:
        assert served(messages, budget, limit)


@cases
def test_fitting_twice_equals_fitting_once(messages, budget, limit):
    if once := served(messages, budget, limit):
        twice = fit(once.body, **budget)
        assert (twice.outcome, twice.body) == ("passed", once.body)


@cases
def test_pinned_messages_stay_and_the_record_says_what_did_not(messages, budget, limit):
    if not (result := served(messages, budget, limit)):
        return
    kept = {message["at"]: message for message in result.body["messages"]}
    assert list(kept) == sorted(kept)
    at = {role: [m["at"] for m in messages if m["role"] == role] for role in ("user", "assistant")}
    task = at["user"][0]
    assert {task, at["user"][-1], *range(max(at["assistant"], default=0), len(messages))} <= {*kept}
    assert all(kept[m["at"]] == m for m in messages if m["role"] == "system")
    assert result.task_cut == (kept[task] != messages[task])
    assert not result.task_cut or budget["truncate"] == "all"
    if cut := result.cut:
        removed = [position for span in cut.removed for position in range(*span)]
        assert removed == [m["at"] for m in messages if m["at"] not in kept]
        assert sorted(cut.replaced + cut.shortened) == [i for i in kept if kept[i] != messages[i]]
        assert cut.replaced == [i for i in kept if kept[i]["content"] == OMITTED]
    else:
        assert result.body["messages"] == messages


@cases
def test_the_conversation_stays_valid(messages, budget, limit):
    if not (result := served(messages, budget, limit)):
        return
    kept = result.body["messages"]
    calls = [call for message in kept for call in message.get("tool_calls", ())]
    assert [call["id"] for call in calls] == [
        m["tool_call_id"] for m in kept if m["role"] == "tool"
    ]
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls)
    assert all(m["content"][1] == IMAGE for m in kept if isinstance(m["content"], list))
    json.dumps(kept, ensure_ascii=False).encode()  # raises on a split character
    roles = [m["role"] for m in kept if m["role"] not in ("system", "developer")]
    assert roles[0] == "user"
    assert not any(a == b != "tool" for a, b in itertools.pairwise(roles))
