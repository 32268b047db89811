"""What agents get back and what is recorded, from a real SGLang that generates."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.peers.oracle.corpus import READ
from tests.peers.sglang.real import called, control
from tests.support.clients import CHAT, events
from tests.support.servers import MODEL, fetch, wait_for
from tests.support.words import system, user, w

END = 2  # SmolLM2's <|im_end|>
QUESTION = [user("Name a fruit.")]
THOUGHT = "I should read it."
ARGUMENTS = {"path": "calc.py"}
CALL = json.dumps({"name": "read_file", "arguments": ARGUMENTS})
# The model is too small to do this unbidden, so a grammar makes it, and SGLang's parsers read it.
TOOL_CALL = f"<tool_call>\n{CALL}\n</tool_call>"


def forcing(text):
    return {"regex": re.escape(text).replace("\\ ", " ").replace("\\\n", "\\n")}


@pytest.fixture(params=["gateway", "bare"])
def either(request):
    """With parsers SGLang streams, and with none rollfit makes the stream of a plain reply."""
    return request.getfixturevalue(request.param)


def is_generating(url):
    loads = fetch(f"{url}/v1/loads", timeout=300)["loads"]
    return any(load["num_running_reqs"] and load["num_used_tokens"] > 40 for load in loads)


def assert_whole(call, choices=1):
    assert not call["is_drop"], call["message"]
    assert set(call["notes"]) <= {"forced_tokens"}
    assert len(call["prompt_token_ids"]) == call["prompt_tokens"]
    assert len(call["choices"]) == choices
    assert sum(len(choice["token_ids"]) for choice in call["choices"]) == call["reply_tokens"]
    for choice in call["choices"]:
        assert len(choice["token_ids"]) == len(choice["logprobs"]) > 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"messages": QUESTION, "max_tokens": 4}),
        ("completions", {"prompt": "Once upon a", "max_tokens": 4}),
        ("responses", {"input": QUESTION, "max_output_tokens": 4}),
        ("messages", {"messages": QUESTION, "max_tokens": 4}),
    ],
)
def test_every_api_records_ids_and_logprobs(either, route, body, stream):
    response, call = called(either, route, **body, stream=stream)
    assert response.status_code == 200
    assert_whole(call)


def test_a_streams_ids_and_logprobs_are_those_of_a_plain_call(gateway, sglang_url):
    body = {"messages": QUESTION, "max_tokens": 6, "temperature": 0}
    own = fetch(sglang_url + CHAT, body | {"return_token_ids": True, "logprobs": True}, timeout=300)
    (theirs,) = own["choices"]
    logprobs = [each["logprob"] for each in theirs["logprobs"]["content"]]
    for stream in (False, True):
        _, call = called(gateway, **body, stream=stream)
        assert call["prompt_token_ids"] == theirs["prompt_token_ids"]
        assert call["choices"][0]["token_ids"] == theirs["response_token_ids"]
        assert call["choices"][0]["logprobs"] == pytest.approx(logprobs, abs=1e-3)


def test_a_tracer_finds_the_ids_of_a_plain_chat(either):
    response, call = called(either, messages=QUESTION, max_tokens=3, n=2)
    assert_whole(call, 2)
    reply = response.json()
    ChatCompletion.model_validate(reply)
    assert reply["prompt_token_ids"] == call["prompt_token_ids"]
    for choice, recorded in zip(reply["choices"], call["choices"], strict=True):
        assert choice["token_ids"] == recorded["token_ids"]
        assert "response_token_ids" not in choice


@pytest.mark.parametrize("asked", [{}, {"return_token_ids": True}], ids=["plainly", "as of vLLM"])
def test_a_stream_has_a_choice_in_every_chunk_and_ends_with_its_finish(either, asked):
    response, call = called(either, messages=QUESTION, max_tokens=3, n=2, stream=True, **asked)
    assert_whole(call, 2)
    *chunks, done = events(response)
    assert done == "[DONE]"
    assert all(ChatCompletionChunk.model_validate(chunk).choices for chunk in chunks)
    prompts = [chunk["prompt_token_ids"] for chunk in chunks if "prompt_token_ids" in chunk]
    assert prompts == [call["prompt_token_ids"]]
    for index, recorded in enumerate(call["choices"]):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [each["finish_reason"] for each in own if each["finish_reason"]] == [
            own[-1]["finish_reason"]
        ]
        assert own[-1]["token_ids"] == recorded["token_ids"]


def test_the_sdk_adds_a_stream_up_to_the_record(either):
    body = {"model": MODEL, "messages": QUESTION, "max_tokens": 5, "n": 2, "logprobs": True}
    body["seed"] = 0
    usage = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    with either.sdk("/rollouts/added-up").chat.completions.stream(**body, **usage) as stream:
        stream.until_done()
        reply = stream.current_completion_snapshot
    (call,) = either.calls(1, rollout_id="added-up")[-1:]
    assert reply.usage.completion_tokens == 10
    for choice, recorded in zip(reply.choices, call["choices"], strict=True):
        assert choice.message.content == (recorded["text"] or "")
        logprobs = [each.logprob for each in choice.logprobs.content]
        assert logprobs == pytest.approx(recorded["logprobs"])


def test_a_token_with_no_text_keeps_its_logprob_in_a_stream(either, bare_url):
    body = {"messages": QUESTION, "max_tokens": 4, "logit_bias": {END: 100}, "stream": True}
    _, call = called(either, **body)
    assert_whole(call)
    assert call["choices"][0]["token_ids"] == [END]
    # Which a server with no parser would have lost:
    direct = httpx.post(bare_url + CHAT, json=body | {"logprobs": True}, timeout=300)
    assert not any(chunk["choices"][0]["logprobs"] for chunk in events(direct)[:-1])


@pytest.mark.parametrize("tokens", [5, 600], ids=["a sample", "a placeholder"])
def test_an_agent_that_asks_for_sglangs_own_fields_gets_them(either, tokens):
    body = {"messages": [system(w(tokens)), *QUESTION], "max_tokens": 2}
    reply = called(either, **body, return_token_ids=True)[0].json()
    (choice,) = reply["choices"]
    assert choice["prompt_token_ids"] == reply["prompt_token_ids"]
    assert choice["response_token_ids"] == choice["token_ids"]
    in_sglext = {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
    chunks = events(called(either, **body, **in_sglext, stream=True)[0])[:-1]
    (sglext,) = [chunk["sglext"] for chunk in chunks if chunk.get("sglext")]
    (ids,) = [c["token_ids"] for chunk in chunks for c in chunk["choices"] if "token_ids" in c]
    assert (sglext["input_ids"], sglext["output_ids"]) == (reply["prompt_token_ids"], [ids])


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_with_several_choices_and_an_echo(bare, stream):
    body = {"prompt": ["Once upon a", "One"], "n": 2, "max_tokens": 2, "stream": stream}
    _, call = called(bare, "completions", **body)
    assert call["notes"] == []
    assert [len(choice["prompt_token_ids"]) for choice in call["choices"]] == [3, 3, 1, 1]
    body = {"prompt": "Once upon a", "echo": True, "logprobs": 1, "max_tokens": 2, "stream": stream}
    assert_whole(called(bare, "completions", **body)[1])


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_a_tool_call_come_back_parsed(gateway, stream):
    forced = forcing(f"<think>{THOUGHT}</think>{TOOL_CALL}")
    forced["chat_template_kwargs"] = {"enable_thinking": False}  # or the grammar waits for its end
    body = {"messages": QUESTION, "tools": [READ], "max_tokens": 100, "n": 2, "stream": stream}
    _, call = called(gateway, **body, **forced)
    assert_whole(call, 2)
    assert call["notes"] == ["forced_tokens"]
    for choice in call["choices"]:
        (tool_call,) = choice["tool_calls"]
        assert json.loads(tool_call["function"]["arguments"]) == ARGUMENTS
        assert (choice["reasoning"], choice["finish_reason"]) == (THOUGHT, "tool_calls")
        assert choice["cut_by"] is None


def test_the_other_apis_sdks_read_streamed_reasoning_and_a_tool_call(gateway):
    extra = forcing(f"<think>{THOUGHT}</think>{TOOL_CALL}")
    extra["chat_template_kwargs"] = {"enable_thinking": False}
    function = READ["function"]
    tool = {"name": function["name"], "input_schema": function["parameters"]}
    client = anthropic.Anthropic(base_url=gateway.url, api_key="EMPTY", max_retries=0)
    body = {"model": MODEL, "messages": QUESTION, "max_tokens": 100, "tools": [tool]}
    with client.messages.stream(**body, extra_body=extra) as stream:
        message = stream.get_final_message()
    thinking, use = message.content
    assert (thinking.thinking, use.input, message.stop_reason) == (THOUGHT, ARGUMENTS, "tool_use")

    body = {"model": MODEL, "input": QUESTION, "tools": [{"type": "function", **function}]}
    with gateway.sdk().responses.stream(**body, extra_body=extra) as stream:
        reasoning, call = stream.get_final_response().output
    assert (reasoning.type, json.loads(call.arguments)) == ("reasoning", ARGUMENTS)


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_is_no_sample(gateway, sglang_url, stream):
    body = {"messages": QUESTION, "max_tokens": 450, "ignore_eos": True, "stream": stream}

    with ThreadPoolExecutor() as pool:
        running = pool.submit(called, gateway, **body)
        wait_for(lambda: is_generating(sglang_url), 300)
        control(sglang_url, "abort_request", abort_all=True)
        response, call = running.result()
    assert (call["drop_reason"], call["placeholder"]) == ("aborted", False)
    (fragment,) = call["choices"]
    assert 0 < len(fragment["token_ids"]) < 450
    if stream:
        assert "aborted" in events(response)[-2]["error"]["message"]
    else:
        assert response.status_code == 503


def test_a_suspended_reply_has_the_trainers_versions_on_sglangs_ranges(gateway, sglang_url):
    def steer(route, **body):
        gateway.post(f"/rollfit/{route}", json=body).raise_for_status()

    steer("resume", weight_version=1)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(called, gateway, messages=QUESTION, max_tokens=100, ignore_eos=True)
        wait_for(lambda: is_generating(sglang_url), 300)
        steer("pause", timeout=0)
        control(sglang_url, "pause_generation", mode="retract")
        control(sglang_url, "update_weight_version", new_version="next", abort_all_requests=False)
        control(sglang_url, "continue_generation")
        steer("resume", weight_version=2)
        response, call = running.result()
    old, new = response.json()["metadata"]["weight_versions"]
    assert (new["version"], new["end"]) == ("next", 100)
    assert call["choices"][0]["segments"] == [
        {"tokens": old["end"], "weight_version": 1},
        {"tokens": 100 - old["end"], "weight_version": 2},
    ]
