"""Replies, events and errors, as the SDKs see them with their strict validation switched on."""

import anthropic
import httpx2
import openai
import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from rollfit.apis.messages import MESSAGES
from rollfit.apis.responses import RESPONSES
from rollfit.core.errors import HttpError, PromptTooLongError
from rollfit.core.reply import gather
from rollfit.core.wire import SseParser, dumps, loads
from rollfit.engines.vllm.engine import Vllm
from tests.apis import conversation
from tests.apis.conversation import OSLO, ZURICH, chat_call

VLLM = Vllm()
HEAD = {"id": "chatcmpl-abc", "created": 7, "model": "m"}
USAGE = {
    "prompt_tokens": 3,
    "completion_tokens": 2,
    "prompt_tokens_details": {"cached_tokens": 1},
    "completion_tokens_details": {"reasoning_tokens": 1},
}
TOKENS = [{"token": "a", "logprob": -0.5, "bytes": None}, {"token": "b", "logprob": -1.5}]
SAMPLED = {"token_ids": [8, 9], "logprobs": {"content": TOKENS}}
EXTRAS = {"prompt_token_ids": [1, 2, 3], "token_ids": [8, 9], "logprobs": [-0.5, -1.5]}
FULL = {
    "reasoning": "Ask twice.",
    "content": "On it\u2028\n",
    "tool_calls": [chat_call("a", OSLO), chat_call("b", ZURICH)],
}
DROP = {"is_drop": True, "drop_reason": "prompt_too_long", "message": "Too long."}
REQUEST = {RESPONSES: conversation.RESPONSES, MESSAGES: conversation.MESSAGES}
EVENT = {RESPONSES: TypeAdapter(ResponseStreamEvent), MESSAGES: TypeAdapter(RawMessageStreamEvent)}


def plain(api, message, ending=None, head=None, **request):
    choice = {"message": message, "finish_reason": "stop", **SAMPLED, **(ending or {})}
    body = {**HEAD, "prompt_token_ids": [1, 2, 3], "choices": [choice], "usage": USAGE}
    whole = gather([VLLM.decode(dumps({**body, **(head or {})}))])
    reply = api.plain({**REQUEST[api], **request}).end(whole)
    kind = Response if api is RESPONSES else anthropic.types.Message
    return kind.model_validate_json(reply, strict=True)


def deltas(message, size=3):
    """The message in fragments, with those of its calls interleaved."""
    for name in ("reasoning", "content"):
        text = message.get(name) or ""
        yield from ({name: text[at : at + size]} for at in range(0, len(text), size))
    calls = list(enumerate(message.get("tool_calls", [])))
    for index, call in calls:
        yield {"tool_calls": [{"index": index, "id": call["id"], "function": {"name": "weather"}}]}
    for at in range(0, 40, size):
        for index, call in calls:
            function = {"arguments": call["function"]["arguments"][at : at + size]}
            yield {"tool_calls": [{"index": index, "function": function}]}


def streamed(api, fragments, ending=None, head=None, error=None, **request):
    writer = api.stream({**REQUEST[api], **request})
    first = {"prompt_token_ids": [1, 2, 3], "choices": [{"delta": {"content": ""}}], **(head or {})}
    last = {"choices": [{"delta": {}, "finish_reason": "stop", **SAMPLED, **(ending or {})}]}
    chunks = [first, *({"choices": [{"delta": delta}]} for delta in fragments), last]
    chunks = [VLLM.decode(dumps({**HEAD, **chunk})) for chunk in chunks]
    data = b"".join(map(writer.chunk, chunks))
    if error:
        return data + writer.error(error)
    usage = VLLM.decode(dumps({**HEAD, "choices": [], "usage": USAGE}))
    return data + writer.chunk(usage) + writer.end(gather([*chunks, usage]))


def events(api, data):
    bodies = [body for body in SseParser().feed(data) if loads(body)["type"] != "ping"]
    return [EVENT[api].validate_json(body, strict=True) for body in bodies]


def sdk_stream(api, data):
    """The SDK's own stream helper and accumulator, reading `data`."""
    reply = httpx2.Response(200, content=data, headers={"content-type": "text/event-stream"})
    options = {
        "api_key": "k",
        "base_url": "http://127.0.0.1",
        "http_client": httpx2.Client(transport=httpx2.MockTransport(lambda _: reply)),
        "_strict_response_validation": True,
    }
    if api is RESPONSES:
        return openai.OpenAI(**options).responses.stream(model="m", input="Hi")
    return anthropic.Anthropic(**options).messages.stream(model="m", max_tokens=9, messages=[])


def test_response():
    response = plain(RESPONSES, FULL, metadata={"k": "v"})
    reasoning, _, *calls = response.output
    assert (response.id, response.status, response.model) == ("resp_abc", "completed", "m")
    assert (reasoning.content[0].text, response.output_text) == (FULL["reasoning"], FULL["content"])
    assert [(call.call_id, call.arguments) for call in calls] == [("a", OSLO), ("b", ZURICH)]
    assert len({item.id for item in response.output}) == 4
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (3, 2, 5)
    assert usage.input_tokens_details.cached_tokens == 1
    assert usage.output_tokens_details.reasoning_tokens == 1
    assert (response.metadata, response.tools[0].name) == ({"k": "v"}, "weather")
    assert response.model_extra == {**EXTRAS, "store": False}


