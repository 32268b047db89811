"""A client that stops reading or sending holds up neither a pause nor SIGTERM."""

import json
import signal
import socket
import time

import pytest

from rollfit.store.reader import Reader
from tests.support import servers
from tests.support.clients import FLOOD, Agent, unread_request
from tests.support.servers import MODEL, wait_for
from tests.support.words import user

PATIENCE = 2
HELLO = {"model": MODEL, "messages": [user("Hi.")]}


@pytest.fixture
def server(fake, tmp_path):
    with servers.rollfit(fake.url, tmp_path / "s.db", "--stall-timeout", PATIENCE) as server:
        yield server


def test_a_reader_that_stalls_is_let_go_and_the_pause_drains(server, fake):
    fake.script(FLOOD)
    with Agent(server.url) as agent, unread_request(server.port, HELLO | {"stream": True}):
        wait_for(lambda: fake.state["calls"])
        assert agent.post("/rollfit/pause", json={"timeout": 60}).json()["drained"]
        call = agent.call()
    assert (call["drop_reason"], call["status"]) == ("disconnected", 499)
    assert "raise --stall-timeout" in call["message"]
    assert "Let go of 1 clients" in server.log
    assert "Traceback" not in server.log


def test_sigterm_ends_with_stalled_readers_and_senders_of_every_kind(server, fake, tmp_path):
    fake.script(FLOOD, {"text": "a " * 20, "reasoning": "b" * 20_000_000})
    with Agent(server.url) as agent, unread_request(server.port, HELLO | {"stream": True}):
        wait_for(lambda: fake.state["calls"])
        with unread_request(server.port, HELLO), unread_request(server.port, HELLO, withheld=5):
            wait_for(lambda: fake.state["calls"] == 2)
            wait_for(lambda: agent.calls() or agent.metric("rollfit_requests_in_flight") == 3)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
    with Reader(tmp_path / "s.db") as reader:
        reasons = [str(call.drop_reason) for _, call in reader.calls()]
    assert sorted(reasons) == ["None", "disconnected", "disconnected"]


def test_a_slow_reader_is_no_stall_though_the_kernel_buffers_megabytes(server, fake):
    fake.script(FLOOD)
    with unread_request(server.port, HELLO | {"stream": True}) as client:
        for _ in range(PATIENCE * 40):
            assert client.recv(4096)
            time.sleep(0.05)
        assert "Let go" not in server.log


def test_half_a_header_is_let_go_too(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.sendall(b"POST /v1/chat/comp")
        assert client.recv(1) == b""


def test_a_slow_sender_a_slow_model_and_a_stopped_gateway_are_no_stall(server, fake):
    fake.script({"delay": PATIENCE * 1.5})
    body = json.dumps(HELLO).encode()
    with unread_request(server.port, HELLO, withheld=12) as client:
        for byte in body[-12:-1]:
            client.sendall(bytes([byte]))
            time.sleep(PATIENCE / 8)
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(PATIENCE * 1.5)
        server.process.send_signal(signal.SIGCONT)
        time.sleep(PATIENCE / 8)
        client.sendall(body[-1:])
        assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("padding", [0, 100_000, 1_000_000])
def test_a_client_that_leaves_aborts_its_call_whatever_the_size_of_its_body(server, fake, padding):
    client = unread_request(server.port, HELLO | {"user": "a" * padding, "fake": {"delay": 600}})
    wait_for(lambda: fake.state["running"] == 1)
    client.close()
    wait_for(lambda: fake.state["cancelled"] == 1)
    with Agent(server.url) as agent:
        assert agent.call()["drop_reason"] == "disconnected"
