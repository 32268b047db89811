"""Token-in on real vLLM: with real sampling, with parsed calls, and the fake against it."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import numpy as np
import pytest

from rollfit.core.request import ModelRequest
from rollfit.engines.vllm.engine import Vllm
from rollfit.training import BatchOptions, Client
from tests.support.clients import CHAT, events
from tests.support.tiny_model import WINDOW
from tests.support.words import system, tool, user

ROLLOUTS, TURNS = 40, 6
END = 2
EXACT = 1e-4
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1}
# Random weights would never end a turn. This gives the end token about one chance in eight.
BIAS = {END: 10}
OPTIONS = BatchOptions(max_prompt_tokens=512, max_response_tokens=512, other_sampling="keep")


def take_turn(gateway, rollout, messages, number, **fields):
    """On each API in turn, plain or streamed. Gives the reply's text, as its agent reads it."""
    api = ("chat/completions", "responses", "messages")[number % 3]
    stream = number % 2 == 1
    body = {
        "chat/completions": {"messages": messages, "max_tokens": 8},
        "responses": {"input": messages, "max_output_tokens": 8},
        "messages": {"messages": messages, "max_tokens": 8},
    }[api]
    body |= {"stream": stream, **fields}
    reply = gateway.post(f"/rollouts/{rollout}/v1/{api}", json=body).raise_for_status()
    if api == "chat/completions" and stream:
        return "".join(
            each["choices"][0]["delta"].get("content") or "" for each in events(reply)[:-1]
        )
    if api == "chat/completions":
        return reply.json()["choices"][0]["message"]["content"]
    if api == "responses":
        output = (events(reply)[-1]["response"] if stream else reply.json())["output"]
        return "".join(part["text"] for item in output for part in item["content"])
    if stream:
        return "".join(each.get("delta", {}).get("text", "") for each in events(reply))
    return "".join(block["text"] for block in reply.json()["content"])


def play(gateway, tiny):
    def rollout(number):
        messages = [user(f"Open lock {number}.")]
        for turn in range(TURNS):
            fields = {"model": tiny.name, "seed": number * TURNS + turn, "logit_bias": BIAS}
            text = take_turn(gateway, number, messages, number, **fields, **NEUTRAL)
            messages += [{"role": "assistant", "content": text}, user(f"Try key {turn}.")]
        gateway.finish(number, reward=number % 2, group_id="g", step=0).raise_for_status()

    with ThreadPoolExecutor(ROLLOUTS) as pool:
        list(pool.map(rollout, range(ROLLOUTS)))
    with Client(gateway.url) as client:
        return list(client.samples(0, OPTIONS))


def follow_ups(gateway):
    """How each reply that was followed had ended, and whether the next prompt extends it."""
    found = Counter()
    for rollout in gateway.rollouts(step=0):
        for before, call in pairwise(rollout["calls"]):
            (choice,) = before["choices"]
            ending = "end token alone" if choice["token_ids"] == [END] else choice["finish_reason"]
            start = before["prompt_token_ids"] + choice["token_ids"]
            found[ending, call["prompt_token_ids"][: len(start)] == start] += 1
    return found


def test_200_turns_have_no_break_and_the_merged_rows_have_the_models_own_logprobs(serve, tiny):
    weights = tiny.weights(seed=1)
    tiny.load(weights)
    gateways = {flag: serve(tiny.url, token_in=flag) for flag in (True, False)}
    for gateway in gateways.values():
        gateway.post("/rollfit/pause").raise_for_status()
        gateway.post("/rollfit/resume", json={"weight_version": 1}).raise_for_status()  # a new salt

    samples = play(gateways[True], tiny)
    found = follow_ups(gateways[True])
    assert found.total() == 200
    assert found.keys() == {("stop", True), ("length", True), ("end token alone", True)}
    assert len(samples) == ROLLOUTS
    worst = 0
    for sample in samples:
        row = sample.row
        assert len(row.entries) == TURNS
        own = tiny.logprobs(weights, row.prompt.tolist(), row.response.tolist(), logit_bias=BIAS)
        worst = max(worst, np.abs(np.array(own) - row.logprobs)[row.mask == 1].max())
    assert worst < EXACT

    rows = len(play(gateways[False], tiny))
    breaks = sum(count for (_, kept), count in follow_ups(gateways[False]).items() if not kept)
    assert breaks > 0
    assert rows == ROLLOUTS + breaks
    print(
        f"With token-in: {dict(found)}, error {worst:.1e}. Without: {breaks} breaks, {rows} rows."
    )


@pytest.mark.parametrize("stream", [False, True])
def test_calls_are_parsed_from_an_extended_prompt_for_each_choice(serve, tiny, stream):
    gateway = serve(tiny.url, token_in=True)
    call = {"name": "read", "arguments": {"path": "a.py"}}
    request = {
        "tools": [{"type": "function", "function": {"name": "read", "parameters": {}}}],
        # This model cannot call a tool of its own accord.
        "structured_outputs": {"choice": [f"<tool_call>\n{json.dumps(call)}\n</tool_call>"]},
        "model": tiny.name,
        "max_tokens": 100,
        "n": 2,
        "stream": stream,
    }
    messages = [system("Be brief."), user("Read a.py.")]
    for _ in range(2):
        gateway.chat(messages, rollout="r", **request).raise_for_status()
        choice = gateway.calls()[-1]["choices"][1]
        (sent,) = choice["tool_calls"]
        assert json.loads(sent["function"]["arguments"]) == call["arguments"]
        messages += [{"role": "assistant", "tool_calls": [sent]}, tool(sent["id"], "x = 1")]
    first, second = gateway.calls()
    start = first["prompt_token_ids"] + first["choices"][1]["token_ids"]
    assert second["prompt_source"] == "extended"
    assert second["prompt_token_ids"][: len(start)] == start


def test_the_fake_takes_ids_as_the_real_one_does(fake, tiny):
    fake.configure(max_model_len=WINDOW, version="0.32.0")
    common = {"messages": [user("Hi.")], "max_tokens": 1, "return_token_ids": True}

    def answer(url, ids, fields):
        request = common | {"kv_transfer_params": {"prompt_token_ids": ids}} | fields
        reply = httpx.post(url + CHAT, json=request, timeout=300)
        if reply.is_error:
            chat = ModelRequest("chat", request)
            return Vllm().classify(chat, reply.status_code, reply.content, None).reason
        first = events(reply)[0] if fields.get("stream") else reply.json()
        return first["prompt_token_ids"] == ids

    for ids, fields, expected in [
        ([81, 82], {}, True),
        ([81, 82], {"stream": True}, True),
        ([81, 82], {"truncate_prompt_tokens": 1}, True),
        ([81, 82], {"echo": True}, False),
        ([], {}, "bad_request"),
        ([10**6], {}, "bad_request"),
        ([81] * WINDOW, {}, "prompt_too_long"),
        ([81] * (WINDOW + 1), {"stream": True}, "prompt_too_long"),
    ]:
        assert answer(fake.url, ids, fields) == answer(tiny.url, ids, fields) == expected, fields
