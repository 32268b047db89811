"""The examples, and the same agent on each framework's other APIs, through `rollfit serve`."""

import asyncio
import contextlib
import functools
import io
import json
import runpy
import subprocess

import agents
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from logbook import INSTRUCTIONS, TASK, read_page

from tests.support.servers import MODEL, ROOT, environment, fetch

ANSWER = "It reached Bergen."
LOOP = [
    {
        "reasoning": f"Pages {first} and {first + 1}.",
        "tool_calls": [
            {"name": "read_page", "arguments": json.dumps({"page": page})}
            for page in (first, first + 1)
        ],
    }
    for first in (1, 3, 5, 7)
] + [{"text": ANSWER}]


def example(name):
    """Run the file as it is, and give what it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return printed.getvalue().removesuffix("\n")


def sdk_agent():
    return runpy.run_path(str(ROOT / "examples/openai_agents.py"))["agent"]


def sdk_streamed():
    async def run():
        result = agents.Runner.run_streamed(sdk_agent(), TASK)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(run())


def langchain(kind, middleware=(), **options):
    model = kind(model=MODEL, max_tokens=64, **options)
    agent = create_agent(model, [read_page], system_prompt=INSTRUCTIONS, middleware=middleware)
    return agent.invoke({"messages": [("user", TASK)]})["messages"][-1].text


def way(api, run, *arguments, **options):
    return api, functools.partial(run, *arguments, **options)


EXAMPLES = {
    "sdk-example": way("responses", example, "openai_agents.py"),
    "langchain-example": way("chat", example, "langchain_agent.py"),
}
WAYS = {
    **EXAMPLES,
    "sdk-streamed": way("responses", sdk_streamed),
    "langchain-chat-streamed": way("chat", langchain, ChatOpenAI, streaming=True),
    "langchain-responses": way(
        "responses", langchain, ChatOpenAI, use_responses_api=True, store=False
    ),
    "langchain-responses-streamed": way(
        "responses", langchain, ChatOpenAI, use_responses_api=True, streaming=True
    ),
    "langchain-messages": way("messages", langchain, ChatAnthropic),
    "langchain-messages-streamed": way("messages", langchain, ChatAnthropic, streaming=True),
}


def check_outgrown(calls, window):
    assert not any(call["is_drop"] or call["task_cut"] for call in calls)
    assert calls[-1]["outcome"] == "truncated"
    assert calls[-1]["prompt_tokens_original"] > window > len(calls[-1]["prompt_token_ids"])
    assert all(call["prompt_tokens"] == len(call["prompt_token_ids"]) for call in calls)


@pytest.mark.parametrize("name", WAYS)
def test_a_tool_loop_outgrows_the_window_and_reaches_its_end(name, scripted, fake, script, through):
    api, run = WAYS[name]
    calls = through(scripted)
    script(LOOP)
    assert run() == ANSWER
    assert [call["api"] for call in calls()] == [api] * len(LOOP)
    check_outgrown(calls(), 512)
    *_, turn, seventh, eighth = fetch(f"{fake.url}/fake/state")["requests"][-1]["body"]["messages"]
    assert [seventh["content"], eighth["content"]] == [read_page(7), read_page(8)]
    asked = [call["id"] for call in turn["tool_calls"]]
    assert asked == [seventh["tool_call_id"], eighth["tool_call_id"]]
    if api != "chat":  # there LangChain itself discards reasoning
        assert turn["reasoning"] == "Pages 7 and 8."


TRAINER = """
import sys
from rollfit.training import BatchOptions, Client

