"""Streams, broken output, retries and clients that leave."""

import json
import math
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from rollfit.core.reply import Gatherer
from rollfit.core.wire import dumps
from rollfit.engines.vllm import replies
from tests.support.clients import CHAT, events
from tests.support.servers import MODEL, wait_for
from tests.support.words import user

both = pytest.mark.parametrize("stream", [False, True])
REFUSAL = {"error": {"message": "Token id 9999999 is out of vocabulary", "code": 400}}
TOOL_CALL = {"name": "read", "arguments": '{"path": "a"}'}


def chunk(delta, ids, finish=None):
    logprobs = {"content": [{"token": "x", "logprob": -0.5}] * len(ids)}
    choice = {"index": 0, "delta": delta, "token_ids": ids, "logprobs": logprobs}
    return {"id": "chatcmpl-1", "choices": [choice | {"finish_reason": finish}]}


def test_a_stream_is_relayed_and_reassembled_per_choice(serve):
    agent = serve()
    *chunks, done = events(agent.chat(stream=True, n=2, fake={"text": "a\u2028b c"}))
    assert done == "[DONE]"
    assert all(each["choices"] for each in chunks), "the usage chunk was ours alone"
    call = agent.call()
    for index, recorded in enumerate(call["choices"]):
        parts = [c for each in chunks for c in each["choices"] if c["index"] == index]
        assert recorded["token_ids"] == [i for part in parts for i in part.get("token_ids", ())]
        assert recorded["text"] == "".join(part["delta"]["content"] for part in parts)
        assert len(recorded["logprobs"]) == len(recorded["token_ids"])
    assert (len(call["choices"]), call["prompt_token_ids"]) == (2, chunks[0]["prompt_token_ids"])
    assert 0 < call["timing"]["first_token"] <= call["timing"]["total"]
    asked = events(agent.chat(stream=True, stream_options={"include_usage": True}))
    assert asked[-2]["usage"]["completion_tokens"] == 4


def test_tool_calls_and_ids_on_empty_deltas_are_reassembled(serve):
    def part(**function):
        return {
            "tool_calls": [
                {"index": 0, "function": function} | ({"id": "c"} if "name" in function else {})
            ]
        }

    sent = [
        chunk({"reasoning": "Hm\u2028"}, [4]),
        chunk({}, [5]),
        chunk(part(name="read"), [6]),
        chunk(part(arguments='{"path":'), [7]),
        chunk(part(arguments=' "a"}'), [8, 2], "tool_calls"),
        "[DONE]",
    ]
    agent = serve()
    assert events(agent.chat(stream=True, fake={"events": sent})) == sent
    (choice,) = agent.call()["choices"]
    assert (choice["token_ids"], choice["reasoning"]) == ([4, 5, 6, 7, 8, 2], "Hm\u2028")
    assert choice["tool_calls"] == [{"id": "c", "type": "function", "function": TOOL_CALL}]


@pytest.mark.parametrize("index", [0, None])
@pytest.mark.parametrize("ids", [("a", "b"), ("a", "a"), (None, None)])
@pytest.mark.parametrize("together", [False, True])
def test_whole_streamed_calls_with_one_index_stay_apart(serve, fake, index, ids, together):
    functions = [TOOL_CALL, TOOL_CALL | {"arguments": '{"path": "b"}'}]
    calls = [{"index": index, "id": i, "function": f} for i, f in zip(ids, functions, strict=True)]
    parts = [calls] if together else [[call] for call in calls]
    sent = [*(chunk({"tool_calls": part}, [5]) for part in parts), chunk({}, [2], "tool_calls")]
    agent = serve()
    fake.script(*[{"events": [*sent, "[DONE]"]}] * 3)
    agent.chat(stream=True)
    response = events(agent.post("/v1/responses", json={"input": "Hi.", "stream": True}))[-1]
    message = events(agent.chat(path="/v1/messages", stream=True))
    for call in agent.calls(3):
        assert [each["function"] for each in call["choices"][0]["tool_calls"]] == functions
    arguments = [function["arguments"] for function in functions]
    assert [item["arguments"] for item in response["response"]["output"]] == arguments
    inputs = [e["delta"]["partial_json"] for e in message if e["type"] == "content_block_delta"]
    assert list(map(json.loads, inputs)) == list(map(json.loads, arguments))


