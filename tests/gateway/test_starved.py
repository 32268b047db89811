"""A gateway that is short of CPU or of files does not blame a healthy upstream."""

import asyncio
import errno
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rollfit.upstream import connections
from tests.support.servers import MODEL, wait_for


@pytest.fixture
def on_connect(monkeypatch):
    """A list of functions. The gateway runs and removes one as it makes each socket."""
    monkeypatch.setattr("rollfit.gateway.service._UPKEEP_SECONDS", 600)
    make, faults = connections._keepalive_socket, []

    def make_with_a_fault(address):
        if faults:
            faults.pop()()
        return make(address)

    monkeypatch.setattr(connections, "_keepalive_socket", make_with_a_fault)
    return faults


def stall():
    """Once the connection is made, as if thousands of other calls had their turn."""
    asyncio.get_running_loop().call_soon(time.sleep, 1.5)


def run_out_of_files():
    raise OSError(errno.EMFILE, "Too many open files")


class Impatient(BaseHTTPRequestHandler):
    timeout = 0.7  # after which it closes a connection that has brought no request

    def do_GET(self):
        self.answer({"data": [{"id": MODEL, "root": MODEL, "max_model_len": 256}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.server.calls += 1
        self.answer({"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]})

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def impatient():
    with ThreadingHTTPServer(("127.0.0.1", 0), Impatient) as server:
        server.calls = 0
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_stall_does_not_expire_a_connection_that_was_made_at_once(on_connect, serve, monkeypatch):
    agent = serve()
    monkeypatch.setattr(connections, "_CONNECT_SECONDS", 1)
    on_connect.append(stall)
    assert (agent.chat().status_code, agent.call()["notes"], on_connect) == (200, [], [])


def test_a_stall_does_not_mark_a_replica_down(on_connect, serve, fake, monkeypatch):
    agent = serve()
    monkeypatch.setattr("rollfit.upstream.client._PROBE_SECONDS", 1)
    on_connect.append(stall)
    agent.put("/rollfit/upstreams", json={"upstreams": [fake.url]})
    assert (agent.metric("rollfit_upstreams", state="up"), on_connect) == (1, [])


def test_new_connections_that_stalls_left_idle_cost_no_call(on_connect, serve, impatient):
    agent = serve(f"http://127.0.0.1:{impatient.server_port}")
    on_connect += [stall] * 3
    assert (agent.chat().status_code, impatient.calls, on_connect) == (200, 1, [])
    assert "rerun" in agent.call()["notes"]
    assert agent.metric("rollfit_upstreams", state="up") == 1


def test_a_burst_opens_few_connections_at_a_time(on_connect, serve, monkeypatch):
    monkeypatch.setattr(connections, "_OPENING_AT_ONCE", 4)
    agent, by_turn = serve(), [0]

    def count():
        by_turn[-1] += 1
        asyncio.get_running_loop().call_soon(by_turn.append, 0)

    agent.post("/rollfit/pause")
    with ThreadPoolExecutor(16) as pool:
        calls = [pool.submit(agent.chat, fake={"gather": 16}) for _ in range(16)]
        wait_for(lambda: agent.metric("rollfit_requests_in_flight") == 16)
        on_connect += [count] * 16
        agent.post("/rollfit/resume")
    assert {call.result().status_code for call in calls} == {200}
    assert (sum(by_turn), max(by_turn)) == (16, 4)


def test_a_call_waits_for_a_file_and_else_names_the_limit(on_connect, serve, monkeypatch):
    agent = serve()
    monkeypatch.setattr(connections, "_CONNECT_SECONDS", 2)
    on_connect += [run_out_of_files] * 1000
    assert "raise the hard limit of `ulimit -n`" in agent.chat().json()["error"]["message"]
    assert agent.metric("rollfit_upstreams", state="up") == 1
    monkeypatch.setattr(connections, "_CONNECT_SECONDS", 60)
    del on_connect[2:]
    assert agent.chat().status_code == 200
