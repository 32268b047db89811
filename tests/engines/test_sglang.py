"""SGLang's side of the seam, with no server. tests/peers/sglang has the real one."""

import asyncio
import json

import pytest
from msgspec import Raw

from rollfit import engines
from rollfit.core.reply import Generation, Reply, ToolCall, gather
from rollfit.core.request import ModelRequest
from rollfit.engines.base import Card
from rollfit.engines.sglang.conversation import messages_for_template, tools_for_template
from rollfit.engines.sglang.engine import Sglang
from rollfit.engines.sglang.rules import rules_for
from rollfit.engines.vllm.engine import Vllm
from rollfit.fitting.budget import Budget

MESSAGES = [{"role": "user", "content": "Hi."}]
HEAD = {"id": "a1", "created": 1, "model": "m"}
USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "reasoning_tokens": 1}
LOGPROBS = {"content": [{"token": "a", "logprob": -1.0}, {"token": "", "logprob": -2.0}]}


def sglang(version="1.0.1", **info):
    async def get(path):
        assert path == "/server_info"
        return json.dumps({"version": version, "tool_call_parser": "qwen", **info}).encode()

    return asyncio.run(Sglang.discover({}, get))


def chat(**fields):
    return ModelRequest("chat", {"messages": MESSAGES, **fields})


def sent(engine, request):
    return json.loads(engine.encode(request, "/v1", {}, "call").data)


def read(engine, request, *events):
    """What the agent would get, and its sum."""
    reshape = engine.reshaper(request)
    given = [event if isinstance(event, bytes) else json.dumps(event).encode() for event in events]
    ready = [data for event in given for data in reshape([event]) if data != b"[DONE]"]
    reply = gather(map(engine.decode, ready), request.choices)
    return [json.loads(data) for data in ready], reply


def plain(**choice):
    message = {"role": "assistant", "content": "a"}
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": "stop",
        "logprobs": LOGPROBS,
    } | choice
    return HEAD | {"object": "chat.completion", "choices": [choice], "usage": USAGE}


def event(index=0, finish_reason=None, **delta):
    return HEAD | {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]}


def test_its_list_of_models_gives_it_away_unless_the_user_chose():
    def listing(owner):
        return json.dumps({"data": [{"id": "m", "owned_by": owner}]}).encode()

    assert engines.kind_of(listing("sglang")) is Sglang
    assert engines.kind_of(listing("vllm")) is engines.kind_of(b"<html>") is Vllm
    assert engines.kind_of(listing("router"), "sglang") is Sglang
    assert engines.kind_of(listing("sglang"), "vllm") is Vllm


EAGLE = {
    "speculative_algorithm": "EAGLE3",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}


@pytest.mark.parametrize(
    ("version", "info", "window", "longest"),
    [
        ("1.0.1", {"max_req_input_len": 506}, 512, 506),
        ("1.0.1", {"max_req_input_len": 506, "max_total_num_tokens": 4096}, 512, 506),
        ("1.0.1", {"max_req_input_len": 394, "max_total_num_tokens": 400}, 397, 394),
        ("1.0.1", {"max_req_input_len": 502, **EAGLE}, 508, 502),
        ("0.5.23", {"max_req_input_len": 506}, 512, 505),
        ("0.5.23", {"max_req_input_len": 506, **EAGLE}, 508, 501),
        (None, {}, 512, 506),
    ],
)
def test_its_limits(version, info, window, longest):
    card = sglang(version, **info).completed(Card(window=512))
    assert (card.window, card.longest_prompt) == (window, longest)
    budget = Budget(card.window, 64, longest_prompt=card.longest_prompt)
    assert (budget.prompt_limit(1), budget.high_mark) == (longest, window - 64)


@pytest.mark.parametrize(
    ("version", "info", "phrases"),
    [
        ("1.0.1", {}, []),
        ("0.0.0.dev0", {}, []),
        ("0.5.12.post1", {}, ["no call to it can be trained on"]),
        ("0.5.16", {}, ["only chats can be trained on", "streams no token ids"]),
        ("0.5.19", {}, ["streams no token ids"]),
        ("0.5.20", {"tool_call_parser": None}, ["lack some logprobs"]),
        ("1.0.1", {"tool_call_parser": None, "reasoning_parser": "qwen3"}, ["as plain text."]),
        (None, {}, ["/server_info does not answer"]),
    ],
)
def test_what_each_server_cannot_do_is_said(version, info, phrases):
    found = sglang(version, **info).shortcomings()
    for shortcoming, phrase in zip(found, phrases, strict=True):
        assert phrase in shortcoming.message


