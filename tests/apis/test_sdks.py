"""The openai and anthropic SDKs through `rollfit serve`, with strict validation switched on."""

import json
import uuid

import anthropic
import openai
import pytest

from tests.apis import conversation
from tests.support import servers
from tests.support.servers import MODEL, fetch

pytestmark = pytest.mark.slow

KEY = "agent-key"
WINDOW = 256
HI = [{"role": "user", "content": "Hello!"}]
TOO_LONG = "word " * WINDOW
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


class Rollout:
    """Both SDKs, pointed at one new rollout. A streamed call gives what its events add up to."""

    def __init__(self, gateway):
        self.gateway, self.id = gateway, uuid.uuid4().hex
        url = f"{gateway.url}/rollouts/{self.id}"
        options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=url, **options)

    def response(self, stream, **fields):
        fields = {"model": MODEL, "temperature": 0, **fields}
        if not stream:
            return self.openai.responses.create(**fields)
        with self.openai.responses.stream(**fields) as events:
            return list(events)[-1].response

    def message(self, stream, **fields):
        fields = {"model": MODEL, "max_tokens": 48, "extra_body": {"temperature": 0}, **fields}
        if not stream:
            return self.anthropic.messages.create(**fields)
        with self.anthropic.messages.stream(**fields) as events:
            (delta,) = (event for event in events if event.type == "message_delta")
            return events.get_final_message().model_copy(update=delta.model_extra)

    def calls(self):
        return fetch(f"{self.gateway.url}/rollfit/calls?rollout_id={self.id}")["calls"]


def start(upstream, folders, *flags):
    store = folders.mktemp("store") / "calls.db"
    return servers.rollfit(upstream, store, "--max-model-len", WINDOW, "--api-key", KEY, *flags)


@pytest.fixture(scope="module")
def gateway(vllm_url, tmp_path_factory):
    with start(vllm_url, tmp_path_factory) as server:
        yield server


@pytest.fixture
def rollout(gateway):
    return Rollout(gateway)


@pytest.fixture(scope="module")
def direct(vllm_url):
    """What vLLM itself gives for HI."""
    body = {"model": MODEL, "messages": HI, "max_tokens": 4, "temperature": 0}
    return fetch(f"{vllm_url}/v1/chat/completions", {**body, "return_token_ids": True}, timeout=600)


def check_ids(reply, rollout, direct, api, stream):
    (call,) = rollout.calls()
    (choice,) = call["choices"]
    assert (call["api"], call["stream"], call["outcome"]) == (api, stream, "passed")
    assert call["response_id"] == "chatcmpl-" + reply.id.partition("_")[2]
    assert call["prompt_token_ids"] == reply.prompt_token_ids == direct["prompt_token_ids"]
    assert choice["token_ids"] == reply.token_ids == direct["choices"][0]["token_ids"]
    assert choice["logprobs"] == pytest.approx(reply.logprobs)
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (call["prompt_tokens"], 4)


@both_ways
def test_a_response_and_its_record_hold_the_servers_ids(rollout, direct, stream):
    include = ["message.output_text.logprobs"]
    reply = rollout.response(stream, input=HI, max_output_tokens=4, include=include, top_logprobs=2)
    check_ids(reply, rollout, direct, "responses", stream)
    assert reply.output_text == direct["choices"][0]["message"]["content"]
    assert reply.incomplete_details.reason == "max_output_tokens"
    assert [len(entry.top_logprobs) for entry in reply.output[0].content[0].logprobs] == [2] * 4


@both_ways
def test_a_message_and_its_record_hold_the_servers_ids(rollout, direct, stream):
    reply = rollout.message(stream, messages=HI, max_tokens=4)
    check_ids(reply, rollout, direct, "messages", stream)
    assert reply.content[0].text == direct["choices"][0]["message"]["content"]
    assert reply.stop_reason == "max_tokens"


