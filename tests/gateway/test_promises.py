"""The promises of docs/architecture.md, on every API, where a slip would otherwise go unseen."""

import contextlib
import json
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from rollfit.store.tables import Tables
from rollfit.training import BatchOptions, Client, UntrainableError
from tests.support.clients import CHAT, events
from tests.support.servers import wait_for
from tests.support.words import system, user, w

both = pytest.mark.parametrize("stream", [False, True])
# Each API's request, and what tells its client that the reply is whole.
APIS = {
    "/v1/chat/completions": ({"messages": [user("Hi.")]}, [b'"stop"', b"[DONE]"]),
    "/v1/completions": ({"prompt": "Hi."}, [b'"stop"', b"[DONE]"]),
    "/v1/responses": ({"input": "Hi."}, [b'"completed"']),
    "/v1/messages": ({"messages": [user("Hi.")]}, [b'"end_turn"']),
}
OPTIONS = BatchOptions(max_prompt_tokens=64, max_response_tokens=64)


def sent_around_the_commit(agent, path, body):
    """The bytes that the agent has while its record waits to be written, and those that follow."""
    waiting, release = threading.Event(), threading.Event()

    def insert(tables, call, insert=Tables.insert):
        waiting.set()
        assert release.wait(60)
        insert(tables, call)

    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(text)}\r\n\r\n"
    with (
        mock.patch.object(Tables, "insert", insert),
        socket.create_connection(("127.0.0.1", agent.base_url.port)) as client,
    ):
        client.sendall((head + text).encode())
        assert waiting.wait(60)
        agent.get("/health")  # by its answer, the gateway's loop has sent all that it would
        before = b""
        with contextlib.suppress(BlockingIOError):
            before = client.recv(1 << 20, socket.MSG_DONTWAIT)
        release.set()
        return before, client.makefile("rb").read()


def test_the_end_of_a_reply_waits_for_the_commit(serve):
    agent = serve()
    for path, (body, endings) in APIS.items():
        before, after = sent_around_the_commit(agent, path, body)
        assert (before, endings[0] in after) == (b"", True), path
        before, after = sent_around_the_commit(agent, path, body | {"stream": True})
        assert b"word" in before, path
        assert all(ending not in before and ending in after for ending in endings), path


@both
def test_a_placeholder_and_an_error_wait_for_the_commit_too(serve, stream):
    agent = serve()
    for status, answer in [(400, b"drop-"), (500, b"server_error")]:
        body = {"messages": [user("Hi.")], "stream": stream, "fake": {"status": status}}
        before, after = sent_around_the_commit(agent, CHAT, body)
        assert (before, answer in after) == (b"", True)


def test_with_several_choices_only_the_last_finish_waits(serve):
    body = {"messages": [user("Hi.")], "stream": True, "n": 2}
    before, after = sent_around_the_commit(serve(), CHAT, body)
    assert (before.count(b'"stop"'), after.count(b'"stop"')) == (1, 1)


def let_a_day_pass(agent):
    """On the gateway's clock, so that every timer that it has set goes off."""
    agent.loop.time = lambda: time.monotonic() + 24 * 3600
    agent.loop.call_soon_threadsafe(lambda: None)


def test_a_plain_reply_may_take_any_time(serve, fake):
    agent = serve()
    slow = ThreadPoolExecutor(1).submit(agent.chat, fake={"delay": 1})
    wait_for(lambda: fake.state["calls"])
    let_a_day_pass(agent)
    assert (slow.result().status_code, fake.state["calls"]) == (200, 1)


def test_a_stream_may_fall_silent_for_any_time(serve):
    agent = serve()
    body = {"prompt": "a", "stream": True, "fake": {"tokens": 2, "chunk_delay": 0.3}}
    with agent.stream("POST", "/v1/completions", json=body) as response:
        let_a_day_pass(agent)
        response.read()
    assert events(response)[-2]["choices"][0]["finish_reason"] == "stop"


@both
@pytest.mark.parametrize(
    "place",
    [
        "rollfit.gateway.request.histories._read",
        "rollfit.fitting.fit.fit",
        "rollfit.engines.vllm.requests.encode",
        "rollfit.engines.vllm.replies.decode_numbers",
        "rollfit.gateway.record.making._logprobs",
    ],
)
def test_a_fault_of_rollfits_own_is_answered_recorded_and_logged(serve, caplog, place, stream):
    agent = serve()
    with mock.patch(place, side_effect=ZeroDivisionError):
        response = agent.chat(rollout="r", stream=stream)
    call = agent.call()
    assert (call["drop_reason"], call["rollout_id"]) == ("gateway_fault", "r")
    assert response.status_code == call["status"] == (200 if stream and "record" in place else 500)
    assert b"rollfit failed on this call" in response.content
    assert f"A fault in rollfit itself ended call {call['id']}" in caplog.text
    assert agent.metric("rollfit_drops_total", reason="gateway_fault") == 1
    assert agent.chat().status_code == 200


