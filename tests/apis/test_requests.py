"""Requests: each field is honoured, refused with a remedy, or documented as having no effect."""

import copy
import itertools
import re

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase as BetaParams
from anthropic.types.message_create_params import MessageCreateParamsBase
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from rollfit.apis.messages import MESSAGES
from rollfit.apis.messages import request as messages_request
from rollfit.apis.responses import RESPONSES
from rollfit.apis.responses import request as responses_request
from rollfit.core.errors import HttpError
from rollfit.core.wire import dumps, loads
from rollfit.engines.vllm.requests import OWN_FIELDS
from tests.apis import conversation
from tests.apis.conversation import SCHEMA, chat_call, texts, tool_result, tool_use
from tests.support.servers import ROOT

BASE = {RESPONSES: conversation.RESPONSES, MESSAGES: conversation.MESSAGES}
PNG = "data:image/png;base64,AAAA"
IMAGE = {"type": "image_url", "image_url": {"url": PNG}}
BASE64 = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
NAMED = {"type": "function", "function": {"name": "weather"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "output", "schema": SCHEMA}}
HI = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief."}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


def to_chat(api, document):
    return api.read(document, OWN_FIELDS).body


def user(*content):
    return [{"role": "user", "content": list(content)}]


def history(*messages):
    return {"messages": [SYSTEM, *messages]}


def result(content):
    return history({"role": "tool", "tool_call_id": "a", "content": content})


def thought(**fields):
    return {"input": [HI, {"type": "reasoning", "summary": [], **fields}]}


THOUGHT = history(HI, {"role": "assistant", "content": None, "reasoning": "Hm."})

