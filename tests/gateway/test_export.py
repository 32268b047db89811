"""`rollfit export --format`, on what agents really send through a gateway."""

import json

import pytest

from rollfit.core.placeholder import TEXT
from tests.operations.conftest import command  # noqa: F401
from tests.review.stored import tokenizer
from tests.support.servers import MODEL
from tests.support.words import assistant, system, tool, user, w

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Read a file.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": READ}]
CALL = {"name": "read", "arguments": '{"path": "é.txt"}'}


@pytest.fixture
def agent(serve):
    return serve(store_text=True)


@pytest.fixture
def export(command, tmp_path):  # noqa: F811
    def export(agent, format):
        out = tmp_path / "out.jsonl"
        store = agent.gateway.settings.store
        status, export.said = command("export", "--store", store, "--format", format, "--out", out)
        assert status == 0, status
        return [json.loads(line) for line in out.read_bytes().splitlines()]

    return export


def ask(agent, messages, text, *, rollout="r", fake=None, **fields):
    fake = {"text": text, **(fake or {})}
    reply = agent.chat(messages, rollout=rollout, fake=fake, **fields).raise_for_status()
    return reply.json()["choices"][0]["message"]


def marked_messages(lines):
    messages = [message for line in lines for message in line["messages"]]
    return [message["content"] for message in messages if message["role"] == "assistant"]


def marked_tokens(lines):
    """The text of each stretch on which the mask is 1."""
    stretches = []
    for line in lines:
        before = 0
        for token, bit in zip(line["input_ids"], line["assistant_masks"], strict=True):
            if bit and not before:
                stretches.append([])
            if before := bit:
                stretches[-1].append(token)
    return [tokenizer().decode(ids) for ids in stretches]


def marked(export, agent):
    """The replies that are the assistant's, on which the two formats must agree."""
    in_tokens = sorted(marked_tokens(export(agent, "tokens")))
    assert sorted(marked_messages(export(agent, "messages"))) == in_tokens
    return in_tokens


def test_turns_that_extend_each_other_are_one_line_with_the_servers_own_ids(agent, export):
    history = [system("Be brief."), user("One?")]
    history += [ask(agent, history, "First.", temperature=0), user("Two?")]
    ask(agent, history, "Second.", tools=None, top_p=0.5)
    agent.finish("r", reward=1)

    first, second = agent.calls()
    (line,) = export(agent, "tokens")
    assert line["input_ids"] == second["prompt_token_ids"] + second["choices"][0]["token_ids"]
    mask = [0] * len(line["input_ids"])
    for call in (first, second):
        start, count = len(call["prompt_token_ids"]), len(call["choices"][0]["token_ids"])
        mask[start : start + count] = [1] * count
    assert line == {"input_ids": line["input_ids"], "assistant_masks": mask}
    chat = [system("Be brief."), user("One?"), assistant("First."), user("Two?")]
    assert export(agent, "messages") == [
        {"messages": [*chat, assistant("Second.")], "chat_template_kwargs": {}}
    ]
    assert export.said == "rollfit export: lines: 1; replies: 2; rollouts: 1.\n"


def _by_chat(agent):
    history = [system("Be brief."), user([{"type": "text", "text": "Look."}])]
    reply = agent.chat(history, rollout="r", tools=TOOLS).json()["choices"][0]["message"]
    calls = reply["tool_calls"]
    history += [{"role": "assistant", "tool_calls": calls}, tool(calls[0]["id"], "Empty.")]
    agent.chat(history, rollout="r", tools=TOOLS).raise_for_status()