def test_one_conversation_gives_the_same_prompt_ids_through_all_three_apis(rollout):
    rollout.openai.chat.completions.create(model=MODEL, **conversation.CHAT)
    rollout.response(False, **conversation.RESPONSES)
    rollout.message(False, **conversation.MESSAGES)
    chat, responses, messages = rollout.calls()
    assert [call["outcome"] for call in (chat, responses, messages)] == ["passed"] * 3
    assert chat["prompt_token_ids"] == responses["prompt_token_ids"] == messages["prompt_token_ids"]
    unlimited = {key: value for key, value in conversation.MESSAGES.items() if key != "max_tokens"}
    count = rollout.anthropic.messages.count_tokens(model=MODEL, **unlimited)
    assert count.input_tokens == len(chat["prompt_token_ids"])


def test_count_tokens_counts_past_the_window_and_records_nothing(rollout, vllm_url):
    messages = [{"role": "user", "content": TOO_LONG}]
    count = rollout.anthropic.beta.messages.count_tokens(model=MODEL, messages=messages)
    expected = fetch(f"{vllm_url}/tokenize", {"model": MODEL, "messages": messages})["count"]
    assert count.input_tokens == expected > WINDOW
    assert rollout.calls() == []


@both_ways
def test_a_real_function_call(rollout, stream):
    tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": True}]
    choice = {"type": "function", "name": "weather"}
    fields = {"tools": tools, "tool_choice": choice, "max_output_tokens": 48}
    reply = rollout.response(stream, input=HI, **fields)
    (call,) = (item for item in reply.output if item.type == "function_call")
    assert (reply.status, call.name) == ("completed", "weather")
    assert json.loads(call.arguments) == {"city": "Oslo"}


@both_ways
def test_a_real_tool_use(rollout, stream):
    tools = [{"name": "weather", "input_schema": CITY, "strict": True}]
    choice = {"type": "tool", "name": "weather"}
    reply = rollout.message(stream, messages=HI, tools=tools, tool_choice=choice)
    (call,) = (block for block in reply.content if block.type == "tool_use")
    assert (reply.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})


def test_structured_output(rollout):
    spec = {"type": "json_schema", "schema": CITY}
    text = {"format": {**spec, "name": "city"}}
    response = rollout.response(False, input=HI, text=text, max_output_tokens=48)
    message = rollout.message(False, messages=HI, output_config={"format": spec})
    assert json.loads(response.output_text) == {"city": "Oslo"}
    assert json.loads(message.content[0].text) == {"city": "Oslo"}


@both_ways
def test_a_prefill_is_continued_up_to_a_stop_sequence(rollout, stream):
    messages = [*HI, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    reply = rollout.message(stream, messages=messages, stop_sequences=[","])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ",")
    assert reply.content[0].text == " 5"


@both_ways
def test_placeholders(rollout, stream):
    response = rollout.response(stream, instructions=TOO_LONG, input=HI)
    message = rollout.message(stream, system=TOO_LONG, messages=HI)
    assert response.id.startswith("resp_drop-") and message.id.startswith("msg_drop-")
    assert response.output_text == message.content[0].text != ""
    for reply, call in zip((response, message), rollout.calls(), strict=True):
        assert reply.rollfit["drop_reason"] == call["drop_reason"] == "prompt_too_long"
        assert len(reply.token_ids) == len(reply.logprobs) > 0


@both_ways
def test_what_cannot_be_honoured_is_a_400_and_no_placeholder(rollout, stream):
    with pytest.raises(openai.BadRequestError, match="send the whole history") as caught:
        rollout.response(stream, input=HI, previous_response_id="resp_1")
    assert caught.value.param == "previous_response_id"
    hosted = [{"type": "web_search_20250305", "name": "web_search"}]
    with pytest.raises(anthropic.BadRequestError, match="run it in your agent") as caught:
        rollout.message(stream, messages=HI, tools=hosted, tool_choice={"type": "any"})
    assert caught.value.body["type"] == "error"


def test_other_errors_come_in_each_apis_envelope(rollout):
    with pytest.raises(anthropic.NotFoundError) as missing:
        rollout.message(False, messages=HI, model="other")
    assert missing.value.body["error"]["type"] == "not_found_error"
    rollout.anthropic.api_key = rollout.openai.api_key = "wrong"
    with pytest.raises(anthropic.AuthenticationError) as refused:
        rollout.message(False, messages=HI)
    assert refused.value.body["type"] == "error"
    with pytest.raises(openai.AuthenticationError) as refused:
        rollout.response(False, input=HI)
    assert refused.value.type == "authentication_error"