def test_a_stream_is_never_asked_for_ids_in_the_way_that_it_refuses():
    body = sent(sglang(), chat(stream=True, return_token_ids=True, return_prompt_token_ids=True))
    assert body["stream"] and body["return_input_ids_in_sglext"] and body["logprobs"]
    assert not body["return_token_ids"] and not body["return_prompt_token_ids"]


def test_a_top_k_of_0_and_a_prompt_of_ids_are_sent_in_its_words():
    engine = sglang()
    body = engine.with_prompt_ids(chat(top_k=0).body, Raw(b"[1,2]"))
    body = sent(engine, ModelRequest("chat", body))
    assert (body["top_k"], body["input_ids"], body["messages"]) == (-1, [1, 2], MESSAGES)
    assert not engine.takes_prompt_ids(body)
    assert engine.lacks_token_in() is None
    assert "0.5.13" in sglang("0.5.12").lacks_token_in()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("version", "asks", "ids"),
    [
        (
            "0.5.13",
            "return_meta_info",
            {"meta_info": {"output_token_logprobs": [[-1, 7, "a"]] * 2}},
        ),
        ("0.5.17", "return_token_ids", {"token_ids": [7, 7]}),
        ("0.5.19", "return_token_ids", {"response_token_ids": [7, 7]}),
    ],
)
def test_older_releases_give_their_ids_in_a_plain_reply(version, asks, ids, stream):
    engine, request = sglang(version), chat(stream=stream)
    body = sent(engine, request)
    assert body[asks] and not body["stream"]
    shown, reply = read(engine, request, plain(prompt_token_ids=[1, 2, 3], **ids))
    (generation,) = reply.generations
    assert (json.loads(reply.prompt_ids), generation.token_ids) == ([1, 2, 3], [7, 7])
    assert generation.has_a_logprob_per_token and reply.is_finished
    assert (reply.usage.prompt_tokens, reply.usage.reasoning_tokens) == (3, 1)
    assert {each["object"] for each in shown} == {"chat.completion" + ".chunk" * stream}
    assert "meta_info" not in json.dumps(shown)


def test_two_calls_of_one_tool_stay_apart_in_a_stream_made_of_a_plain_reply():
    calls = [{"id": n, "index": 0, "function": {"name": "f", "arguments": "{}"}} for n in "xy"]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    shown, _ = read(sglang("0.5.19"), chat(stream=True), plain(message=message))
    assert [call["index"] for call in shown[1]["choices"][0]["delta"]["tool_calls"]] == [0, 1]


def test_each_choices_ids_join_its_finish_whatever_their_order():
    sglext = {"input_ids": [1, 2], "output_ids": [[7], [8, 9]], "routed_experts": "AAAA"}
    events = [event(0, content="a"), event(1, "length"), event(0, "stop")]
    events += [HEAD | {"choices": [], "sglext": sglext}, b"[DONE]"]
    shown, reply = read(sglang(), chat(stream=True, n=2), *events)
    assert [generation.token_ids for generation in reply.generations] == [[7], [8, 9]]
    assert reply.prompt_ids == b"[1, 2]"
    assert shown[-1]["sglext"] == {"routed_experts": "AAAA"}


def test_choices_open_in_order_and_once():
    events = [event(1, role="assistant"), event(1, content="b"), event(0, role="assistant")]
    shown, _ = read(sglang(), chat(stream=True, n=2), *events)
    assert shown == [events[2], events[0], events[1]]


def test_a_stream_whose_ids_never_come_finishes_only_if_it_ends_properly():
    events = [event(content="a"), event(0, "stop")]
    assert not read(sglang(), chat(stream=True), *events)[1].is_finished
    assert read(sglang(), chat(stream=True), *events, b"[DONE]")[1].is_finished


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "data",
    [b"", b"<html>", b"[]", b'{"choices": 1}', b'{"error": {}}', b'{"sglext": {"output_ids": 1}}'],
)
def test_what_is_no_reply_is_left_as_it_is(data, stream):
    assert sglang().reshaper(chat(stream=stream))([data]) == [data]


