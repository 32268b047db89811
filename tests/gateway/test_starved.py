"""A gateway that is short of CPU or of files does not blame a healthy upstream."""

import asyncio
import errno
import json
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from rollfit.upstream import transport
from tests.support.servers import MODEL, wait_for


@pytest.fixture
def on_connect(monkeypatch):
    """A list of functions. The gateway runs and removes one as it makes each socket."""
    monkeypatch.setattr("rollfit.gateway.service._UPKEEP_SECONDS", 600)
    make, faults = transport._keepalive_socket, []

    def make_with_a_fault(address):
        if faults:
            faults.pop()()
        return make(address)

    monkeypatch.setattr(transport, "_keepalive_socket", make_with_a_fault)
    return faults


def stall():
    """Once the connection is made, as if thousands of other calls had their turn."""
    asyncio.get_running_loop().call_soon(time.sleep, 1.5)


def run_out_of_files():
    raise OSError(errno.EMFILE, "Too many open files")


def burst(agent, size, **fields):
    """A resume lets them all go in one turn of the loop."""
    agent.post("/rollfit/pause")
    with ThreadPoolExecutor(size) as pool:
        calls = [pool.submit(agent.chat, **fields) for _ in range(size)]
        wait_for(lambda: agent.get("/rollfit/status").json()["held"] == size)
        agent.post("/rollfit/resume")
    return [call.result() for call in calls]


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


class Server(ThreadingHTTPServer):
    calls = 0
    resets = 0  # of the next connections that it closes

    def shutdown_request(self, request):
        if self.resets:
            self.resets -= 1
            request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        request.close()


@pytest.fixture
def impatient():
    with Server(("127.0.0.1", 0), Impatient) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_stall_does_not_expire_a_connection_that_was_made_at_once(on_connect, serve, monkeypatch):
    agent = serve()
    monkeypatch.setattr(transport, "_CONNECT_SECONDS", 1)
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
    impatient.resets = 2
    on_connect += [stall] * 3
    assert (agent.chat().status_code, impatient.calls, on_connect) == (200, 1, [])
    assert "rerun" in agent.call()["notes"]
    assert agent.metric("rollfit_upstreams", state="up") == 1


def test_a_burst_opens_few_connections_at_a_time(on_connect, serve, monkeypatch):
    monkeypatch.setattr(transport, "_CONNECTING_AT_ONCE", 4)
    agent, by_turn = serve(), [0]

    def count():
        by_turn[-1] += 1
        asyncio.get_running_loop().call_soon(by_turn.append, 0)

    on_connect += [count] * 16
    assert {call.status_code for call in burst(agent, 16, fake={"gather": 16})} == {200}
    assert sum(by_turn) == 16
    assert max(by_turn) <= 4


def test_calls_in_line_for_a_vanished_server_fail_together(on_connect, serve, monkeypatch):
    monkeypatch.setattr(transport, "_CONNECTING_AT_ONCE", 1)
    agent, tries = serve(), []

    async def never(*arguments, **options):
        tries.append(arguments)
        await asyncio.Future()

    own_requests = httpx.MockTransport(lambda _: httpx.Response(404))  # which are not counted
    monkeypatch.setattr(agent.gateway.upstream, "_fresh", own_requests)
    monkeypatch.setattr(transport, "_CONNECT_SECONDS", 1)
    monkeypatch.setattr("aiohappyeyeballs.start_connection", never)
    calls = burst(agent, 8)
    assert ({call.status_code for call in calls}, len(tries)) == ({502}, 1)
    assert agent.metric("rollfit_upstreams", state="down") == 1


def test_a_call_waits_for_a_file_and_else_names_the_limit(on_connect, serve, monkeypatch):
    agent = serve()
    monkeypatch.setattr(transport, "_CONNECT_SECONDS", 2)
    on_connect += [run_out_of_files] * 1000
    assert "raise the hard limit of `ulimit -n`" in agent.chat().json()["error"]["message"]
    assert agent.metric("rollfit_upstreams", state="up") == 1
    monkeypatch.setattr(transport, "_CONNECT_SECONDS", 60)
    del on_connect[2:]
    assert agent.chat().status_code == 200
