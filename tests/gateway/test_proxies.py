"""A proxy stands between the gateway and its server, and answers or compresses in its own way."""

import gzip
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import zstandard

from tests.support.servers import wait_for

PAGE = b"<html><head><title>400 Bad Request</title></head><body>nginx</body></html>"
COMPRESS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}


class Proxy(BaseHTTPRequestHandler):
    def do_POST(self):
        proxy = self.server
        proxy.paths.append(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path.startswith(proxy.intercepts):
            self.answer(*proxy.own_answer)
            return
        url = proxy.upstream + self.path
        passed = proxy.client.request(self.command, url, content=body)
        if proxy.encoding:
            data = COMPRESS[proxy.encoding](passed.content)
            self.answer(passed.status_code, data, {"content-encoding": proxy.encoding})
        else:
            self.answer(passed.status_code, passed.content, {})

    do_GET = do_POST

    def answer(self, status, data, headers):
        self.send_response(status)
        for name, value in (headers | {"content-length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(fake):
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server, httpx.Client() as server.client:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.upstream, server.paths = fake.url, []
        server.intercepts, server.own_answer, server.encoding = (), None, None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def failure(agent, **fields):
    """The message of a call that must fail as no fault of the agent's, and get no placeholder."""
    response = agent.chat(**fields)
    call = agent.calls()[-1]
    assert (response.status_code, call["drop_reason"]) == (502, "upstream_error")
    assert not call["placeholder"]
    return response.json()["error"]["message"]


def test_a_redirect_is_named_and_never_followed(serve, proxy):
    agent = serve(proxy.url)
    proxy.intercepts = "/v1/chat"
    for status in 301, 302, 303, 307, 308:
        proxy.own_answer = status, PAGE, {"location": f"{proxy.url}/moved?token=secret"}
        for stream in False, True:
            message = failure(agent, stream=stream)
            assert f"answered {status}, a redirect to '{proxy.url}/moved'" in message
            assert "Give --upstream" in message
    assert not any(path.startswith("/moved") for path in proxy.paths)


def test_a_replica_that_redirects_everything_is_down_and_the_log_says_why_once(
    serve, proxy, caplog
):
    proxy.intercepts, proxy.own_answer = "/", (308, b"", {"location": proxy.url + "/moved"})
    agent = serve(proxy.url, ready=False)
    listing = agent.get("/v1/models")
    assert (listing.status_code, "answered 308" in listing.text) == (502, True)
    wait_for(lambda: proxy.paths.count("/v1/models") >= 3)
    assert agent.metric("rollfit_upstreams", state="down") == 1
    assert caplog.text.count("answered 308, a redirect") == 1


def test_a_redirect_of_a_page_that_no_call_needs_harms_nothing(serve, proxy):
    proxy.intercepts = ("/metrics", "/version")
    proxy.own_answer = 307, b"", {"location": "/metrics/"}
    agent = serve(proxy.url)
    assert agent.chat().status_code == 200
    assert agent.metric("rollfit_upstreams", state="up") == 1


def test_a_proxys_own_400_is_no_refusal_of_the_agents_request(serve, proxy):
    agent = serve(proxy.url)
    proxy.intercepts = "/v1/chat"
    for page in PAGE, b"\n<!DOCTYPE html>\n" + PAGE:
        proxy.own_answer = 400, page, {}
        assert "answered 400 with an HTML page" in failure(agent)


def test_a_proxys_other_pages_keep_their_status(serve, proxy):
    agent = serve(proxy.url)
    proxy.intercepts = "/v1/chat"
    for status in 403, 413, 429, 502:
        proxy.own_answer = status, PAGE.replace(b"400", b"%d" % status), {}
        assert agent.chat().status_code == status
        assert agent.calls()[-1]["drop_reason"] == "upstream_error"


@pytest.mark.parametrize("encoding", COMPRESS)
def test_compressed_lists_replies_streams_and_errors_are_read(serve, proxy, encoding):
    proxy.encoding = encoding
    agent = serve(proxy.url)
    agent.chat().raise_for_status()
    assert agent.chat(stream=True).text.endswith("data: [DONE]\n\n")
    assert [call["outcome"] for call in agent.calls()] == ["passed", "passed"]
    assert agent.get("/v1/models").json()["data"]
    refusal = agent.chat(fake={"status": 429, "body": {"error": {"message": "Later."}}})
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (429, "Later.")
