"""What is kept from an earlier turn changes nothing of what a request means."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollfit.apis.chat import CHAT
from rollfit.apis.messages import MESSAGES
from rollfit.apis.responses import RESPONSES
from rollfit.core import request
from rollfit.core.errors import HttpError
from rollfit.core.messages import as_written
from rollfit.core.wire import dumps
from rollfit.episode.lineage import lineage_of
from rollfit.fitting.sources import chars_by_source
from rollfit.fitting.tasks import find_task
from tests.apis import conversation
from tests.support.later_turns import Turns
from tests.support.words import assistant, tool_loop, user, w

FOUND = {"type": "additional_tools", "tools": [{"type": "custom", "name": "weather"}]}
CUSTOM_CALL = {"type": "custom_tool_call", "call_id": "d", "name": "weather", "input": "Oslo"}
SPELLINGS = [{}, {"separators": (",", ":"), "ensure_ascii": False}, {"indent": 1}]
# An API, a request, more items for its history, and other values for its other fields.
AGENTS = [
    (CHAT, conversation.CHAT, [user("}],[{"), {}, 7], [{"tools": []}, {"tools": [1]}]),
    (
        RESPONSES,
        conversation.RESPONSES,
        [FOUND, CUSTOM_CALL, {}],
        [{"tools": []}, {"instructions": "Be long."}, {"instructions": None}],
    ),
    (
        MESSAGES,
        conversation.MESSAGES,
        [{"role": "system", "content": "a", "clear_at": "b"}, assistant("")],
        [{"system": "Be long."}, {"system": None}],
    ),
]


def meaning(api, document):
    """All that the gateway makes of a request, before its model is known."""
    try:
        body, notes = api.read(document, ())
    except HttpError as error:
        return error.message
    forwarded = json.loads(dumps(as_written(body)))
    chars = chars_by_source(body, is_as_asked=True)
    return body, forwarded, notes, lineage_of(body), chars, find_task(body["messages"], [])


@settings(max_examples=300)
@given(st.sampled_from(AGENTS), st.sampled_from(SPELLINGS), st.data())
def test_each_turn_means_what_it_would_mean_alone(agent, spelling, data):
    api, whole, more, changes = agent
    field, turns, history = api.history_field, Turns(), []
    items = st.lists(st.sampled_from([*whole[field], *whole[field], *more]), max_size=4)
    for _ in range(6):
        taken_back = data.draw(st.sampled_from([0, 0, 0, 1, 3]))
        history = history[: len(history) - taken_back] + data.draw(items)
        body = whole | {field: history} | data.draw(st.sampled_from([{}, {}, {}, *changes]))
        written = json.dumps(body, **spelling).encode()
        if turn := turns.read(written, field):
            assert list(turn.document.items()) == list(body.items())
            assert meaning(api, turn.document) == meaning(api, request.read(written)[0])
        else:
            assert not history or 7 in history


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_only_what_follows_the_first_change_is_parsed_again(spelling):
    turns, messages = Turns(), tool_loop(4)

    def turn(messages):
        written = json.dumps({"messages": messages}, **spelling).encode()
        return turns.read(written).document["messages"]

    first, second = turn(messages[:6]), turn(messages)
    third = turn([*messages[:3], user("Changed."), *messages[4:]])
    assert [one is other for one, other in zip(first, second, strict=False)] == [True] * 6
    assert [one is other for one, other in zip(second, third, strict=True)][2:4] == [True, False]


@pytest.mark.parametrize(
    "body",
    [
        b'{"metadata": [%s], "messages": [{"role": "user"}]}',
        b'{"messages": [%s], "messages": [{"role": "user"}]}',
        b'{"messages": [[%s]]}',
        b'{"messages": [%s], "seed": NaN}',
        b'{"messages": [%s, {"content": "\\ud800"}]}',
        b'{"messages": [%s, {"a": ' + b"[" * 200 + b"]" * 200 + b"}]}",
        b'{"messages": [%s], "tools": [{"a": ' + b"[" * 200 + b"]" * 200 + b"}]}",
        b'{"messages": [%s,]}',
        b"[%s]",
    ],
)
def test_earlier_bytes_in_another_place_or_an_unusual_body_go_to_the_whole_parser(body):
    turns, message = Turns(), json.dumps(user("Hi.")).encode()
    assert turns.read(b'{"messages": [%s]}' % message)
    assert turns.read(body % message) is None


def test_earlier_calls_get_their_new_name_once_another_tool_takes_the_old_one():
    turns = Turns()
    items = [CUSTOM_CALL, {"type": "custom_tool_call_output", "call_id": "d", "output": "3 °C"}]
    names = []
    for tools in (FOUND["tools"], FOUND["tools"] + conversation.RESPONSES["tools"]):
        document = turns.read(dumps({"input": items, "tools": tools}), "input").document
        call, _ = RESPONSES.read(document, ()).body["messages"]
        names.append(call["tool_calls"][0]["function"]["name"])
    assert names == ["weather", "weather_2"]


def test_no_item_is_lost_while_another_thread_translates_the_same_ones():
    messages = [user("One."), user("Two."), user("Three.")]
    document = Turns().read(dumps({"messages": messages})).document

    class Overtaken(list):
        def __iter__(self):
            first, *rest = document["messages"]
            yield first
            MESSAGES.read(document, ())
            yield from rest

    overtaken = {"messages": Overtaken(document["messages"])}
    assert MESSAGES.read(overtaken, ()).body["messages"] == messages


def test_nothing_can_change_what_turns_share():
    messages = Turns().read(dumps({"messages": [user("Hi.")]})).document["messages"]
    with pytest.raises(TypeError, match="Change a copy"):
        messages[0]["content"] = "Bye."
    with pytest.raises(TypeError, match="Change a copy"):
        messages.append(user("Bye."))


def test_memory_is_bounded_and_a_finish_frees_it(serve, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.episodes._MOST_CACHED_BYTES", 100_000)
    agent = serve()

    def kept():
        cache = agent.gateway.episodes._cache
        return sorted(key.rollout_id for key in list(cache) if not isinstance(key, str))

    for number in range(8):
        agent.chat([user(w(1500))], rollout=f"r{number}")
    latest = kept()
    assert latest in (["r5", "r6", "r7"], ["r4", "r5", "r6", "r7"])
    agent.finish("r7", reward=1)
    assert agent.chat([user(w(10_000))], rollout="larger than all").status_code == 200
    agent.chat([user("Hi.") | {"extra": [{}] * 1000}], rollout="small only as JSON")
    assert set() < set(kept()) <= set(latest[:-1])


def test_an_open_final_message_is_counted_alike_each_time(serve, fake):
    agent = serve()
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    for _ in range(2):
        agent.chat([user("Hi."), assistant("Good")], rollout="r", **fields)
    assert [(call["counted_by"], call["notes"]) for call in agent.calls()] == [("local", [])] * 2