def test_a_long_stream_keeps_none_of_its_chunks_bytes():
    gatherer, data = Gatherer(1), dumps(chunk({"content": "a"}, [5]) | {"padding": "x" * 5000})
    data = data.replace(b'"logprob":', b'"bytes":[97],"top_logprobs":[],"logprob":')
    tracemalloc.start()
    for _ in range(1000):
        gatherer.add(replies.decode(data + b" "))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(gatherer.reply().generations[0].logprobs), held < 200_000) == (1000, True)


def test_content_in_parts_is_text_on_every_api(serve, fake):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    choice = {"message": {"content": parts}, "token_ids": [5], "finish_reason": "stop"}
    fake.script({"status": 200, "body": {"choices": [choice]}})
    agent = serve()
    assert agent.chat(path="/v1/messages").json()["content"] == [{"type": "text", "text": "ab"}]
    assert agent.call()["choices"][0]["text"] == "ab"


@pytest.mark.parametrize(
    ("pieces", "new_ids"),
    [(['{"a": ', '{"b": 1}', ', "c": ', "{}", "}"], False), (["", '{"a"', ":1}"], True)],
)
def test_a_name_repeated_in_every_fragment_is_one_call(serve, pieces, new_ids):
    parts = [
        {"index": 0, "id": f"c{at * new_ids}", "function": {"name": "read", "arguments": piece}}
        for at, piece in enumerate(pieces)
    ]
    sent = [*(chunk({"tool_calls": [part]}, [5]) for part in parts), chunk({}, [2], "stop")]
    agent = serve()
    agent.chat(stream=True, fake={"events": [*sent, "[DONE]"]})
    (call,) = agent.call()["choices"][0]["tool_calls"]
    assert call["function"] == {"name": "read", "arguments": "".join(pieces)}


def test_chunks_arrive_while_upstream_is_still_generating(serve, fake):
    body = {"messages": [user("Hi.")], "stream": True, "fake": {"tokens": 200, "chunk_delay": 0.2}}
    with serve().stream("POST", CHAT, json=body) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data: ")
        assert fake.state["running"] == 1


@pytest.mark.parametrize(
    ("script", "status", "reason"),
    [
        ({"status": 400, "body": REFUSAL}, 200, "bad_request"),
        ({"events": [REFUSAL, "[DONE]"]}, 200, "bad_request"),
        ({"events": [chunk({"role": "assistant"}, []), REFUSAL]}, 200, "bad_request"),
        ({"events": [{"error": {"message": "Dead.", "code": 500}}]}, 500, "upstream_error"),
        ({"events": ["[DONE]"]}, 502, "bad_output"),
        ({"events": ["<html>"]}, 502, "bad_output"),
        ({"events": []}, 502, "upstream_error"),
        ({"events": [chunk({"content": "a"}, [5], "abort"), "[DONE]"]}, 503, "aborted"),
    ],
)
def test_a_failure_before_the_first_token_is_seen_before_our_headers(serve, script, status, reason):
    agent = serve()
    response = agent.chat(stream=True, fake=script)
    assert (response.status_code, response.headers["x-rollfit-drop-reason"]) == (status, reason)
    assert (agent.call()["drop_reason"], agent.call()["status"]) == (reason, status)
    if status == 200:
        placeholder, done = events(response)
        assert (placeholder["id"][:14], done) == ("chatcmpl-drop-", "[DONE]")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ({"break_after": 2, "chunk_delay": 0.1}, "upstream_error"),
        ({"events": [chunk({"content": "a"}, [5]), "[DONE]"]}, "upstream_error"),
        ({"events": [chunk({"content": "a"}, [5]), REFUSAL]}, "bad_request"),
        ({"events": [chunk({"content": "a"}, [5]), chunk({}, [], "abort"), "[DONE]"]}, "aborted"),
    ],
)
def test_a_broken_stream_ends_in_an_error_event(serve, script, reason):
    agent, received = serve(), []
    stream = agent.sdk().chat.completions.create(
        model=MODEL, messages=[user("Hi.")], stream=True, extra_body={"fake": script}
    )
    with pytest.raises(openai.APIError) as raised:
        received.extend(stream)
    assert raised.value.body["message"]
    assert received
    assert not any("drop-" in each.id or each.choices[0].finish_reason for each in received)
    assert (agent.call()["drop_reason"], agent.call()["placeholder"]) == (reason, False)


@both
@pytest.mark.parametrize(
    "script",
    [{"completion_tokens": 9}, {"logprobs": [-1, math.nan, -1, -1]}, {"logprobs": [None] * 4}],
)
def test_missing_ids_and_unusable_logprobs_are_bad_output(serve, fake, stream, script):
    agent = serve()
    fake.script(script)
    response = agent.chat(stream=stream)
    assert (agent.call()["drop_reason"], b"NaN" in response.content) == ("bad_output", False)
    if stream:
        *chunks, done = events(response)
        assert (len(chunks), done) == (5, "[DONE]")
    else:
        assert response.status_code == 502