def test_message():
    message = plain(MESSAGES, FULL)
    thinking, text, *calls = message.content
    assert (message.id, message.stop_reason, message.model) == ("msg_abc", "tool_use", "m")
    assert (thinking.thinking, text.text) == (FULL["reasoning"], FULL["content"])
    assert [(call.id, call.input["city"]) for call in calls] == [("a", "Oslo"), ("b", "Zürich")]
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (2, 1, 2)
    assert message.model_extra == EXTRAS


def test_a_reply_sent_back_as_history_is_the_message_that_the_model_wrote():
    items = [item.to_dict() for item in plain(RESPONSES, FULL).output]
    turn = {"role": "assistant", "content": plain(MESSAGES, FULL).to_dict()["content"]}
    expected = [{"role": "assistant", **FULL}]
    assert RESPONSES.read({"input": items}, ()).body["messages"] == expected
    assert MESSAGES.read({"messages": [turn]}, ()).body["messages"] == expected


@pytest.mark.parametrize("index", [None, 0])
def test_whole_calls_stay_apart_whatever_their_index(index):
    calls = [{**call, "index": index} for call in FULL["tool_calls"]]
    assert [block.id for block in plain(MESSAGES, {"tool_calls": calls}).content] == ["a", "b"]


def test_order_of_response_events():
    seen = events(RESPONSES, streamed(RESPONSES, deltas(FULL, size=99)))
    passage = "output_item.added content_part.added {0}.delta {0}.done content_part.done"
    call = "output_item.added function_call_arguments.delta function_call_arguments.done"
    items = [passage.format("reasoning_text"), passage.format("output_text"), call, call]
    order = f"created in_progress {' output_item.done '.join(items)} output_item.done completed"
    assert [event.type.removeprefix("response.") for event in seen] == order.split()
    assert [event.sequence_number for event in seen] == list(range(len(seen)))


def test_order_of_message_events():
    seen = events(MESSAGES, streamed(MESSAGES, deltas(FULL, size=99)))
    blocks = ["thinking_delta signature_delta", "text_delta", *["input_json_delta"] * 2]
    middle = " ".join(f"content_block_start {block} content_block_stop" for block in blocks)
    kinds = [e.delta.type if e.type == "content_block_delta" else e.type for e in seen]
    assert kinds == f"message_start {middle} message_delta message_stop".split()
    assert seen[0].message.usage.input_tokens == 3
    assert seen[-2].model_extra == EXTRAS


ARGUMENTS = st.sampled_from([OSLO, ZURICH, "", '{"city": "Os', "[1]", '{"a": NaN}', "{]"])
TURNS = st.fixed_dictionaries(
    {
        "reasoning": st.none() | st.text(max_size=8),
        "content": st.none() | st.text(max_size=8),
        "tool_calls": st.lists(ARGUMENTS, max_size=3).map(
            lambda each: [chat_call(f"c{index}", text) for index, text in enumerate(each)]
        ),
    }
)
ENDINGS = st.sampled_from([{}, {"finish_reason": "length"}, {"stop_reason": "END"}])


@settings(max_examples=40)
@given(TURNS, ENDINGS, st.integers(1, 9))
def test_a_response_stream_adds_up_to_the_plain_reply(turn, ending, size):
    expected = plain(RESPONSES, turn, ending)
    data = streamed(RESPONSES, deltas(turn, size), ending)
    seen = events(RESPONSES, data)
    assert seen[-1].response == expected
    assert [e.item for e in seen if e.type == "response.output_item.done"] == expected.output
    for index, item in enumerate(expected.output):
        pieces = [e.delta for e in seen if e.type.endswith(".delta") and e.output_index == index]
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(pieces) == whole
    with sdk_stream(RESPONSES, data) as stream:
        assert list(stream)[-1].response.output_text == expected.output_text


@settings(max_examples=40)
@given(TURNS, ENDINGS, st.integers(1, 9))
def test_a_message_stream_adds_up_to_the_plain_reply(turn, ending, size):
    expected = plain(MESSAGES, turn, ending).model_dump(exclude=set(EXTRAS), exclude_none=True)
    data = streamed(MESSAGES, deltas(turn, size), ending)
    assert events(MESSAGES, data)[-1].type == "message_stop"
    with sdk_stream(MESSAGES, data) as stream:
        assert stream.get_final_message().model_dump(exclude_none=True) == expected


def test_text_and_reasoning_may_alternate_in_a_stream():
    fragments = [{"content": "a"}, {"reasoning_content": "b", "content": "c"}]
    with sdk_stream(RESPONSES, streamed(RESPONSES, fragments)) as stream:
        assert [item.content[0].text for item in stream.get_final_response().output] == [*"abc"]
    with sdk_stream(MESSAGES, streamed(MESSAGES, fragments)) as stream:
        kinds = [block.type for block in stream.get_final_message().content]
    assert kinds == ["text", "thinking", "text"]