def test_a_record_that_cannot_be_encoded_leaves_one_that_can(serve):
    agent = serve()

    def insert(tables, new, insert=Tables.insert):
        if new.call.choices:
            raise OverflowError
        insert(tables, new)

    with mock.patch.object(Tables, "insert", insert):
        assert agent.chat().status_code == 500
    assert agent.call()["drop_reason"] == "gateway_fault"


def test_the_gateways_own_failures_have_their_own_reasons_and_remedies(serve):
    agent = serve(max_in_flight=1)
    with mock.patch("rollfit.fitting.fit.fit", side_effect=ZeroDivisionError):
        agent.chat(rollout="fault")
    agent.post("/rollfit/pause")
    held = ThreadPoolExecutor(1).submit(agent.chat)
    wait_for(lambda: agent.metric("rollfit_requests_in_flight"))
    assert agent.chat(rollout="full").headers["x-rollfit-drop-reason"] == "gateway_full"
    agent.post("/rollfit/resume")
    held.result()
    with Client(agent.url) as client, pytest.raises(UntrainableError) as raised:
        for rollout in ("fault", "full"):
            client.finish(rollout, 0.0)
        client.batch(None, OPTIONS)
    assert raised.value.counts == {"gateway_fault": 1, "gateway_full": 1}
    assert "--max-in-flight" in str(raised.value)
    assert "weights" not in str(raised.value)
    calls = agent.get("/rollfit/calls").json()["calls"]
    assert [call["drop_reason"] for call in calls] == ["gateway_fault", "gateway_full", None]


def test_a_request_with_the_wrong_key_leaves_no_record(serve):
    agent = serve(api_key="agent-key")
    assert [agent.post(path, json=APIS[path][0]).status_code for path in APIS] == [401] * 4
    assert agent.calls() == []


def test_a_fragment_is_recorded_and_carries_no_loss(serve):
    agent = serve()
    agent.chat(rollout="r")
    agent.chat([user("Go on.")], rollout="r", stream=True, fake={"break_after": 3, "tokens": 9})
    agent.chat([system(w(300)), user("Hi.")], rollout="r")
    whole, fragment, placeholder = (call["choices"][0]["token_ids"] for call in agent.calls())
    assert (len(whole), len(fragment), len(placeholder)) == (4, 2, 1)
    with Client(agent.url) as client:
        client.finish("r", 1.0)
        options = BatchOptions(max_prompt_tokens=64, max_response_tokens=64, max_drop_rate=1)
        batch = client.batch(None, options)
    assert batch["responses"][batch["response_mask"] == 1].tolist() == whole


def test_a_call_that_leaves_while_it_is_held_is_recorded_and_never_sent(serve, fake):
    agent = serve()
    agent.post("/rollfit/pause")
    body = json.dumps({"messages": [user("Hi.")]})
    with socket.create_connection(("127.0.0.1", agent.base_url.port)) as client:
        head = f"POST {CHAT} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_for(lambda: agent.metric("rollfit_requests_in_flight"))
    call = agent.call()
    agent.post("/rollfit/resume")
    assert (call["drop_reason"], call["timing"]["paused"] > 0) == ("disconnected", True)
    assert (agent.chat().status_code, fake.state["calls"]) == (200, 1)


@both
def test_a_call_that_cannot_be_committed_is_not_answered_or_counted(serve, stream):
    agent = serve()
    with mock.patch.object(Tables, "insert", side_effect=sqlite3.OperationalError("disk is full")):
        response = agent.chat(stream=stream)
    assert (b"store_error" in response.content, b'"stop"' in response.content) == (True, False)
    assert response.status_code == (200 if stream else 503)
    assert agent.metric("rollfit_store_errors_total") == 1
    assert (agent.calls(), agent.metric("rollfit_requests_total")) == ([], 0)


def test_a_request_that_cannot_be_stored_leaves_a_record_without_it(serve):
    agent = serve(store_text=True)
    with mock.patch("rollfit.gateway.record.recorder.request_text", side_effect=ZeroDivisionError):
        assert agent.chat().status_code == 500
    assert (agent.call()["drop_reason"], agent.call()["request"]) == ("gateway_fault", None)
