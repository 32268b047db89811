"""Passes everything on to vLLM, but fails the calls that ask for it, as a broken server would."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

FAILING_LIMIT = 3  # as a call's max_tokens


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if json.loads(body or "{}").get("max_tokens") == FAILING_LIMIT:
            reply = httpx.Response(500, json={"error": {"message": "The engine has failed."}})
        else:
            headers = {"content-type": "application/json"}
            reply = self.server.vllm.request(self.command, self.path, content=body, headers=headers)
        self.send_response(reply.status_code)
        self.send_header("content-type", reply.headers.get("content-type", "text/plain"))
        self.send_header("content-length", str(len(reply.content)))
        self.end_headers()
        self.wfile.write(reply.content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def relay(upstream):
    with (
        httpx.Client(base_url=upstream, timeout=600) as vllm,
        _Server(("127.0.0.1", 0), _Handler) as server,
    ):
        server.vllm = vllm
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
