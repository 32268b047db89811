"""Real vLLM and the real OpenAI SDK, and the fake upstream against them."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from rollfit.engines.openai import parse_error
from tests.support.clients import CHAT, Agent, events, padded
from tests.support.servers import MODEL, WINDOW, fetch, wait_for
from tests.support.words import assistant, system, tool, tool_loop, user, w

PATH = {"type": "object", "properties": {"path": {"enum": ["a.py"]}}, "required": ["path"]}
PATH |= {"additionalProperties": False}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "read", "description": w(50), "parameters": PATH, "strict": True},
    }
]
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 6}


def test_the_reported_overflow_at_its_real_size(serve, vllm_url):
    request = {"model": MODEL, "messages": padded(6347), "max_tokens": 512, "stop": [" "]}
    assert fetch(f"{vllm_url}/tokenize", request)["count"] == 6347
    with Agent(vllm_url) as direct, pytest.raises(openai.BadRequestError, match="length is 4608"):
        direct.sdk().chat.completions.create(**request)

    agent = serve(vllm_url)
    reply = agent.sdk().chat.completions.create(**request)
    call = agent.call()
    assert (call["outcome"], call["window"], call["max_tokens"]) == ("truncated", WINDOW, 512)
    assert (call["prompt_tokens_original"], call["counted_by"]) == (6347, "local")
    assert call["prompt_token_ids"] == reply.prompt_token_ids
    assert call["choices"][0]["token_ids"] == reply.choices[0].token_ids
    assert agent.metric("rollfit_count_mismatches_total") == 0

    reply = serve(vllm_url, truncate="off").sdk().chat.completions.create(**request)
    assert reply.rollfit["drop_reason"] == "prompt_too_long"


def test_the_agent_gets_what_vllm_itself_would_give_plain_or_streamed(serve, vllm_url):
    agent, request = serve(vllm_url), {"messages": [user("Count: 1, 2,")], **GREEDY}
    (direct,) = fetch(vllm_url + CHAT, request | {"return_token_ids": True})["choices"]
    sdk = agent.sdk()
    assert [model.id for model in sdk.models.list()] == [MODEL]
    plain = sdk.chat.completions.create(**request).choices[0].message.content
    streamed = "".join(
        chunk.choices[0].delta.content or ""
        for chunk in sdk.chat.completions.create(**request, stream=True)
    )
    assert plain == streamed == direct["message"]["content"]
    first, second = (call["choices"][0] for call in agent.calls())
    assert first["token_ids"] == second["token_ids"] == direct["token_ids"]
    assert first["logprobs"] == pytest.approx(second["logprobs"], abs=1e-3)
    assert (first["text"], second["text"], first["cut_by"]) == (plain, plain, "request")


@pytest.mark.parametrize("stream", [False, True])
def test_every_shape_is_counted_exactly_and_recorded_whole(serve, vllm_url, stream):
    agent = serve(vllm_url, max_model_len=256)
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "a  42"}]
    long_call = assistant(None, "a", arguments=json.dumps({"path": w(80)}))
    forced = {"type": "function", "function": {"name": "read"}}
    requests = [
        (CHAT, {"messages": [user("Read."), long_call, tool("a", "ok")], "tools": TOOLS}),
        (CHAT, {"messages": [system(parts), user(parts)], "n": 2, "temperature": 1}),
        (
            CHAT,
            {"messages": tool_loop(10), "tools": TOOLS, "tool_choice": forced, "max_tokens": 80},
        ),
        ("/v1/completions", {"prompt": "Once upon", "echo": True}),
        ("/v1/completions", {"prompt": ["Once upon", w(400)]}),
        ("/v1/completions", {"prompt": [[5, 6, 7], [8, 9]], "n": 2, "temperature": 1}),
    ]
    for path, request in requests:
        response = agent.post(path, json=GREEDY | request | {"stream": stream})
        chunks = events(response)[:-1] if stream else [response.json()]
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        call = agent.calls()[-1]
        # The tool is strict, and a reply that is cut at its limit may be within a call of it.
        assert call["notes"] == (["forced_tokens"] if "tools" in request else []), request
        assert (call["is_drop"], call["counted_by"]) == (False, "local"), request
        assert call["prompt_tokens"] == int(response.headers["x-rollfit-prompt-tokens"])
        assert {c["index"] for c in call["choices"]} == {c["index"] for c in choices}
        for recorded in call["choices"]:
            mine = [c.get("token_ids") or [] for c in choices if c["index"] == recorded["index"]]
            assert recorded["token_ids"] == [token for ids in mine for token in ids]
            assert len(recorded["logprobs"]) == len(recorded["token_ids"])
    assert agent.calls()[2]["choices"][0]["tool_calls"][0]["function"]["name"] == "read"


@pytest.mark.parametrize("stream", [False, True])
def test_real_refusals_become_placeholders(serve, vllm_url, stream):
    agent = serve(vllm_url)
    agent.chat(temperature=-1, stream=stream)
    agent.post("/v1/completions", json={"prompt": [9_999_999], "stream": stream})
    assert agent.chat(model="nope", stream=stream).status_code == 404
    calls = agent.calls()
    assert [call["placeholder"] for call in calls] == [True, True, False]
    causes = ("temperature", "out of vocabulary", "does not exist")
    assert all(cause in call["message"] for cause, call in zip(causes, calls, strict=True))


def test_the_server_counts_when_the_tokenizer_cannot_be_loaded(serve, vllm_url, tmp_path):
    agent = serve(vllm_url, tokenizer=str(tmp_path), max_model_len=256)
    agent.chat(tool_loop(10), **GREEDY)
    call = agent.call()
    assert (call["outcome"], call["counted_by"], call["notes"]) == ("truncated", "server", [])


def test_a_pause_under_load_records_no_aborted_reply_as_a_sample(serve, vllm_url):
    agent, pool = serve(vllm_url), ThreadPoolExecutor(8)
    long = functools.partial(agent.chat, max_tokens=100, ignore_eos=True)
    running = [pool.submit(long, rollout=f"r{n}", stream=n >= 4) for n in range(6)]

    def generating():
        lines = fetch(f"{vllm_url}/metrics").splitlines()
        return any(
            line.startswith("vllm:num_requests_running") and line.endswith(" 6.0") for line in lines
        )

    wait_for(generating, 120)
    agent.post("/rollfit/pause", json={"timeout": 0})
    try:
        fetch(f"{vllm_url}/pause?mode=abort", {})
        assert agent.post("/rollfit/pause").json()["drained"]
        running.append(pool.submit(long, rollout="r6"))
    finally:
        fetch(f"{vllm_url}/resume", {})
    agent.post("/rollfit/resume", json={"weight_version": 2})
    responses = [call.result() for call in running]
    calls = {call["rollout_id"]: call for call in agent.calls(7)}
    for number, response in enumerate(responses):
        call = calls[f"r{number}"]
        if call["is_drop"]:  # a stream that had begun cannot be run again
            assert (call["stream"], call["drop_reason"]) == (True, "aborted")
            assert "error" in events(response)[-2]
        else:
            (choice,) = call["choices"]
            assert (choice["finish_reason"], len(choice["token_ids"])) == ("length", 100)
            assert call["weight_version"] == 2
    assert all(calls[f"r{number}"]["notes"] == ["rerun"] for number in range(4))


def shape(value):
    """The type at each path, with list positions ignored and nulls left out."""
    if isinstance(value, dict):
        return {(key, *path) for key, item in value.items() for path in shape(item)}
    if isinstance(value, list):
        return {path for item in value for path in shape(item)}
    return set() if value is None else {(type(value).__name__,)}


@pytest.mark.parametrize("stream", [False, True])
def test_the_fake_answers_as_the_real_one_does(fake, vllm_url, stream):
    fake.configure(max_model_len=WINDOW, version="0.32.0")
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    common = {**GREEDY, "max_tokens": 2, "return_token_ids": True, **options}
    for path, request in [
        (CHAT, {"messages": tool_loop(1), "logprobs": True}),
        ("/v1/completions", {"prompt": "Once upon", "logprobs": 0}),
    ]:
        replies = [
            httpx.post(u + path, json=common | request, timeout=300) for u in (fake.url, vllm_url)
        ]
        ours, real = ([*events(r)[:-1]] if stream else [r.json()] for r in replies)
        assert shape(ours) - {("fake_extra", "bool")} <= shape(real)
        assert ours[-1]["usage"].items() <= real[-1]["usage"].items()
        holders = [first if path == CHAT else first["choices"][0] for first in (ours[0], real[0])]
        assert holders[0]["prompt_token_ids"] == holders[1]["prompt_token_ids"]
    for request in [
        {"messages": padded(WINDOW)},
        {"messages": padded(WINDOW + 1)},
        {"messages": padded(40), "max_tokens": WINDOW + 1},
        {"messages": padded(40), "max_tokens": 0},
        {"messages": padded(40), "model": "nope"},
    ]:
        replies = [httpx.post(url + CHAT, json=common | request) for url in (fake.url, vllm_url)]
        ours, real = (parse_error(reply.status_code, reply.content) for reply in replies)
        assert (ours.status, ours.message[:30]) == (real.status, real.message[:30])