@both
@pytest.mark.parametrize("script", [{"token_ids": [2]}, {"tool_calls": [TOOL_CALL]}])
def test_a_lone_end_token_or_tool_call_is_a_sample(serve, fake, stream, script):
    agent = serve()
    agent.chat(stream=stream, fake=script)
    assert (agent.call()["outcome"], fake.state["calls"]) == ("passed", 1)


@both
def test_an_old_server_gives_reply_ids_through_logprobs(serve, fake, stream):
    fake.configure(version="0.8.5")
    agent = serve()
    agent.chat(stream=stream, fake={"token_ids": [7, 8, 2]})
    agent.post(
        "/v1/completions", json={"prompt": "a", "stream": stream, "fake": {"token_ids": [9]}}
    )
    calls = agent.calls()
    assert [call["choices"][0]["token_ids"] for call in calls] == [[7, 8, 2], [9]]
    assert [call["notes"] for call in calls] == [["prompt_ids_missing"]] * 2


@pytest.mark.parametrize("script", [{"delay": 60}, {"tokens": 200, "chunk_delay": 0.3}])
def test_a_client_that_leaves_cancels_upstream(serve, fake, script):
    agent, streamed = serve(), "tokens" in script
    body = json.dumps({"messages": [user("Hi.")], "stream": streamed, "fake": script})
    with socket.create_connection(("127.0.0.1", agent.base_url.port)) as client:
        client.sendall(
            f"POST {CHAT} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: client.recv(1) if streamed else fake.state["running"])
    wait_for(lambda: fake.state["cancelled"], timeout=5)
    assert (agent.call()["drop_reason"], agent.call()["status"]) == ("disconnected", 499)
    assert agent.metric("rollfit_requests_in_flight") == 0


def test_a_timeout_that_is_set_ends_the_call(serve):
    slow = {"delay": 60}
    agent = serve(timeout=0.2)
    assert (agent.chat(fake=slow).status_code, agent.call()["drop_reason"]) == (504, "timeout")


def test_a_retry_by_the_sdk_supersedes_the_call_that_it_gave_up_on(serve, fake):
    agent = serve()
    fake.script({"delay": 60}, {"status": 503, "headers": {"retry-after": "0.01"}})
    sdk = agent.sdk("/rollouts/r", max_retries=2, timeout=1.5)
    sdk.chat.completions.create(model=MODEL, messages=[user("Hi.")])
    first, second, third = agent.calls(3)
    assert [c["drop_reason"] for c in (first, second, third)] == [
        "disconnected",
        "upstream_error",
        None,
    ]
    assert [c["retry_of"] for c in (first, second, third)] == [None, first["id"], second["id"]]


def test_only_a_marked_retry_in_the_same_attempt_supersedes(serve):
    agent, mark = serve(), {"x-stainless-retry-count": "1"}
    list(ThreadPoolExecutor(8).map(lambda _: agent.chat(rollout="r"), range(8)))
    agent.chat(rollout="other", headers=mark)
    agent.chat(rollout="r/attempts/2", headers=mark)
    agent.chat(headers=mark)
    assert [call["retry_of"] for call in agent.calls()] == [None] * 11
    list(ThreadPoolExecutor(2).map(lambda _: agent.chat(rollout="r", headers=mark), range(2)))
    calls = agent.calls()
    assert len({call["retry_of"] for call in calls[11:]} & {call["id"] for call in calls[:8]}) == 2


def test_pause_holds_new_calls_and_reports_the_drain(serve, fake):
    agent, pool = serve(), ThreadPoolExecutor(2)
    running = pool.submit(agent.chat, fake={"delay": 1.5})
    wait_for(lambda: fake.state["running"])
    early = agent.post("/rollfit/pause", json={"timeout": 0}).json()
    assert early == {"paused": True, "drained": False, "in_flight": 1}
    held = pool.submit(agent.chat)
    assert agent.post("/rollfit/pause").json() == {"paused": True, "drained": True, "in_flight": 0}
    assert running.result().status_code == 200
    wait_for(lambda: agent.metric("rollfit_requests_in_flight") == 1)
    assert (fake.state["calls"], agent.metric("rollfit_paused")) == (1, 1)
    agent.post("/rollfit/resume", json={"weight_version": 7})
    assert held.result().status_code == 200
    before, after = agent.calls()
    assert (before["weight_version"], after["weight_version"]) == (None, 7)
    assert after["timing"]["paused"] > 0
    assert before["timing"]["paused"] < before["timing"]["upstream"]  # only between the two pauses


def test_a_plain_reply_that_did_not_finish_is_no_sample(serve):
    agent = serve()
    assert agent.chat(fake={"finish_reason": None}).status_code == 502
    assert agent.call()["drop_reason"] == "bad_output"


def test_a_client_that_leaves_while_it_sends_is_recorded(serve):
    agent = serve()
    with socket.create_connection(("127.0.0.1", agent.base_url.port)) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\ncontent-length: 99\r\n\r\n{{".encode())
    assert agent.call()["drop_reason"] == "disconnected"


def test_a_retry_after_our_own_429_does_not_supersede_an_equal_sample(serve, fake):
    agent = serve(max_in_flight=1)
    agent.post("/rollfit/pause")
    held = ThreadPoolExecutor(1).submit(agent.chat, rollout="r")
    wait_for(lambda: agent.metric("rollfit_requests_in_flight"))
    refused = agent.chat(rollout="r")
    agent.post("/rollfit/resume")
    assert (refused.status_code, held.result().status_code) == (429, 200)
    agent.chat(rollout="r", headers={"x-stainless-retry-count": "1"})
    assert agent.calls()[-1]["retry_of"] == refused.headers["x-request-id"]


def test_a_stream_that_breaks_is_recorded_with_the_status_that_its_agent_saw(serve):
    agent = serve()
    response = agent.chat(stream=True, fake={"events": [chunk({"content": "a"}, [5]), REFUSAL]})
    assert response.status_code == agent.call()["status"] == 200


def test_a_client_that_leaves_a_stream_leaves_its_fragment_in_the_record(serve):
    agent = serve()
    body = {"prompt": "a", "stream": True, "fake": {"tokens": 200, "chunk_delay": 0.1}}
    with agent.stream("POST", "/v1/completions", json={**body, "max_tokens": 200}):
        pass
    assert agent.call()["drop_reason"] == "disconnected"
    assert agent.call()["choices"][0]["token_ids"]


@both
def test_a_reply_that_the_engine_failed_on_is_no_sample(serve, stream):
    agent = serve()
    response = agent.chat(stream=stream, fake={"finish_reason": "error"})
    assert b"engine failed" in response.content
    assert agent.call()["drop_reason"] == "upstream_error"


@both
def test_the_headers_say_what_the_record_says(serve, fake, stream):
    agent = serve()
    headers, call = agent.chat(stream=stream, max_tokens=250).headers, agent.call()
    assert headers["x-rollfit-outcome"] == call["outcome"] == "clamped"
    assert int(headers["x-rollfit-prompt-tokens"]) == len(call["prompt_token_ids"])
    assert headers["x-request-id"] == call["id"]
    assert fake.state["requests"][0]["headers"]["x-request-id"] == call["id"]


def test_tokens_go_out_together_but_the_first_does_not_wait(serve, fake, monkeypatch):
    monkeypatch.setattr("rollfit.gateway.send.sending._RELAY_SECONDS", 4)
    body = {"messages": [user("Hi.")], "stream": True, "fake": {"tokens": 9, "chunk_delay": 0.2}}
    with serve().stream("POST", CHAT, json=body) as response:
        pieces = response.iter_raw()
        first = next(pieces)
        assert fake.state["running"] == 1
        rest = list(pieces)
    assert first.count(b'"logprob"') == 1
    assert b"".join(rest).count(b'"logprob"') == 8
    assert len(rest) <= 3  # where each token alone would make nine


@pytest.mark.parametrize("last", [b"7", b"-7", b"7.5", b"NaN", b"null", b'"7"', b"[7]", b" 7"])
@pytest.mark.parametrize("length", [1, 50_000])
def test_prompt_ids_of_any_length_are_only_whole_numbers(length, last):
    ids = b"[" + b"12," * length + last + b"]"
    chunk = replies.decode_numbers(b'{"choices":[],"prompt_token_ids":%s}' % ids)
    assert chunk.prompt_ids == (ids if last.strip() == b"7" else None)


def test_an_agent_gets_valid_text_even_in_what_the_gateway_skips():
    choice = b'{"token_ids":[1],"logprobs":{"content":[{"token":"\xff","logprob":-1}]}}'
    chunk = replies.decode_numbers(b'{"choices":[%s]}' % choice)
    assert json.loads(chunk.data)["choices"][0]["logprobs"]["content"][0]["token"] == "\ufffd"
