"""The tools that coding agents send: flattened, adapted or left out, and never in silence."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollfit.apis.messages import MESSAGES
from rollfit.apis.responses import RESPONSES
from rollfit.core.errors import HttpError
from tests.apis.conversation import SCHEMA, texts, tool_result, tool_use
from tests.apis.test_replies import events, plain, sdk_stream, streamed
from tests.apis.test_requests import HI, places, translates_or_refuses, user

ADAPTED, LEFT_OUT = "tools_adapted", "tools_left_out"


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": SCHEMA, "strict": False, **fields}


def namespace(name, *tools, description=""):
    return {"type": "namespace", "name": name, "description": description, "tools": list(tools)}


GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "[a-h][1-8]"}
MOVE = {"type": "custom", "name": "move", "description": "Play a move.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
WEB = {"type": "web_search", "external_web_access": False}
TOOLS = [
    namespace("doors", function("open", description="Opens."), MOVE, description="Of the house."),
    function("open"),
    namespace("files", function("open"), function("close")),
    MOVE,
    SEARCH,
]
FOUND = [
    HI,
    {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"q": "é"}},
    {"type": "tool_search_output", "call_id": "a", "tools": [namespace("sky", function("look"))]},
]
UNASKED = {"type": "function_call_output", "namespace": "sky", "name": "look", "output": "Rain."}
RELAYED = {
    "type": "agent_message",
    "content": [
        *texts("input_text", "To do:"),
        {"type": "encrypted_content", "encrypted_content": "Row."},
    ],
}
WEATHER = {"name": "weather", "input_schema": SCHEMA}
ANTHROPIC_WEB = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}}
REFERENCE = {"type": "tool_reference", "tool_name": "weather"}


def read(api, **fields):
    conversation = {"input": "Hi"} if api is RESPONSES else {"messages": [HI]}
    request = {**conversation, **fields}
    before = copy.deepcopy(request)
    translation = api.read(request, ())
    assert request == before
    return translation


def names(body):
    return [tool["function"]["name"] for tool in body.get("tools", [])]


def called(name, arguments):
    call = {"id": "a", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def late_system(content, **fields):
    return {"messages": [HI, {"role": "system", "content": content, **fields}]}


def allowed(*tools, mode="auto"):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


# A request, the functions that the model is offered, and the notes.
SERVED = [
    (RESPONSES, {"tools": [function("a", defer_loading=False)]}, ["a"], ()),
    (RESPONSES, {"tools": [function("a", defer_loading=True)]}, ["a"], (ADAPTED,)),
    (RESPONSES, {"tools": [WEB]}, [], (LEFT_OUT,)),
    (RESPONSES, {"tools": [{"type": "tool_search"}, function("a")]}, ["a"], (LEFT_OUT,)),
    (RESPONSES, {"tools": [{"type": "mcp"}, {"type": "web_search_preview"}]}, [], (LEFT_OUT,)),
    (
        RESPONSES,
        {"tools": [*TOOLS, WEB]},
        [
            "doors__open",
            "doors__move",
            "open",
            "files__open",
            "files__close",
            "move",
            "tool_search",
        ],
        (ADAPTED, LEFT_OUT),
    ),
    (
        RESPONSES,
        {"tools": [namespace("a", function("b")), function("a__b"), function("a__b_2")]},
        ["a__b_3", "a__b", "a__b_2"],
        (ADAPTED,),
    ),
    (
        RESPONSES,
        {
            "input": [
                {"type": "additional_tools", "role": "developer", "tools": [function("a")]},
                HI,
            ]
        },
        ["a"],
        (ADAPTED,),
    ),
    (
        RESPONSES,
        {"input": FOUND + FOUND, "tools": [SEARCH]},
        ["tool_search", "sky__look"],
        (ADAPTED,),
    ),
    (
        RESPONSES,
        {
            "tools": [*TOOLS, WEB],
            "tool_choice": allowed(WEB, MOVE, SEARCH, {"type": "namespace", "name": "files"}),
        },
        ["doors__move", "files__open", "files__close", "move", "tool_search"],
        (ADAPTED, LEFT_OUT),
    ),
    (RESPONSES, {"input": [UNASKED]}, [], (ADAPTED,)),
    (RESPONSES, {"input": [RELAYED]}, [], (ADAPTED,)),
    (MESSAGES, {"tools": [WEATHER]}, ["weather"], ()),
    (MESSAGES, {"tools": [{**WEATHER, "defer_loading": True}]}, ["weather"], (ADAPTED,)),
    (MESSAGES, {"tools": [ANTHROPIC_WEB, WEATHER]}, ["weather"], (LEFT_OUT,)),
    (MESSAGES, {"messages": user(tool_result("a", [REFERENCE]))}, [], (ADAPTED,)),
    (MESSAGES, late_system([ADDITION]), [], (ADAPTED,)),
    (MESSAGES, late_system("Hurry.", clear_at="never"), [], ()),
    (MESSAGES, late_system("Hurry.", clear_at="next_user_message"), [], ("field_left_out",)),
    (MESSAGES, late_system("Hurry.", output_config={"effort": "low"}), [], ("field_left_out",)),
    (MESSAGES, {"thinking": {"type": "adaptive"}}, [], ()),
    (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 9}}, [], ("field_left_out",)),
]

# A request, the field that is blamed, and words of the remedy.
REFUSED = [
    (RESPONSES, {"tools": [WEB], "tool_choice": WEB}, "tool_choice.type", "in your agent"),
    (RESPONSES, {"tools": [WEB], "tool_choice": "required"}, "tool_choice", "only a provider"),
    (
        RESPONSES,
        {"tools": [WEB, function("a")], "tool_choice": allowed(WEB, mode="required")},
        "tool_choice",
        "only a provider",
    ),
    (
        RESPONSES,
        {"tools": TOOLS, "tool_choice": allowed({"type": "namespace", "name": "sky"})},
        "tool_choice.tools",
        "Add it",
    ),
    (
        RESPONSES,
        {"tools": [TOOLS[0], TOOLS[2]], "tool_choice": {"type": "function", "name": "open"}},
        "tool_choice",
        "Add `namespace`",
    ),
    (RESPONSES, {"input": [{**UNASKED, "name": None}]}, "input[0].call_id", "is required"),
    (RESPONSES, {"tools": [namespace("a", namespace("b"))]}, "tools[0].tools[0].type", "function"),
    (
        MESSAGES,
        {"tools": [ANTHROPIC_WEB, WEATHER], "tool_choice": {"type": "tool", "name": "web_search"}},
        "tool_choice",
        "only a provider",
    ),
    (
        MESSAGES,
        {"tools": [ANTHROPIC_WEB], "tool_choice": {"type": "any"}},
        "tool_choice",
        "only a provider",
    ),
    (
        MESSAGES,
        late_system([{"type": "tool_addition", "tool": {"type": "tool_definition"}}]),
        "messages[1].content[0].tool.type",
        "Declare the tool",
    ),
]

# What the model wrote, and the item that the agent gets.
CALLS = [
    ("open", "{", {"type": "function_call", "name": "open", "arguments": "{"}),
    ("made_up", "{}", {"type": "function_call", "name": "made_up", "arguments": "{}"}),
    (
        "files__open",
        "{}",
        {"type": "function_call", "namespace": "files", "name": "open", "arguments": "{}"},
    ),
    ("move", '{"input": "é4\\n"}', {"type": "custom_tool_call", "name": "move", "input": "é4\n"}),
    (
        "doors__move",
        '{"input": "e4"}',
        {"type": "custom_tool_call", "namespace": "doors", "name": "move", "input": "e4"},
    ),
    (
        "tool_search",
        '{"city": "Oslo"}',
        {"type": "tool_search_call", "execution": "client", "arguments": {"city": "Oslo"}},
    ),
]


@pytest.mark.parametrize(("api", "fields", "offered", "notes"), SERVED)
def test_served_with_a_note(api, fields, offered, notes):
    translation = read(api, **fields)
    assert (names(translation.body), translation.notes) == (offered, notes)
    assert "defer_loading" not in json.dumps(translation.body)


@pytest.mark.parametrize(("api", "fields", "param", "remedy"), REFUSED)
def test_what_cannot_be_served_is_refused(api, fields, param, remedy):
    with pytest.raises(HttpError, match=remedy) as caught:
        read(api, **fields)
    assert (caught.value.status, caught.value.param) == (400, param)


def test_the_model_is_told_of_the_namespace_and_the_grammar():
    first, second, *_ = [tool["function"] for tool in read(RESPONSES, tools=TOOLS).body["tools"]]
    assert (first["description"], first["parameters"]) == ("Of the house.\n\nOpens.", SCHEMA)
    assert (second["description"], second["parameters"]["required"]) == ("Play a move.", ["input"])
    assert second["parameters"]["properties"]["input"]["description"].endswith("[a-h][1-8]")


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "function", "name": "open"}, "open"),
        ({"type": "function", "name": "open", "namespace": "files"}, "files__open"),
        ({"type": "function", "name": "close"}, "files__close"),
        ({"type": "custom", "name": "move"}, "move"),
    ],
)
def test_a_forced_choice_has_the_models_name_for_the_tool(choice, name):
    body = read(RESPONSES, tools=TOOLS, tool_choice=choice).body
    assert body["tool_choice"] == {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(("name", "arguments", "expected"), CALLS)
def test_a_call_is_mapped_back_and_returns_as_the_model_wrote_it(name, arguments, expected):
    message = called(name, arguments)
    (item,) = [item.to_dict() for item in plain(RESPONSES, message, tools=TOOLS).output]
    assert item == {"id": item["id"], "status": "completed", "call_id": "a", **expected}
    for tools in (TOOLS, []):  # a request for a summary offers none
        assert read(RESPONSES, input=[item], tools=tools).body["messages"] == [message]

    fragments = [{"tool_calls": [{"index": 0, **message["tool_calls"][0]}]}]
    data = streamed(RESPONSES, fragments, tools=TOOLS)
    _, _, added, *growth, done, _ = events(RESPONSES, data)
    assert (added.item.type, done.item.to_dict()) == (item["type"], item)
    field = "input" if "input" in item else "arguments"
    if growth:
        assert getattr(added.item, field) + growth[0].delta == item[field]
        assert getattr(growth[1], field) == item[field]
    assert bool(growth) == (name != "tool_search")
    with sdk_stream(RESPONSES, data) as stream:
        assert getattr(stream.get_final_response().output[0], field) == item[field]


@pytest.mark.parametrize("arguments", ["e4", '{"square": "e4"}', '{"input": 4}', "[]"])
def test_a_free_form_tool_gets_arguments_of_another_shape_as_written(arguments):
    assert plain(RESPONSES, called("move", arguments), tools=TOOLS).output[0].input == arguments


def test_results_of_adapted_tools_are_tool_messages():
    output = {"type": "custom_tool_call_output", "call_id": "b", "output": "Check."}
    *_, found, played = read(RESPONSES, input=[*FOUND, output]).body["messages"]
    assert found == {"role": "tool", "tool_call_id": "a", "content": "Now available: sky__look."}
    assert played == {"role": "tool", "tool_call_id": "b", "content": "Check."}
    (item,) = plain(RESPONSES, called("sky__look", "{}"), input=FOUND).output
    assert (item.namespace, item.name) == ("sky", "look")

    turn = {"role": "assistant", "content": [tool_use("a", "Oslo")]}
    messages = [turn, *user(tool_result("a", [REFERENCE]))]
    assert read(MESSAGES, messages=messages).body["messages"][-1]["content"] == (
        "Now available: weather."
    )


def test_an_output_that_answers_no_call_is_a_user_message():
    parts = texts("text", "Output of sky__look:\n", "Rain.")
    assert read(RESPONSES, input=[UNASKED]).body["messages"] == user(*parts)


def test_a_message_between_agents_is_a_user_message():
    assert read(RESPONSES, input=[RELAYED]).body["messages"] == user(
        *texts("text", "To do:", "Row.")
    )


NAMES = st.sampled_from(["a", "b", "a__b", "b__a", "a__b_2", "a__b__a", "tool_search"])
DECLARED = st.tuples(st.sampled_from(["function", "custom"]), st.none() | NAMES, NAMES)


@given(st.lists(DECLARED, min_size=1, max_size=8, unique=True))
def test_whatever_the_names_each_call_reaches_its_own_tool(declared):
    tools = []
    for kind, space, name in declared:
        tool = function(name) if kind == "function" else {"type": kind, "name": name}
        tools.append(namespace(space, tool) if space else tool)
    offered = names(read(RESPONSES, tools=tools).body)
    assert len(set(offered)) == len(declared)
    for chat_name, (kind, space, name) in zip(offered, declared, strict=True):
        message = called(chat_name, '{"input": "x"}')
        (item,) = plain(RESPONSES, message, tools=tools).output
        assert (item.type.split("_")[0], item.namespace, item.name) == (kind, space, name)
        assert read(RESPONSES, input=[item.to_dict()], tools=tools).body["messages"] == [message]


def test_any_one_value_of_the_wrong_type_raises_nothing_but_a_400():
    calls = [(RESPONSES, {"input": [{"call_id": "a", **item}]}) for *_, item in CALLS]
    for api, fields, *_ in SERVED + REFUSED + calls:
        fields = json.loads(json.dumps(fields))
        base = {"input": "Hi"} if api is RESPONSES else {"messages": [HI]}
        for container, key in places(fields):
            kept = container[key]
            for container[key] in (None, True, "", "\ud800", [], [None], [{}], {}):
                translates_or_refuses(api, {**base, **fields})
            container[key] = kept
