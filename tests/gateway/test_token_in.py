"""Turns extend the sampled ids, and where they cannot, the record says why."""

import functools
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import anthropic
import pytest

from rollfit.cli.flags import HELP_FLAGS, given
from rollfit.cli.serve import serve as serve_command
from rollfit.settings import Settings
from rollfit.training import BatchOptions, Client
from rollfit.training.launching import command_line
from tests.support.clients import CHAT
from tests.support.servers import MODEL, fetch, wait_for
from tests.support.tiny_vision import part, picture
from tests.support.words import assistant, system, tool, user, w

END = 2
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
READ = {"name": "read", "arguments": '{"path": "a.py", "depth": 1.0}'}
IMAGE = part(picture(1))
# ChatML with calls, which shows reasoning only since the last user message.
TEMPLATE = """
{%- set seen = namespace(user=-1) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in messages %}
  {%- if message.role == 'system' and not loop.first %}
    {{- raise_exception('The system message must come first.') }}
  {%- endif %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- set text = message.content or '' %}
  {%- if loop.index0 < seen.user %}{% set text = text.split('</think>')[-1] %}{% endif %}
  {%- if message.reasoning and loop.index0 > seen.user %}
    {{- '<think>' + message.reasoning + '</think>' }}
  {%- endif %}
  {{- text | trim }}
  {%- for call in message.tool_calls or [] %}{{ ' call ' + call.function.name }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}
"""


@functools.cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


def spelt(text):
    """Ids that no tokenizer would give this text, so that no render extends them."""
    return [number for letter in text for number in tokenizer().encode(letter)]


def says(text, **fields):
    return {"token_ids": [*spelt(text), END], **fields}


def reads(reasoning=None):
    written = f"<think>{reasoning}</think>" if reasoning else ""
    return says(f"{written} call read", tool_calls=[READ], reasoning=reasoning)


def ids_of(call, choice=0):
    return call["prompt_token_ids"] + call["choices"][choice]["token_ids"]


def extends(call, parent, choice=0):
    start = ids_of(parent, choice)
    return call["prompt_token_ids"][: len(start)] == start


def added(call, parent):
    assert extends(call, parent)
    return tokenizer().decode(call["prompt_token_ids"][len(ids_of(parent)) :])


def reasons(agent, **query):
    calls = agent.calls(**query)
    for call in calls:
        assert call["prompt_source"] == ("rendered" if call["rendered_because"] else "extended")
    return [call["rendered_because"] for call in calls]


def samples_of(agent, **options):
    agent.finish("r", reward=1, group_id="g", step=0).raise_for_status()
    widths = {"max_prompt_tokens": 4096, "max_response_tokens": 4096}
    with Client(agent.url) as client:
        return client.samples(0, BatchOptions(**widths | options))


class Talk:
    """One conversation of an agent that sends each reply back as it came."""

    def __init__(self, agent, *messages, rollout="r", **fields):
        self.agent, self.rollout, self.fields = agent, rollout, fields
        self.messages = list(messages or [system("Be brief."), user("Find the bug.")])

    def ask(self, script=None, **fields):
        fields = self.fields | {"fake": script or says("Done.")} | fields
        reply = self.agent.chat(self.messages, rollout=self.rollout, **fields).raise_for_status()
        self.messages.append(reply.json()["choices"][0]["message"])
        return self

    def answer(self, text="Go on."):
        calls = self.messages[-1].get("tool_calls")
        self.messages += [tool(call["id"], text) for call in calls] if calls else [user(text)]
        return self