# A change to the base request, and the change that it makes to the chat request.
HONOURED = [
    *[
        (api, fields, fields)
        for api in BASE
        for fields in (
            {},
            {"model": "m", "stream": True, "temperature": 0, "top_p": 0.5},
            {"seed": 0, "top_k": 5, "chat_template_kwargs": {"a": 1}},
        )
    ],
    (RESPONSES, {"input": "Hi"}, history(HI)),
    (RESPONSES, {"max_output_tokens": None}, {"max_tokens": None}),
    (RESPONSES, {"tools": []}, {"tools": None, "tool_choice": None}),
    (RESPONSES, {"tool_choice": "required"}, {"tool_choice": "required"}),
    (RESPONSES, {"tool_choice": {"type": "function", "name": "weather"}}, {"tool_choice": NAMED}),
    (
        RESPONSES,
        {
            "tools": [{"type": "function", "name": name, "strict": True} for name in "ab"],
            "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"name": "b"}]},
        },
        {
            "tools": [{"type": "function", "function": {"name": "b", "strict": True}}],
            "tool_choice": "required",
        },
    ),
    (RESPONSES, {"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
    (RESPONSES, {"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
    (RESPONSES, {"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
    (RESPONSES, {"text": {"format": {"type": "text"}, "verbosity": "low"}}, {}),
    (
        RESPONSES,
        {"text": {"format": {"type": "json_object"}}},
        {"response_format": {"type": "json_object"}},
    ),
    (
        RESPONSES,
        {"text": {"format": {"type": "json_schema", "name": "output", "schema": SCHEMA}}},
        {"response_format": FORMAT},
    ),
    (
        RESPONSES,
        {"input": user({"type": "input_image", "image_url": PNG, "detail": "auto"})},
        history(*user(IMAGE)),
    ),
    (RESPONSES, thought(summary=texts("summary_text", "Hm.")), THOUGHT),
    (RESPONSES, thought(encrypted_content="rollfit-plain:Hm."), THOUGHT),
    (RESPONSES, thought(), history(HI)),
    (
        RESPONSES,
        {
            "input": [
                {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{"},
                {"role": "assistant", "content": "Late."},
            ]
        },
        history({"role": "assistant", "content": "Late.", "tool_calls": [chat_call("a", "{")]}),
    ),
    (
        RESPONSES,
        {"store": False, "include": ["reasoning.encrypted_content"], "background": False},
        {},
    ),
    (MESSAGES, {"max_tokens": None}, {"max_tokens": None}),
    (MESSAGES, {"stop_sequences": ["END"]}, {"stop": ["END"]}),
    (MESSAGES, {"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
    (MESSAGES, {"tool_choice": {"type": "tool", "name": "weather"}}, {"tool_choice": NAMED}),
    (
        MESSAGES,
        {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        {"tool_choice": "required", "parallel_tool_calls": False},
    ),
    (
        MESSAGES,
        {"thinking": {"type": "enabled", "budget_tokens": 1024}, "chat_template_kwargs": {"a": 1}},
        {"chat_template_kwargs": {"enable_thinking": True, "a": 1}},
    ),
    (
        MESSAGES,
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ),
    (
        MESSAGES,
        {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}},
        {"reasoning_effort": "low", "response_format": FORMAT},
    ),
    (MESSAGES, {"messages": user(BASE64)}, history(*user(IMAGE))),
    (MESSAGES, {"messages": user(tool_result("a", [BASE64]))}, result([IMAGE])),
    (MESSAGES, {"messages": user(tool_result("a", None))}, result("")),
    (MESSAGES, {"messages": user(tool_result("a", "no", is_error=True))}, result("Error: no")),
    (MESSAGES, {"messages": user(tool_result("a", "OSError", is_error=True))}, result("OSError")),
    (
        MESSAGES,
        {"messages": user(*texts("text", "Hi"), tool_result("a", "x"))},
        history({"role": "tool", "tool_call_id": "a", "content": "x"}, HI),
    ),
    (
        MESSAGES,
        {
            "messages": user(
                {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
            )
        },
        history(*user(*texts("text", "T", "D"))),
    ),
    (
        MESSAGES,
        {"messages": [HI, {"role": "assistant", "content": "Dear"}]},
        {
            **history(HI, {"role": "assistant", "content": "Dear"}),
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
    ),
    (MESSAGES, {"messages": [HI, {"role": "assistant", "content": ""}]}, history(HI)),
    (
        MESSAGES,
        {
            "system": [
                {"type": "text", "text": "x-anthropic-billing-header: cch=1f;"},
                {"type": "text", "text": "Be brief.", **EPHEMERAL},
            ],
            "tools": [{**conversation.MESSAGES["tools"][0], **EPHEMERAL}],
            "metadata": {"user_id": "u"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        },
        {},
    ),
]

# A change to the base request, the field that is blamed, and words of the remedy.
REFUSED = [
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", "whole history"),
    (RESPONSES, {"conversation": {"id": "c"}}, "conversation", "whole history"),
    (RESPONSES, {"background": True}, "background", "wait for the reply"),
    (RESPONSES, {"tools": [{"type": "computer"}]}, "tools[0].type", "`function` tool"),
    (RESPONSES, {"tools": conversation.CHAT["tools"]}, "tools[0].function", "beside `type`"),
    (RESPONSES, {"tools": [], "tool_choice": "required"}, "tool_choice", "Add one"),
    (RESPONSES, {"tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "Add it"),
    (RESPONSES, {"input": [{"id": "msg_1"}]}, "input[0].id", "the item itself"),
    (RESPONSES, {"input": [{"type": "mcp_call"}]}, "input[0].type", "`function` tool"),
    (RESPONSES, {"input": user({"type": "input_file"})}, "input[0].content[0].type", "file's text"),
    (RESPONSES, thought(encrypted_content="gAAAA"), "input[1].encrypted_content", "leave the item"),
    (RESPONSES, {"input": [], "instructions": None}, "input", "at least one"),
    (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
    (RESPONSES, {"max_output_tokens": True}, "max_output_tokens", "an integer"),
    (RESPONSES, {"max_tokens": 5}, "max_tokens", "leave it out"),
    (RESPONSES, {"reasoning": {"efort": "low"}}, "reasoning.efort", "Correct it"),
    (MESSAGES, {"n": 2}, "n", "leave it out"),
    (MESSAGES, {"messages": []}, "messages", "at least one"),
    (MESSAGES, {"mcp_servers": [{"name": "x"}]}, "mcp_servers", "in your agent"),
    (MESSAGES, {"tools": [{"type": "bash_20250124"}]}, "tools[0].type", "`input_schema`"),
    (MESSAGES, {"messages": user(tool_use("a", "x"))}, "messages[0].content[0].type", "`text`"),
    (
        MESSAGES,
        {"messages": user({"type": "document", "source": {"type": "base64"}})},
        "messages[0].content[0].source.type",
        "file's text",
    ),
    (
        MESSAGES,
        {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        "context_management.edits",
        "fits the history",
    ),
]


PIECES = {
    "text": ({"role": "assistant", "content": "So."}, {"type": "text", "text": "So."}),
    "reasoning": (
        {"type": "reasoning", "summary": texts("summary_text", "Hm.")},
        {"type": "thinking", "thinking": "Hm."},
    ),
    "call": (
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {}},
    ),
}


@pytest.mark.parametrize("order", list(itertools.permutations(PIECES)), ids="-".join)
def test_the_pieces_of_a_turn_are_one_message_in_any_order(order):
    items, blocks = zip(*[PIECES[name] for name in order], strict=True)
    together = [{"role": "assistant", "content": list(blocks)}]
    apart = [{"role": "assistant", "content": [block]} for block in blocks]
    turn = {"role": "assistant", "content": "So.", "reasoning": "Hm."}
    expected = [HI, turn | {"tool_calls": [chat_call("a", "{}")]}]
    assert to_chat(RESPONSES, {"input": [HI, *items]})["messages"] == expected
    for messages in (together, apart):
        request = {"messages": [HI, *messages, HI]}
        assert to_chat(MESSAGES, request)["messages"] == [*expected, HI]


@pytest.mark.parametrize(("api", "change", "effect"), HONOURED)
def test_honoured(api, change, effect):
    request = {**BASE[api], **change}
    before = copy.deepcopy(request)
    expected = {**conversation.CHAT, **effect}
    assert to_chat(api, request) == {k: v for k, v in expected.items() if v is not None}
    assert request == before


@pytest.mark.parametrize(("api", "change", "param", "remedy"), REFUSED)
def test_refused_with_a_remedy(api, change, param, remedy):
    with pytest.raises(HttpError, match=re.escape(remedy)) as caught:
        to_chat(api, {**BASE[api], **change})
    assert (caught.value.status, caught.value.param) == (400, param)
    assert caught.value.message.startswith(f"`{param}` ")


@pytest.mark.parametrize(
    ("api", "params"),
    [
        (RESPONSES, ResponseCreateParamsBase),
        (MESSAGES, MessageCreateParamsBase),
        (MESSAGES, BetaParams),
    ],
)
def test_a_field_of_the_sdk_is_ignored_only_if_the_docs_say_so(api, params):
    section = (ROOT / "docs/agents.md").read_text().split("### Accepted without effect")[1]
    documented = set(re.findall(r"`(\w+)`", section.split("\n## ")[0]))
    module = responses_request if api is RESPONSES else messages_request
    assert documented >= set(module.WITHOUT_EFFECT)
    for name in params.__annotations__.keys() - documented:
        for value in ("x", 7, True, ["x"], {"x": 1}):
            try:
                assert to_chat(api, {**BASE[api], name: value}) != conversation.CHAT, name
            except HttpError as error:
                assert error.param.startswith(name)


def test_the_docs_name_every_refused_and_every_forwarded_field():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/agents.md").read_text()))
    assert named >= {*responses_request.REFUSED, *messages_request.REFUSED, *OWN_FIELDS}


def test_a_refusal_holds_little_of_the_clients_text():
    with pytest.raises(HttpError) as caught:
        to_chat(RESPONSES, {"input": "Hi", "\ud800\n\x1b" + "x" * 10_000: 1})
    assert caught.value.message.isprintable()
    assert len(caught.value.message) < 200


def test_tool_input_nested_too_deeply_is_refused():
    nested = {}
    for _ in range(100_000):
        nested = {"a": nested}
    turn = {"role": "assistant", "content": [{**tool_use("a", ""), "input": nested}]}
    with pytest.raises(HttpError, match="nested too deeply"):
        to_chat(MESSAGES, {"messages": [turn]})


def places(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


SEEDS = [(api, {**BASE[api], **change}) for api, change, *_ in HONOURED + REFUSED]
WORDS = st.sampled_from(sorted({*re.findall(r'"(\w+)"', dumps([s for _, s in SEEDS]).decode())}))
JUNK = st.recursive(
    st.sampled_from([None, True, False, 0, -1, 10**30, 0.5, float("nan"), "", "\ud800"]) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def translates_or_refuses(api, request):
    try:
        assert loads(dumps(to_chat(api, request)))["messages"]
    except HttpError as error:
        assert error.status == 400
        assert loads(api.error(error))["error"]["message"] == error.message


@settings(max_examples=400)
@given(st.sampled_from(SEEDS), st.data())
def test_a_damaged_body_raises_nothing_but_a_400(seed, data):
    api, request = seed[0], copy.deepcopy(seed[1])
    for _ in range(data.draw(st.integers(1, 3))):
        spots = list(places(request))
        container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        if isinstance(container, dict) and data.draw(st.booleans()):
            key = data.draw(WORDS)
        container[key] = data.draw(JUNK)
    translates_or_refuses(api, request)


def test_any_one_value_of_the_wrong_type_raises_nothing_but_a_400():
    for api, change, *_ in HONOURED + REFUSED + [(api, BASE[api]) for api in BASE]:
        change = copy.deepcopy(change)
        for container, key in places(change):
            kept = container[key]
            for container[key] in (None, True, 1, "", "\ud800", [], [None], [{}], {}, {"": []}):
                translates_or_refuses(api, {**BASE[api], **change})
            container[key] = kept
