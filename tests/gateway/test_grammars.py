"""Replies that a grammar constrains are masked, and a pin does without the optional grammars."""

import json

import pytest

from tests.gateway.trained import batch_of, list_marked_model, notes, trained_ids
from tests.support.clients import CHAT
from tests.support.marked_model import CLOSE, OPEN
from tests.support.words import assistant, tool, user
from tests.training.records import untrained

END = 2
BASH = {"name": "bash", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": BASH}]
STRICT = [{"type": "function", "function": BASH | {"strict": True}}]
ONE = {"parallel_tool_calls": False}
CALLS = [{"name": "bash", "arguments": json.dumps({"run": each})} for each in ("first", "second")]
CALL = {"tool_calls": CALLS[:1], "token_ids": [OPEN, 50, CLOSE, END]}
TWO_CALLS = {"tool_calls": CALLS, "token_ids": [OPEN, 50, CLOSE, 198, OPEN, 51, CLOSE, END]}
FREE_PROBE = {"token_ids": [OPEN] * 4}
HELD_PROBE = {"token_ids": [OPEN, 50, 51, 52]}


@pytest.mark.parametrize(
    ("version", "fields", "is_forced"),
    [
        ("0.32.0", ONE | {"fake": CALL}, True),
        ("0.32.0", ONE | {"max_tokens": 2}, True),  # perhaps in a call that no parser reports
        ("0.32.0", ONE, False),
        ("0.32.0", ONE | {"tool_choice": "none", "max_tokens": 2}, False),
        ("0.32.0", {"parallel_tool_calls": True, "fake": CALL}, False),
        ("0.24.0", ONE | {"fake": CALL}, False),
    ],
)
def test_holding_a_reply_to_one_call_takes_a_grammar(serve, fake, version, fields, is_forced):
    fake.configure(version=version)
    agent = serve()
    agent.chat(tools=TOOLS, **fields)
    assert notes(agent) == [["forced_tokens"] * is_forced]


@pytest.mark.parametrize(
    ("is_glm", "probe", "is_forced"),
    [
        (True, HELD_PROBE, True),
        (True, FREE_PROBE, False),  # VLLM_ENFORCE_STRICT_TOOL_CALLING=0
        (True, {"status": 400}, True),
        (False, HELD_PROBE, True),  # --tool-strict-level function
        (False, {"status": 400}, False),
    ],
)
def test_a_servers_own_grammar_for_tools_is_found(serve, fake, tmp_path, is_glm, probe, is_forced):
    list_marked_model(fake, tmp_path, is_glm=is_glm)
    fake.configure(version="0.35.0", probe=probe)
    agent = serve(sampling={})
    for rollout, script in [("calls", CALL), ("talks", {}), ("talks-too", {})]:
        agent.chat(rollout=rollout, tools=TOOLS, fake=script)
    assert fake.state["probes"] == 1
    batch = batch_of(agent, "calls", "talks", "talks-too")
    assert untrained(batch) == ({"forced_tokens": 4} if is_forced else {})


def test_a_pin_takes_out_strict_in_every_turn_and_the_calls_are_trained(serve, fake):
    fake.configure(version="0.32.0")
    agent = serve()
    agent.open("r", step=0, group_id="g", sampling={})
    for history in ([], [assistant(None, "a"), tool("a", "Done.")]):
        agent.chat([user("Hi."), *history], rollout="r", tools=STRICT, fake=CALL, **ONE)
        assert fake.bodies[-1]["tools"] == TOOLS
        assert "parallel_tool_calls" not in fake.bodies[-1]
    assert notes(agent) == [["grammar_left_out"]] * 2
    assert untrained(batch_of(agent, "r")) == {}


@pytest.mark.parametrize(
    ("pin", "fields"),
    [
        (None, {}),
        ({}, {"tool_choice": "required"}),
        ({}, {"structured_outputs": {"choice": ["a"]}}),
        ({}, {"response_format": {"type": "json_object"}}),
    ],
)
def test_a_grammar_that_stays_is_forwarded_whole(serve, fake, pin, fields):
    fake.configure(version="0.32.0")
    agent = serve(sampling=pin)
    agent.chat(tools=STRICT, fake=CALL, **ONE, **fields)
    assert (fake.bodies[0]["tools"], fake.bodies[0]["parallel_tool_calls"]) == (STRICT, False)
    assert notes(agent) == [["forced_tokens"]]


ASKING_FOR_ONE = {
    CHAT: {"messages": [user("Hi.")], "tools": TOOLS, **ONE},
    "/v1/responses": {"input": "Hi.", "tools": [{"type": "function", **BASH}], **ONE},
    "/v1/messages": {
        "messages": [user("Hi.")],
        "tools": [{"name": "bash", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    },
}


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_that_asked_for_one_call_gets_one_and_only_it_is_trained(
    serve, fake, tmp_path, stream
):
    list_marked_model(fake, tmp_path)
    agent = serve(sampling={})
    for number, (path, body) in enumerate(ASKING_FOR_ONE.items()):
        fake.script(TWO_CALLS)
        reply = agent.post(f"/rollouts/r{number}{path}", json=body | {"stream": stream}).text
        assert ("first" in reply, "second" in reply) == (True, False)
    assert [len(call["choices"][0]["tool_calls"]) for call in agent.calls()] == [1] * 3
    batch = batch_of(agent, "r0", "r1", "r2")
    assert trained_ids(batch) == [[OPEN, 50, CLOSE]] * 3
    assert untrained(batch) == {"past_stop": 15}


def test_with_no_marker_between_two_calls_none_of_the_reply_is_trained(serve):
    agent = serve(sampling={})
    agent.chat(tools=TOOLS, fake=TWO_CALLS | {"token_ids": [50, 51, END]}, **ONE)
    assert agent.call()["choices"][0]["tokens_past_stop"] == 3


def test_a_call_that_the_server_kept_back_is_not_trained(serve, fake, tmp_path):
    """Before it had a grammar for this, vLLM dropped the later calls and kept their ids."""
    list_marked_model(fake, tmp_path)
    agent = serve()
    first = [OPEN, *agent.gateway.models.known[0].vocabulary.encode(" bash"), CLOSE]
    written = [*first, *first, END]
    agent.chat(rollout="r", tools=TOOLS, fake=CALL | {"token_ids": written}, **ONE)
    assert trained_ids(batch_of(agent, "r")) == [first]