@pytest.fixture
def start(serve, fake, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text(TEMPLATE)

    def start(window=1024, fakes=(fake,), **flags):
        for each in fakes:
            each.configure(version="0.32.0", max_model_len=window, chat_template=TEMPLATE)
        flags = {"token_in": True, "chat_template": path} | flags
        return serve([each.url for each in fakes], **flags)

    return start


@pytest.fixture
def agent(start):
    return start()


@pytest.fixture
def said_of_token_in(caplog):
    caplog.set_level(logging.WARNING, "rollfit")
    return lambda: [line for line in caplog.messages if "Token-in" in line]


@pytest.mark.parametrize(
    ("token_in", "extended"), [(None, {"opened"}), (True, {"opened", "named"}), (False, set())]
)
def test_by_default_only_opened_rollouts_are_extended(start, token_in, extended):
    agent = start(token_in=token_in)
    agent.open("opened").raise_for_status()
    for rollout in ("opened", "named"):
        Talk(agent, rollout=rollout).ask().answer().ask()
        first, second = agent.calls(rollout_id=rollout)
        assert extends(second, first) == (rollout in extended)
        assert second["prompt_source"] == ("extended" if rollout in extended else None)


@pytest.mark.parametrize("token_in", [None, True, False])
def test_a_plug_ins_option_reaches_its_gateway(token_in):
    arguments, _ = command_line(["http://127.0.0.1:1"], {"token_in": token_in})
    with serve_command.make_context("serve", arguments, help_option_names=HELP_FLAGS) as context:
        assert Settings.load(**given(context.params)).token_in is token_in


def test_a_rollout_is_one_row_where_rendering_makes_one_per_turn(start, fake):
    rows = {}
    for token_in in (True, False):
        agent = start(token_in=token_in)
        Talk(agent).ask(reads()).answer("x = 1").ask().answer().ask()
        rows[token_in] = len(samples_of(agent))
        if not token_in:
            assert {call["prompt_source"] for call in agent.calls()} == {None}
            continue
        first, second, third = agent.calls()
        cue = "<|im_end|>\n<|im_start|>assistant\n"
        assert added(second, first) == f"\n<|im_start|>tool\nx = 1{cue}"
        assert added(third, second) == f"\n<|im_start|>user\nGo on.{cue}"
        assert reasons(agent) == ["first_turn", None, None]
        assert third["prompt_tokens"] == third["prompt_tokens_original"]
        assert (third["outcome"], third["notes"]) == ("passed", [])
        assert agent.metric("rollfit_prompts_extended_total") == 2
        assert agent.metric("rollfit_prompts_rendered_total", reason="first_turn") == 1
    assert rows == {True: 1, False: 3}
    assert fake.state["probes"] == 1


def play_chat(agent, stream):
    messages = [user("Find the bug.")]
    sdk = agent.sdk("/rollouts/r")
    for _ in range(3):
        request = {"model": MODEL, "messages": messages, "tools": TOOLS}
        if stream:
            chunks = list(sdk.chat.completions.create(**request, stream=True))
            (call,) = chunks[-1].choices[0].delta.tool_calls
        else:
            (call,) = sdk.chat.completions.create(**request).choices[0].message.tool_calls
        assert call.function.name == "read"
        messages += [assistant(None, call.id, arguments=call.function.arguments)]
        messages += [tool(call.id, "x = 1")]


def play_responses(agent, stream):
    items = [user("Find the bug.")]
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    sdk = agent.sdk("/rollouts/r")
    for _ in range(3):
        reply = sdk.responses.create(model=MODEL, input=items, tools=tools, stream=stream)
        output = list(reply)[-1].response.output if stream else reply.output
        assert [item.type for item in output] == ["reasoning", "function_call"]
        items += [item.model_dump(exclude_none=True) for item in output]
        items += [{"type": "function_call_output", "call_id": output[1].call_id, "output": "x = 1"}]


def play_messages(agent, stream):
    messages = [user("Find the bug.")]
    tools = [{"name": "read", "input_schema": {"type": "object"}}]
    sdk = anthropic.Anthropic(base_url=f"{agent.url}/rollouts/r", api_key="EMPTY", max_retries=0)
    for _ in range(3):
        request = {"model": MODEL, "messages": messages, "tools": tools, "max_tokens": 100}
        if stream:
            with sdk.messages.stream(**request) as events:
                content = events.get_final_message().content
        else:
            content = sdk.messages.create(**request).content
        assert [block.type for block in content] == ["thinking", "tool_use"]
        result = {"type": "tool_result", "tool_use_id": content[1].id, "content": "x = 1"}
        messages += [{"role": "assistant", "content": content}, user([result])]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("play", [play_chat, play_responses, play_messages])
def test_every_api_extends_with_calls_and_reasoning_parsed(agent, fake, play, stream):
    fake.script(*(reads(f"Step {number}.") for number in range(3)))
    play(agent, stream)
    assert reasons(agent) == ["first_turn", None, None]
    assert all(extends(call, parent) for parent, call in pairwise(agent.calls()))
    # The chat agent left the reasoning out, and the model sees it all the same.
    assert "Step 0." in tokenizer().decode(agent.calls()[2]["prompt_token_ids"])


def in_call(**fields):
    return lambda talk: talk.messages[2]["tool_calls"][0]["function"].update(fields)


def in_message(position, **fields):
    return lambda talk: talk.messages[position].update(fields)


def in_fields(**fields):
    return lambda talk: talk.fields.update(fields)


def with_new_call_ids(talk):
    talk.messages[2]["tool_calls"][0]["id"] = talk.messages[3]["tool_call_id"] = "mine"


def text_part(text, **fields):
    return [{"type": "text", "text": text, **fields}]


CHANGES = {
    "arguments serialised again": (in_call(arguments='{"depth":1,"path":"a.py"}'), None),
    "new call ids": (with_new_call_ids, None),
    "no reasoning": (in_message(2, reasoning=None), None),
    "reasoning by its other name": (in_message(2, reasoning=None, reasoning_content="Hm.\n"), None),
    "extra fields": (in_message(2, refusal=None, annotations=[]), None),
    "empty text": (in_message(2, content=""), None),
    "no parts": (in_message(2, content=[]), None),
    "a cache mark": (in_message(1, content=text_part("Find the bug.", cache_control={})), None),
    "other sampling": (in_fields(temperature=0.5, tool_choice="required", max_tokens=9), None),
    "edited arguments": (in_call(arguments='{"path": "b.py", "depth": 1}'), "reply_changed"),
    "another tool": (in_call(name="write"), "reply_changed"),
    "edited text": (in_message(2, content="Let me see."), "reply_changed"),
    "edited reasoning": (in_message(2, reasoning="No."), "reply_changed"),
    "edited task": (in_message(1, content="Find the bug!"), "unknown_history"),
    "edited system prompt": (in_message(0, content="Be long."), "unknown_history"),
    "other tools": (in_fields(tools=TOOLS * 2), "unknown_history"),
    "other variables": (in_fields(chat_template_kwargs={"a": 1}), "unknown_history"),
    "another rollout": (lambda talk: setattr(talk, "rollout", "other"), "unknown_history"),
    "no rollout": (lambda talk: setattr(talk, "rollout", None), "no_rollout"),
    "a judge": (lambda talk: setattr(talk, "rollout", "r/judge"), "judge"),
    "media": (in_message(3, content=[IMAGE]), "unsupported_request"),
    "media's key": (in_message(3, content=text_part("x", image_url=None)), "unsupported_request"),
    "a prefill": (lambda talk: talk.messages.append(assistant("So")), "unsupported_request"),
    "no cue": (in_fields(add_generation_prompt=False), "unsupported_request"),
    "echo": (in_fields(echo=True), "unsupported_request"),
    "prompt text": (in_fields(return_prompt_text=True), "unsupported_request"),
    "the server's cut": (in_fields(truncate_prompt_tokens=999), "unsupported_request"),
    "own template": (in_fields(chat_template="{{ messages }}"), "unsupported_request"),
    "own transfer": (in_fields(kv_transfer_params={"a": 1}), "unsupported_request"),
}


def test_what_an_agent_changes_decides_whether_its_turn_extends(agent, fake):
    found = {}
    for name, (change, _) in CHANGES.items():
        talk = Talk(agent, tools=TOOLS).ask(reads("Hm.")).answer()
        change(talk)
        talk.ask()
        parent, call = agent.calls()[-2:]
        found[name] = call["rendered_because"]
        sent_ids = "prompt_token_ids" in fake.bodies[-1].get("kv_transfer_params", {})
        assert extends(call, parent) == sent_ids == (found[name] is None), name
    assert found == {name: reason for name, (_, reason) in CHANGES.items()}


def test_reasoning_that_is_edited_turns_later_is_noticed(agent):
    talk = Talk(agent).ask(reads("One.")).answer().ask(reads("Two.")).answer()
    talk.messages[2]["reasoning"] = "Three."
    talk.ask()
    assert reasons(agent) == ["first_turn", None, "reply_changed"]


def test_an_infinite_logit_bias_goes_with_the_ids(agent, fake):
    talk = Talk(agent).ask().answer()
    body = {"model": MODEL, "messages": talk.messages, "logit_bias": {"9": float("-inf")}}
    agent.post(f"/rollouts/r{CHAT}", content=json.dumps(body)).raise_for_status()
    assert reasons(agent) == ["first_turn", None]
    assert fake.bodies[-1]["logit_bias"] == {"9": float("-inf")}


def test_a_late_system_message_is_folded_and_still_extends(agent):
    talk = Talk(agent).ask(reads()).answer("x = 1")
    talk.messages.append(system("Hurry."))
    talk.ask(reads()).answer().ask()
    first, second, third = agent.calls()
    assert "x = 1\n\nHurry." in added(second, first)
    assert extends(third, second)
    assert third["notes"] == ["system_folded"]


ENDINGS = {
    "the end token alone": ({"token_ids": [END]}, {}, ""),
    "a newline": (says("Done.\n"), {}, ""),
    "the limit": (says("Done at last."), {"max_tokens": 4}, "<|im_end|>"),
    "a stop string that is kept": (
        {"token_ids": spelt("Done."), "stop_reason": "."},
        {},
        "<|im_end|>",
    ),
    # SGLang looks for stop strings before the end token, and some releases at the limit first.
    "the end token as a stop string": (says("Done.", stop_reason="<|im_end|>"), {}, ""),
    "the end token at the limit": (says("Done.", finish_reason="length"), {}, ""),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_turn_gets_one_end_token_however_its_reply_ended(agent, ending):
    script, fields, closing = ENDINGS[ending]
    Talk(agent).ask(script, **fields).answer().ask()
    first, second = agent.calls()
    assert added(second, first).startswith(f"{closing}\n<|im_start|>user\nGo on.")
    (sample,) = samples_of(agent)
    assert sample.row.loss_tokens == first["reply_tokens"] + second["reply_tokens"]


def test_a_call_extends_where_its_end_token_is_a_stop_string(agent):
    Talk(agent).ask(reads() | {"stop_reason": "<|im_end|>"}).answer().ask()
    first, second = agent.calls()
    assert added(second, first).startswith("\n<|im_start|>tool\n")


def test_a_call_that_the_server_kept_from_the_agent_is_not_shown_to_the_model(agent):
    fields = {"tools": TOOLS, "parallel_tool_calls": False}
    Talk(agent, **fields).ask(reads("I will read it.")).answer().ask()
    Talk(agent, **fields).ask(says(" call read call read", tool_calls=[READ])).answer().ask()
    assert reasons(agent)[1::2] == [None, "reply_unusable"]


def plain_reply(text, ids, **choice):
    """The fake derives a reply's text from its ids, and here they must differ."""
    prompt = tokenizer().encode("<|im_start|>user\nHi.<|im_end|>\n<|im_start|>assistant\n")
    message = {"role": "assistant", "content": text, "reasoning": choice.pop("reasoning", None)}
    choice = {"message": message, "token_ids": ids, "finish_reason": "length", **choice}
    return {"status": 200, "body": {"id": "a", "choices": [choice], "prompt_token_ids": prompt}}


def test_ids_that_are_not_what_the_agent_has_are_not_built_on(agent):
    stopped = {"finish_reason": "stop", "stop_reason": "ruit"}
    scripts = [
        plain_reply("The f", spelt("The fruit"), **stopped),
        plain_reply("So", spelt('So <tool_call>{"na')),
        plain_reply(None, spelt("<think>Hm"), reasoning="Hm"),
        plain_reply("<think>Hm", spelt("<think>Hm")),
        plain_reply("So", [*spelt("So"), 10**6, END], finish_reason="stop"),
        plain_reply("So", None, finish_reason="stop"),
        {"token_ids": spelt(" call re"), "tool_calls": [READ]},  # its limit fell inside the call
    ]
    for number, script in enumerate([plain_reply("So", spelt("So")), *scripts]):
        Talk(agent, user("Hi."), rollout=f"r{number}").ask(script, max_tokens=8).answer().ask()
    assert reasons(agent)[1::2] == [None] + ["reply_unusable"] * len(scripts)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    "scripts",
    [
        [says("Done.", reasoning="Hm.")],
        [says("<think>Hm.</think>Done.")],
        [reads("Hm."), says("Done.")],
    ],
    ids=["parsed", "in the text", "earlier"],
)
def test_reasoning_goes_where_the_template_drops_it_unless_it_is_kept(start, scripts, keep):
    agent = start(keep_reasoning=keep)
    talk = Talk(agent)
    for script in [*scripts, says("Bye.")]:
        talk.ask(script).answer()
    last = None if keep else "template_drops_reasoning"
    assert reasons(agent) == ["first_turn", *[None] * (len(scripts) - 1), last]


def test_reasoning_that_a_render_has_dropped_is_no_obstacle_later(agent):
    Talk(agent).ask(says("Done.", reasoning="Hm.")).answer().ask().answer().ask()
    assert reasons(agent) == ["first_turn", "template_drops_reasoning", None]


def test_reasoning_that_a_render_has_shown_goes_at_the_next_user_message(agent):
    earlier = assistant(None, "a") | {"reasoning": "Hm."}
    Talk(agent, user("Hi."), earlier, tool("a", "x = 1")).ask().answer().ask()
    assert reasons(agent) == ["unknown_history", "template_drops_reasoning"]


def test_each_choice_can_be_gone_on_from(agent, fake):
    choices = [
        plain_reply(text, [*spelt(text), END], finish_reason="stop", index=index)["body"]
        for index, text in enumerate(["Yes.", "No."])
    ]
    body = choices[0] | {"choices": [each["choices"][0] for each in choices]}
    agent.chat([user("Hi.")], rollout="r", n=2, fake={"status": 200, "body": body})
    for text in ("No.", "Yes."):
        Talk(agent, user("Hi."), assistant(text), user("Why?")).ask(n=2)
    first, after_no, after_yes = agent.calls()
    assert extends(after_no, first, choice=1)
    assert extends(after_yes, first, choice=0)


def test_of_equal_replies_the_call_ids_tell_and_else_the_latest_counts(agent):
    one, two = (Talk(agent).ask(reads(reasoning)).answer() for reasoning in ("One.", "Two."))
    for talk in (one, two):
        talk.messages[2]["reasoning"] = None
    one.ask()
    with_new_call_ids(two)
    two.ask()
    first, second, after_one, after_two = agent.calls()
    assert extends(after_one, first)
    assert extends(after_two, second)


def test_a_retry_extends_the_same_parent_and_is_itself_extended(agent):
    talk = Talk(agent).ask().answer()
    agent.chat(talk.messages, rollout="r", fake=says("Done."))  # whose answer the agent never got
    talk.ask(headers={"x-stainless-retry-count": "1"}).answer().ask()
    _, lost, retry, _ = agent.calls()
    assert retry["retry_of"] == lost["id"]
    assert reasons(agent) == ["first_turn", None, None, None]
    assert len(samples_of(agent)) == 1


def test_sub_agents_that_interleave_each_keep_their_row(agent):
    main = Talk(agent).ask(reads()).answer()
    helpers = [Talk(agent, system("Help."), user(f"Part {number}.")) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda talk: talk.ask().answer().ask().answer().ask(), helpers))
    main.ask()
    assert reasons(agent).count("first_turn") == 7
    assert set(reasons(agent)) == {"first_turn", None}
    assert len(samples_of(agent, conversations="all")) == 7