def test_a_reply_at_its_limit_says_so():
    turn = {"content": "a", "tool_calls": [chat_call("a", '{"ci')]}
    response = plain(RESPONSES, turn, {"finish_reason": "length"})
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in response.output] == ["completed", "incomplete"]
    message = plain(MESSAGES, turn, {"finish_reason": "length"})
    assert message.stop_reason == "max_tokens"
    assert (message.content[1].input, message.content[1].invalid_input) == ({}, '{"ci')


@pytest.mark.parametrize(
    ("stop", "expected"), [("END", ("stop_sequence", "END")), (2, ("end_turn", None))]
)
def test_only_a_stop_string_is_a_stop_sequence(stop, expected):
    message = plain(MESSAGES, {"content": "a"}, {"stop_reason": stop})
    assert (message.stop_reason, message.stop_sequence) == expected


def test_a_placeholder_keeps_its_marks():
    turn, ending = {"content": "Stop."}, {"finish_reason": "length"}
    head = {"id": "chatcmpl-drop-1", "rollfit": DROP}
    with sdk_stream(RESPONSES, streamed(RESPONSES, [turn], ending, head)) as stream:
        for response in (stream.get_final_response(), plain(RESPONSES, turn, ending, head)):
            assert (response.id, response.status) == ("resp_drop-1", "completed")
            assert response.rollfit == DROP
    with sdk_stream(MESSAGES, streamed(MESSAGES, [turn], ending, head)) as stream:
        for message in (stream.get_final_message(), plain(MESSAGES, turn, ending, head)):
            assert (message.id, message.stop_reason) == ("msg_drop-1", "max_tokens")
            assert message.rollfit == DROP


def test_logprobs_are_in_the_text_part_only_on_request():
    turn, include = {"content": "ab"}, ["message.output_text.logprobs"]
    assert plain(RESPONSES, turn).output[0].content[0].logprobs == []
    (part,) = plain(RESPONSES, turn, include=include).output[0].content
    assert plain(RESPONSES, turn, top_logprobs=1).output[0].content == [part]
    assert [(entry.token, entry.logprob) for entry in part.logprobs] == [("a", -0.5), ("b", -1.5)]
    seen = events(RESPONSES, streamed(RESPONSES, [], {"delta": turn}, include=include))
    (delta,) = (event for event in seen if event.type == "response.output_text.delta")
    assert [entry.token for entry in delta.logprobs] == ["a", "b"]


@pytest.mark.parametrize(
    ("api", "raised"), [(RESPONSES, openai.APIError), (MESSAGES, anthropic.APIStatusError)]
)
def test_a_broken_stream_raises_in_the_sdk_and_offers_no_tool_call(api, raised):
    data = streamed(api, deltas(FULL), error=HttpError(503, "Upstream aborted."))
    with pytest.raises(raised, match="Upstream aborted"), sdk_stream(api, data) as stream:
        list(stream)
    assert b"Oslo" not in data


def test_a_response_stream_that_breaks_at_once_is_well_formed():
    seen = events(RESPONSES, RESPONSES.stream({}).error(HttpError(502, "Gone.")))
    kinds = ["response.created", "response.in_progress", "error", "response.failed"]
    assert [event.type for event in seen] == kinds
    assert [event.sequence_number for event in seen] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (400, "invalid_request_error"),
        (401, "authentication_error"),
        (404, "not_found_error"),
        (429, "rate_limit_error"),
        (502, "api_error"),
        (503, "overloaded_error"),
        (504, "timeout_error"),
    ],
)
def test_anthropics_error_envelope(status, kind):
    body = ErrorResponse.model_validate_json(MESSAGES.error(HttpError(status, "No.")), strict=True)
    assert (body.error.type, body.error.message) == (kind, "No.")


def test_overflow_in_each_apis_own_words():
    text = "Please reduce the length of the messages."
    error = PromptTooLongError(text, tokens=90, limit=64)
    body = loads(RESPONSES.error(error))["error"]
    assert (body["code"], body["param"], body["message"]) == (
        "context_length_exceeded",
        "input",
        text,
    )
    message = loads(MESSAGES.error(error))["error"]["message"]
    assert message == f"prompt is too long: 90 tokens > 64 maximum. {text}"
    unsized = PromptTooLongError(text, tokens=None, limit=None)
    assert loads(MESSAGES.error(unsized))["error"]["message"] == f"prompt is too long. {text}"


def test_a_streamed_response_ends_with_the_tokens_of_all_its_chunks():
    first = {"choices": [{"delta": {"content": "ab"}, **SAMPLED}]}
    data = streamed(RESPONSES, [], head=first, include=["message.output_text.logprobs"])
    (part,) = events(RESPONSES, data)[-1].response.output[0].content
    assert [entry.token for entry in part.logprobs] == ["a", "b", "a", "b"]
