"""--lean-replies: an agent gets the ids and logprobs that it asked for, and the record all."""

import json

import pytest

from tests.support.clients import events
from tests.support.servers import MODEL
from tests.support.words import user

REQUESTS = {
    "chat/completions": {"messages": [user("Hi.")], "stream_options": {"include_usage": True}},
    "completions": {"prompt": "Hi."},
    "responses": {"input": "Hi."},
    "messages": {"messages": [user("Hi.")], "max_tokens": 9},
}
IDS = {"prompt_token_ids", "token_ids"}


def ask(agent, route, *, stream=False, base="/rollouts/r/v1", **fields):
    body = {"model": MODEL, **REQUESTS[route], "stream": stream, **fields}
    response = agent.post(f"{base}/{route}", json=body)
    assert response.status_code == 200
    if not stream:
        return [response.json()]
    lines = [line for line in response.text.splitlines() if line.startswith("data: {")]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def extras(value):
    """The names of those that it holds, at any depth."""
    if isinstance(value, list):
        return set().union(*map(extras, value))
    if not isinstance(value, dict):
        return set()
    return {name for name in (*IDS, "logprobs") if value.get(name)} | extras([*value.values()])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", REQUESTS)
def test_the_agent_is_spared_them_and_the_record_is_the_same(serve, route, stream):
    whole, lean = serve(), serve(lean_replies=True)
    assert extras(ask(whole, route, stream=stream)) == {*IDS, "logprobs"}
    assert extras(ask(lean, route, stream=stream)) == set()
    for name in ("prompt_token_ids", "choices", "notes", "reply_tokens"):
        assert lean.call()[name] == whole.call()[name]


@pytest.mark.parametrize(
    ("route", "fields", "expected"),
    [
        ("chat/completions", {"logprobs": True}, {"logprobs"}),
        ("chat/completions", {"return_token_ids": True, "logprobs": False}, IDS),
        ("completions", {"logprobs": 0}, {"logprobs"}),
        ("responses", {"include": ["message.output_text.logprobs"]}, {"logprobs"}),
        ("messages", {"return_token_ids": True}, IDS),
    ],
)
def test_it_gets_what_it_asked_for(serve, route, fields, expected):
    assert extras(ask(serve(lean_replies=True), route, **fields)) == expected


def test_the_text_and_the_usage_stay(serve):
    whole, lean = serve(), serve(lean_replies=True)
    for route, names in [("messages", ["content", "usage"]), ("chat/completions", ["usage"])]:
        (expected,), (found,) = ask(whole, route), ask(lean, route)
        assert [found[name] for name in names] == [expected[name] for name in names]
    assert found["choices"][0]["message"] == expected["choices"][0]["message"]
    assert events(lean.chat(stream=True))[-1] == "[DONE]"


def test_a_trainer_that_traces_replies_gets_them_whole(serve):
    agent = serve(lean_replies=True, trainer="agl-0")
    assert extras(ask(agent, "chat/completions")) == {*IDS, "logprobs"}