def test_a_call_that_a_pause_stops_is_extended_again_under_the_new_weights(agent, fake):
    talk = Talk(agent).ask().answer()
    fake.script({"delay": 300}, says("Done."))
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(talk.ask)
        wait_for(lambda: fake.state["calls"] == 2)
        agent.post("/rollfit/pause", json={"timeout": 0})
        fetch(f"{fake.url}/pause", {})
        wait_for(lambda: fake.state["running"] == 0)
        fetch(f"{fake.url}/resume", {})
        agent.post("/rollfit/resume", json={"weight_version": 2})
        asking.result()
    talk.answer().ask()
    first, second, third = agent.calls()
    assert (second["notes"], second["weight_version"]) == (["rerun"], 2)
    assert extends(second, first)
    assert extends(third, second)
    assert fake.bodies[-1]["cache_salt"] == third["cache_salt"]


def test_two_branches_that_end_alike_each_extend_their_own_ids(agent):
    trunk = Talk(agent).ask().messages
    left = Talk(agent, *trunk).answer("Left.").ask().answer().ask()
    right = Talk(agent, *trunk).answer("Right.").ask().answer().ask()
    left.answer().ask()
    right.answer("And then?").ask()
    assert reasons(agent) == ["first_turn", *[None] * 6]
    assert [call["link"]["parent"] for call in agent.calls()] == [None, 0, 1, 0, 3, 2, 4]
    assert len(samples_of(agent)) == 2