def _by_responses(agent):
    body = {"model": MODEL, "instructions": "Be brief.", "tools": [{"type": "function", **READ}]}
    body |= {"input": [user("Look.")], "top_k": 5}
    output = agent.post("/rollouts/r/v1/responses", json=body).json()["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "Empty."}
    body["input"] += [*output, result]
    agent.post("/rollouts/r/v1/responses", json=body).raise_for_status()


def _by_messages(agent):
    tools = [{"name": "read", "description": "Read a file.", "input_schema": SCHEMA}]
    body = {"model": MODEL, "system": "Be brief.", "tools": tools, "max_tokens": 99}
    body["messages"] = [user("Look.")]
    content = agent.post("/rollouts/r/v1/messages", json=body).json()["content"]
    result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": "Empty."}
    body["messages"] += [assistant(content), user([result])]
    agent.post("/rollouts/r/v1/messages", json=body).raise_for_status()


@pytest.mark.parametrize("play", [_by_chat, _by_responses, _by_messages])
def test_every_api_gives_the_same_chat_with_reasoning_and_arguments_as_objects(
    agent, fake, export, play
):
    fake.script({"text": "", "reasoning": "Hm.", "tool_calls": [CALL]}, {"text": "Nothing."})
    play(agent)
    agent.finish("r", reward=1)

    call_id = agent.calls()[0]["choices"][0]["tool_calls"][0]["id"]
    function = {"name": "read", "arguments": {"path": "é.txt"}}
    calls = [{"id": call_id, "type": "function", "function": function}]
    reply = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    chat = [system("Be brief."), user("Look."), reply, tool(call_id, "Empty.")]
    assert export(agent, "messages") == [
        {"messages": [*chat, assistant("Nothing.")], "tools": TOOLS, "chat_template_kwargs": {}}
    ]


def test_a_line_has_the_template_variables_under_which_its_replies_were_sampled(agent, export):
    history = [user("One?")]
    quick = {"chat_template_kwargs": {"enable_thinking": False}}
    history += [ask(agent, history, "First.", **quick), user("Two?")]
    history += [ask(agent, history, "Second.", **quick), user("Three?")]
    ask(agent, history, "Third.", reasoning_effort="high")
    agent.finish("r", reward=1)

    lines = export(agent, "messages")
    assert [(marked_messages([line]), line["chat_template_kwargs"]) for line in lines] == [
        (["First.", "Second."], {"enable_thinking": False}),
        (["Third."], {"reasoning_effort": "high", "enable_thinking": True}),
    ]


def test_examples_and_cut_off_replies_are_context_and_never_the_assistants(agent, export):
    history = [user("2 + 2?"), assistant("Four.", "c1"), tool("c1", "Right."), user("3 + 3?")]
    history += [ask(agent, history, "Six."), user("Why?")]
    history += [ask(agent, history, "Well", fake={"finish_reason": "length"}), user("Go on.")]
    history += [ask(agent, history, "Just so."), user("More.")]
    ask(agent, history, "And", fake={"finish_reason": "length"})
    agent.finish("r", reward=1)

    assert marked(export, agent) == ["Just so.", "Six."]
    assert export(agent, "messages")[0]["messages"] == [
        user("2 + 2?\n\nAssistant: Four.\nread({})\n\nTool: Right.\n\nUser: 3 + 3?"),
        assistant("Six."),
        user("Why?\n\nAssistant: Well\n\nUser: Go on."),
        assistant("Just so."),
    ]
    assert "left out as reply_cut: 2" in export.said
    assert "only quoted, and get no loss: 2." in export.said


def test_judges_customers_and_rejected_replies_are_left_out_and_side_talks_stay(agent, export):
    history = [system("You help."), user("Begin.")]
    ask(agent, history, "Gibberish.")
    history.append(ask(agent, history, "How can I help?"))
    customer = ask(agent, [user("Play a customer.")], "A refund.", rollout="r/judge")
    history.append(user(customer["content"]))
    ask(agent, history, "Done.", n=2)
    ask(agent, [system("Write a title."), user("A refund.")], "Refunds")
    agent.finish("r", reward=1)

    assert marked(export, agent) == ["Done.", "Done.", "How can I help?", "Refunds"]
    assert "as judge: 1" in export.said
    assert "as abandoned: 1" in export.said


def test_a_rewritten_history_starts_a_line_and_no_reply_is_marked_twice(agent, export):
    first = ask(agent, [user("Go.")], "One.")
    second = ask(agent, [user("Go."), first, user("A long page.")], "Two.")
    ask(agent, [user("Go."), first, user("(hidden)"), second, user("Next.")], "Three.")
    agent.finish("r", reward=1)

    assert marked(export, agent) == ["One.", "Three.", "Two."]
    assert [len(line["messages"]) for line in export(agent, "messages")] == [4, 2]


def test_tokens_have_a_cut_prompt_as_it_was_seen_and_messages_as_it_was_asked(serve, export):
    agent = serve(store_text=True, max_prompt_tokens=120)
    history = [user("Go.")]
    for turn in range(5):
        history += [ask(agent, history, f"Step {turn}."), user(f"Page {turn} {w(30)}")]
    ask(agent, [user(w(300))], "A guess.", rollout="cut-task")
    for name in ("r", "cut-task"):
        agent.finish(name, reward=1)

    assert marked(export, agent) == [f"Step {turn}." for turn in range(5)]
    (line,) = export(agent, "messages")
    assert [each["content"] for each in line["messages"]] == [h["content"] for h in history[:-1]]
    last = agent.calls(rollout_id="r")[-1]
    assert last["outcome"] == "truncated"
    ids = export(agent, "tokens")[-1]["input_ids"]
    assert ids == last["prompt_token_ids"] + last["choices"][0]["token_ids"]
    assert "as task_cut: 1" in export.said


def test_a_placeholder_is_in_no_line_even_if_the_agent_sends_it_back(serve, export):
    agent = serve(store_text=True, max_prompt_tokens=100, truncate="off")
    history = [user("Go.")]
    history += [ask(agent, history, "Before."), user("More.")]
    refused = ask(agent, [system("Sum up."), user(w(200))], "Never.")
    assert refused["content"] == TEXT
    history.append(ask(agent, history, "Unaware."))
    ask(agent, [*history, user(f"The summary: {TEXT}")], "Puzzled.")
    agent.finish("r", reward=1)

    assert marked(export, agent) == ["Before.", "Unaware."]
    assert "as saw_placeholder: 1" in export.said
    (line,) = export(agent, "tokens")
    assert TEXT not in tokenizer().decode(line["input_ids"]) + str(export(agent, "messages"))


def test_what_no_chat_can_hold_is_in_tokens_alone(agent, export):
    body = {"model": MODEL, "prompt": "Once", "fake": {"text": " upon"}}
    agent.post("/rollouts/r/v1/completions", json=body).raise_for_status()
    prefill = {"continue_final_message": True, "add_generation_prompt": False}
    ask(agent, [user("Count."), assistant("One,")], " two", **prefill)
    for arguments in ('{"path": ', "[1, 2]"):
        broken = {"tool_calls": [{"name": "read", "arguments": arguments}]}
        ask(agent, [user(f"Read {arguments}")], "", tools=TOOLS, fake=broken)
    agent.finish("r", reward=1)

    assert len(marked_tokens(export(agent, "tokens"))) == 4
    assert export(agent, "messages") == []
    for reason in ("completion: 1", "prefill: 1", "malformed: 2"):
        assert f"as {reason}" in export.said


def test_half_a_character_in_a_tool_call_does_not_make_the_file_unreadable(agent, export):
    halved = {"tool_calls": [{"name": "read", "arguments": '{"path": "\\ud83d.txt"}'}]}
    ask(agent, [user("Read.")], "", tools=TOOLS, fake=halved)
    agent.finish("r", reward=1)
    (call,) = export(agent, "messages")[0]["messages"][-1]["tool_calls"]
    assert call["function"]["arguments"] == {"path": "?.txt"}