options = BatchOptions(max_prompt_tokens=512, max_response_tokens=512)
print(Client(sys.argv[1]).batch(int(sys.argv[2]), options).metrics["rollfit/tokens/trained"])
"""


def trained_tokens(gateway, step):
    """In the trainer's own environment, since the agents' has no rollfit."""
    command = [environment("dev") / "bin/python", "-c", TRAINER, gateway.url, str(step)]
    return float(subprocess.check_output(command))


@pytest.mark.parametrize("one_call", [False, True])
def test_under_a_pin_the_agents_sdk_trains_its_tool_calls(one_call, scripted, script, monkeypatch):
    """Its tools are strict by default, for which this release of vLLM would apply a grammar."""
    script([{"tool_calls": turn["tool_calls"][:1]} for turn in LOOP[:2]] + LOOP[-1:])
    step, control = int(one_call), f"{scripted.url}/rollfit"
    opening = {"step": step, "group_id": "log", "sampling": {"temperature": 1}}
    rollout = fetch(f"{control}/rollouts", opening)["rollout_id"]
    monkeypatch.setenv("OPENAI_BASE_URL", f"{scripted.url}/rollouts/{rollout}/v1")
    agent = sdk_agent()
    agent.model_settings.parallel_tool_calls = not one_call
    assert agents.Runner.run_sync(agent, TASK).final_output == ANSWER
    fetch(f"{control}/rollouts/{rollout}/finish", {"reward": 1})
    calls = fetch(f"{control}/calls?rollout_id={rollout}")["calls"]
    assert [call["notes"] for call in calls] == [["grammar_left_out"]] * 3
    assert trained_tokens(scripted, step) == sum(call["reply_tokens"] for call in calls)


@pytest.mark.parametrize("name", WAYS)
def test_a_placeholder_ends_the_loop_cleanly(name, uncut, script, through):
    calls = through(uncut)
    script(LOOP)
    answer = WAYS[name][1]()
    *served, last = calls()
    assert served and not any(call["is_drop"] for call in served)
    assert (last["placeholder"], last["drop_reason"]) == (True, "prompt_too_long")
    assert answer not in ("", ANSWER)


@pytest.mark.parametrize("name", [name for name in WAYS if name.startswith("langchain")])
def test_in_error_mode_langchain_raises_its_own_overflow_error(name, strict, script, through):
    calls = through(strict)
    script(LOOP)
    with pytest.raises(ContextOverflowError):
        WAYS[name][1]()
    assert (calls()[-1]["status"], calls()[-1]["drop_reason"]) == (400, "prompt_too_long")


def test_the_agents_sdk_raises_on_a_real_reply_at_its_limit(scripted, script, through):
    """docs/agents.md warns of this, and it is why a placeholder is `completed`."""
    calls = through(scripted)
    script([{"tokens": 1000}])
    with pytest.raises(agents.ModelBehaviorError, match="incomplete"):
        example("openai_agents.py")
    assert [call["choices"][0]["cut_by"] for call in calls()] == ["window"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_on_real_vllm(name, real, through):
    calls = through(real)
    answer = EXAMPLES[name][1]()
    (choice,) = calls()[-1]["choices"]
    assert answer and choice["token_ids"] and choice["finish_reason"] == "stop"


# The test model calls a tool only when it is made to: twice here, and then it may answer.
FORCED = 2
ONE_SENTENCE = {"stop": [".", "\n"]}


def test_the_agents_sdk_outgrows_the_window_on_real_vllm(real, through):
    calls = through(real)
    agent = sdk_agent().clone(reset_tool_choice=False)
    agent.model_settings.tool_choice = "read_page"

    class Release(agents.RunHooks):
        async def on_tool_end(self, *_):
            if len(calls()) == FORCED:
                agent.model_settings.tool_choice = "none"
                agent.model_settings.extra_body = ONE_SENTENCE

    result = agents.Runner.run_sync(agent, TASK, hooks=Release())
    assert result.final_output and len(calls()) == FORCED + 1
    check_outgrown(calls(), 192)


def test_langchain_outgrows_the_window_on_real_vllm(real, through):
    calls = through(real)

    @wrap_model_call
    def force(request, handler):
        if len(calls()) < FORCED:
            forced = {"tool_choice": "read_page", "model_settings": {"strict": True}}
            return handler(request.override(**forced))
        return handler(request.override(tool_choice="none", model_settings=ONE_SENTENCE))

    assert langchain(ChatOpenAI, [force], temperature=0)
    assert len(calls()) == FORCED + 1
    check_outgrown(calls(), 192)