def test_a_restart_costs_one_row(serve, agent):
    talk = Talk(agent).ask().answer().ask().answer()
    settings = agent.gateway.settings
    talk.agent = serve.restart(agent, token_in=True, chat_template=settings.chat_template)
    talk.ask().answer().ask()
    assert reasons(talk.agent) == ["first_turn", None, "unknown_history", None]
    assert len(samples_of(talk.agent)) == 2


def test_a_discarded_rollout_lends_no_ids_to_the_next_of_its_name(agent):
    agent.open("r", run="a", step=3)
    talk = Talk(agent).ask().answer()
    agent.discard(run="a", from_step=0).raise_for_status()
    agent.open("r", run="a", step=0).raise_for_status()
    talk.ask()
    assert agent.calls()[-1]["rendered_because"] == "unknown_history"


def test_memory_is_bounded_and_freed_and_a_prompt_that_it_lacks_is_read_back(start, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.episodes._MOST_CACHED_BYTES", 1_000_000)
    agent = start(window=32_768)
    episodes, talk = agent.gateway.episodes, Talk(agent)
    for _ in range(20):
        talk.ask().answer(w(1000))
    assert 95_000 < episodes._cache.currsize < 600_000  # not all twenty prompts

    for name in "abcd":
        Talk(agent, user(w(20_000)), rollout=name).ask()
    assert agent.calls(rollout_id="r")[-1]["id"] not in episodes._cache
    talk.ask()
    assert reasons(agent, rollout_id="r") == ["first_turn", *[None] * 20]
    before, last = agent.calls(rollout_id="r")[-2:]
    assert extends(last, before)
    for name in "rabcd":
        agent.finish(name, reward=0)
    assert (episodes._cache.currsize, episodes._table.currsize) == (0, 0)


@pytest.mark.parametrize("flags", [{"window": 600}, {"max_prompt_tokens": 500}])
def test_a_long_rollout_stays_within_its_budget_and_its_records_say_what_was_cut(start, flags):
    agent = start(**flags, max_observation_tokens=24, min_response_tokens=100)
    talk = Talk(agent)
    for turn in range(40):
        talk.ask(reads("Hm, well.")).answer(f"<{turn}> {w(10 + 30 * (turn % 2))} </{turn}>")
        talk.messages[-2]["reasoning"] = None
    calls = agent.calls()
    assert set(reasons(agent)) == {"first_turn", None, "too_long"}
    assert any(call["cut"]["removed"] for call in calls[3:] if not call["rendered_because"])
    for turns, call in enumerate(calls):
        text = tokenizer().decode(call["prompt_token_ids"])
        assert call["prompt_tokens"] == len(call["prompt_token_ids"]) <= 500
        assert "Find the bug." in text
        cut = call["cut"] or {"removed": [], "replaced": [], "shortened": []}
        assert call["outcome"] == ("truncated" if call["cut"] else "passed")
        gone = {at for span in cut["removed"] for at in range(*span)} | {*cut["replaced"]}
        for turn in range(turns):
            position = 3 + 2 * turn
            assert (f"<{turn}>" in text) == (position not in gone)
            assert (position in cut["shortened"]) == (turn % 2 == 1 and position not in gone)
        assert text.count("[... omitted ...]") == len(cut["shortened"])
        if call["rendered_because"] == "too_long":
            assert call["prompt_tokens"] <= 500 * 2 // 3
    assert calls[-1]["prompt_tokens_original"] > 1500
    assert len(samples_of(agent)) == 1 + reasons(agent).count("too_long") < 12


def test_room_for_later_turns_never_costs_the_task_or_the_latest_result(start):
    agent = start(max_prompt_tokens=300)
    for name, task, result in [("task", 230, 10), ("result", 10, 230)]:
        talk = Talk(agent, user(w(task)), rollout=name).ask(reads(w(15))).answer(w(result))
        talk.messages[1]["reasoning"] = None
        talk.ask()
        call = agent.calls()[-1]
        assert (call["rendered_because"], call["outcome"]) == ("too_long", "passed")


def test_a_cut_task_is_not_built_on_and_a_cut_user_message_stays_noted(start):
    agent = start(max_prompt_tokens=200, max_observation_tokens=16, user_observations=True)
    Talk(agent, user(w(400))).ask().answer().ask()
    assert reasons(agent) == ["first_turn", "task_cut"]
    assert [call["task_cut"] for call in agent.calls()] == [True, True]

    Talk(agent, rollout="s").ask().answer(w(50)).ask().answer().ask()
    assert reasons(agent, rollout_id="s") == ["first_turn", None, None]
    noted = [call["notes"] for call in agent.calls(rollout_id="s")]
    assert noted == [[], ["user_text_cut"], ["user_text_cut"]]


@pytest.mark.parametrize("flags", [{"truncate": "off"}, {"on_overflow": "compact"}])
def test_where_nothing_may_be_cut_ids_that_are_too_long_give_way_to_whole_messages(start, flags):
    agent = start(max_prompt_tokens=150, **flags)
    Talk(agent).ask(reads(w(15))).answer(w(60)).ask()
    assert agent.calls()[1]["outcome"] == "passed"
    assert reasons(agent) == ["first_turn", "too_long"]


def test_a_reply_is_clamped_by_the_ids_and_a_window_that_shrank_means_a_render(start, fake):
    agent = start(window=400)
    talk = Talk(agent).ask(says(w(40))).answer().ask(max_tokens=400).answer()
    second = agent.calls()[1]
    assert (second["outcome"], second["max_tokens"]) == ("clamped", 400 - second["prompt_tokens"])

    fake.configure(max_model_len=200, stated_len=400)
    talk.ask().answer()
    third = agent.calls()[2]
    assert (third["rendered_because"], third["notes"]) == ("too_long", ["refitted"])


@pytest.mark.parametrize(
    ("config", "probes", "cause"),
    [
        ({"version": "0.23.0"}, 0, "from 0.24, and this is 0.23.0"),
        ({"version": "0.26.1"}, 0, "only with --middleware rollfit.middleware.Middleware"),
        ({"ignores_ids": True}, 1, "ignores a chat's prompt ids"),
        ({"refuses_ids": True}, 2, "refuses a chat whose prompt is given as ids"),
    ],
)
def test_a_server_that_does_not_allow_it_is_sent_no_ids(
    serve, fake, said_of_token_in, config, probes, cause
):
    fake.configure(**{"version": "0.32.0"} | config)
    agent = serve(token_in=True)
    Talk(agent).ask().answer().ask().answer().ask()
    assert reasons(agent)[1:] == ["unsupported_server"] * 2
    assert not any("kv_transfer_params" in body for body in fake.bodies)
    assert fake.state["probes"] == probes
    (line,) = said_of_token_in()
    assert cause in line
    assert cause in agent.get("/rollfit/status").json()["models"][0]["token_in_obstacle"]


def test_a_server_that_begins_to_ignore_ids_is_found_out(agent, fake, said_of_token_in):
    talk = Talk(agent).ask().answer().ask().answer()
    fake.configure(ignores_ids=True)
    talk.ask().answer().ask()
    assert reasons(agent) == ["first_turn", None, "ids_ignored", "unsupported_server"]
    assert "kv_transfer_params" not in fake.bodies[-1]
    assert agent.metric("rollfit_count_mismatches_total") == 0
    assert len(said_of_token_in()) == 1

    fake.configure(ignores_ids=False, version="0.35.0")
    agent.put("/rollfit/upstreams", json={"upstreams": [fake.url]}).raise_for_status()
    wait_for(lambda: agent.get("/ready").is_success)
    Talk(agent, rollout="upgraded").ask().answer().ask()
    assert reasons(agent, rollout_id="upgraded") == ["first_turn", None]


def test_each_replica_has_its_own_verdict(start, fake, other_fake):
    other_fake.configure(ignores_ids=True)
    agent = start(fakes=[fake, other_fake])
    for number in range(32):
        Talk(agent, rollout=f"r{number}").ask().answer().ask()
    found = {(call["upstream"], call["rendered_because"]) for call in agent.calls()[1::2]}
    assert found == {(fake.url, None), (other_fake.url, "unsupported_server")}


@pytest.mark.parametrize("status", [400, 503])
def test_a_probe_that_fails_for_another_cause_than_its_ids_holds_no_call_up(agent, fake, status):
    fake.configure(probe={"status": status})
    Talk(agent).ask().answer().ask().answer().ask()
    assert reasons(agent) == ["first_turn", None, None]


@pytest.mark.parametrize("fault", ["ignores_ids", "refuses_ids"])
def test_a_server_that_is_mended_gets_ids_again(agent, fake, monkeypatch, caplog, fault):
    monkeypatch.setattr("rollfit.gateway.token_in.probes._RETRY_SECONDS", (0, 0))
    caplog.set_level(logging.INFO, "rollfit")
    fake.configure(**{fault: True})
    Talk(agent).ask().answer().ask().answer().ask()
    fake.configure(**{fault: False})
    Talk(agent, rollout="later").ask().answer().ask().answer().ask()
    assert reasons(agent, rollout_id="r")[1:] == ["unsupported_server"] * 2
    assert reasons(agent, rollout_id="later") == ["first_turn", None, None]
    assert caplog.text.count("Token-in does not apply") == 1
    assert caplog.text.count("now runs prompt ids") == 1


def test_a_probe_with_no_verdict_is_repeated_until_there_is_one(agent, fake, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.token_in.probes._RETRY_SECONDS", (0, 0))
    fake.configure(probe={"status": 503})
    talk = Talk(agent).ask().answer().ask().answer()
    fake.configure(probe={})
    talk.ask().answer().ask()
    assert fake.state["probes"] == 2


def test_a_server_that_is_upgraded_unseen_gets_ids(start, fake, monkeypatch):
    monkeypatch.setattr("rollfit.models.discovery._RETRY_SECONDS", (0.1, 0.1))
    agent = start()
    for version, has_obstacle in (("0.26.1", True), ("0.32.0", False)):
        fake.configure(version=version)
        status = functools.partial(agent.get, "/rollfit/status")
        wait_for(lambda: status().json()["models"][0]["server_version"] == version)  # noqa: B023
        Talk(agent, rollout=version).ask().answer().ask()
        assert bool(reasons(agent, rollout_id=version)[1]) == has_obstacle


def test_token_in_returns_once_the_counts_agree_again(agent):
    talk = Talk(agent).ask(says("Done.", prompt_tokens=500))
    talk.answer().ask()
    assert reasons(agent) == ["first_turn", "no_template"]

    def extends_again():
        Talk(agent).ask().answer().ask()
        return reasons(agent)[-1] is None

    wait_for(extends_again)


def test_the_probe_goes_to_the_replica_that_lists_the_model(start, fake, other_fake):
    base = {"id": MODEL, "root": MODEL, "max_model_len": 1024}
    other_fake.configure(models=[base, {"id": "lora", "root": "/lora", "parent": MODEL}])
    agent = start(fakes=[fake, other_fake])
    for number in range(8):
        Talk(agent, rollout=f"r{number}", model="lora").ask().answer().ask()
    assert reasons(agent) == ["first_turn", None] * 8
    assert (fake.state["probes"], other_fake.state["probes"]) == (0, 1)


def test_ids_that_are_refused_are_followed_by_messages(agent, fake):
    talk = Talk(agent).ask().answer()
    fake.script({"status": 400, "body": "Token id 7 is out of vocabulary"}, says("Done."))
    talk.ask().answer().ask()
    assert reasons(agent) == ["first_turn", "ids_refused", None]
    assert ["kv_transfer_params" in body for body in fake.bodies] == [False, True, False, True]


def test_a_template_that_is_not_the_servers_extends_nothing(agent, fake, said_of_token_in):
    fake.configure(chat_template=None)
    Talk(agent, user("Hi.")).ask().answer().ask()
    assert reasons(agent) == ["first_turn", "no_template"]
    (line,) = said_of_token_in()
    assert "is not the server's" in line


def test_a_miscount_by_the_server_says_nothing_of_the_template_here(agent):
    Talk(agent, user([IMAGE]), rollout="image").ask(says("A cat.", prompt_tokens=500))
    (call,) = agent.calls()
    assert call["counted_by"] == "server"
    assert "count_mismatch" in call["notes"]
    Talk(agent).ask().answer().ask()
    assert reasons(agent, rollout_id="r") == ["first_turn", None]