def test_the_end_that_it_gives_a_nan_is_no_sample():
    engine = sglang()
    for stop, reason in [("NaN happened", "bad_output"), (2, None)]:
        _, reply = read(engine, chat(), plain(response_token_ids=[7, 2], matched_stop=stop))
        assert getattr(engine.flaw(reply), "reason", None) == reason
    _, reply = read(engine, chat(), plain(response_token_ids=[7]))
    assert engine.flaw(reply).reason == "bad_output"


@pytest.mark.parametrize(
    ("status", "message", "reason"),
    [
        (400, "Input length (9 tokens) exceeds the maximum allowed length (8", "prompt_too_long"),
        (400, "The input (9 tokens) is longer than the model's context length", "prompt_too_long"),
        (400, "Multimodal prompt is too long after expanding", "prompt_too_long"),
        (200, "Requested token count exceeds the model's maximum", "prompt_too_long"),
        (400, "1 validation error: 'input': 'Requested token count exceeds'", "bad_request"),
        (400, "Not allowed. Start the server with --trust-request-chat-template", "misconfigured"),
        (503, "The request queue is full.", "upstream_error"),
    ],
)
def test_its_errors(status, message, reason):
    data = json.dumps({"object": "error", "message": message, "code": 400}).encode()
    assert sglang().decode(data) is None
    assert sglang().classify(chat(), status, data, None).reason == reason


def test_only_its_chats_take_the_models_defaults_and_a_flag_turns_that_off():
    assert sglang(sampling_defaults="model").applies_model_defaults("chat")
    assert not sglang(sampling_defaults="model").applies_model_defaults("completions")
    assert not sglang(sampling_defaults="openai").applies_model_defaults("chat")


def test_an_adapter_under_its_bases_name_is_still_called_as_an_adapter():
    cards = [{"id": "m", "root": "m", "max_model_len": 9}, {"id": "m", "root": "/a", "parent": "m"}]
    listed = Sglang.cards(json.dumps({"data": cards}).encode())
    assert listed == {"m": Card("m", 9, "m", called_as="m:m")}


def test_grammars_and_images_are_noticed():
    called = Reply([Generation(tool_calls=[ToolCall("1", "f", "{}")])])
    assert not sglang().forces_tokens({}, called)
    assert sglang().forces_tokens({"ebnf": "root ::= 'a'"}, Reply())
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]}
    assert sglang(tool_call_parser="glm47").forces_tokens(tools, Reply())
    assert not sglang(tool_call_parser="glm47").forces_tokens({}, Reply())
    assert sglang(tool_call_parser="inkling2").forces_tokens(tools, called)
    assert not sglang(tool_call_parser="inkling2").forces_tokens(tools, Reply())
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}
    assert not sglang().takes_prompt_ids({"messages": [image]})
    assert sglang().makes_own_prompt({"messages": [image | {"content": [{"type": "video_url"}]}]})
    assert not sglang().makes_own_prompt({"messages": [1, *MESSAGES]})


def test_reasoning_from_another_api_reaches_the_template_of_any_release():
    body = {"messages": [{"role": "assistant", "content": "a", "reasoning": "So."}, *MESSAGES]}
    for version in ("0.5.20", "1.0.1"):
        worded = sglang(version).in_own_words(body)
        given = messages_for_template(worded, rules_for(version), keeps_parts=False)
        assert given[0] == {"role": "assistant", "content": "a", "reasoning_content": "So."}


def test_older_releases_rewrite_a_tool():
    body = {"tools": [{"function": {"name": "f", "parameters": {"type": "dict"}}}]}

    def shown(version):
        return json.dumps(tools_for_template(body, rules_for(version))[0])

    assert shown("1.0.1") == (
        '{"type": "function", "function": '
        '{"name": "f", "parameters": {"type": "object"}, "description": null}}'
    )
    assert shown("0.5.12") == (
        '{"type": "function", "function": {"description": null, "name": "f", '
        '"parameters": {"type": "dict"}, "strict": false}, "defer_loading": null}'
    )
