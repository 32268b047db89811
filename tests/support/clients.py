"""What tests use to talk to a gateway and to the fake upstream."""

import json
import socket

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import MODEL, admin_headers, fetch, wait_for
from tests.support.words import user, w

CHAT = "/v1/chat/completions"
_PIECE = {"choices": [{"index": 0, "delta": {"content": "a" * 100_000}, "token_ids": [5]}]}
FLOOD = {"events": [json.dumps(_PIECE)] * 100}  # a stream of more than sockets' buffers hold
_TEMPLATE_TOKENS = 30  # SmolLM2's default system message and markers, around one user message


def padded(tokens):
    """Messages that SmolLM2 renders to exactly this many tokens."""
    return [user(w(tokens - _TEMPLATE_TOKENS))]


def events(response):
    lines = [line for line in response.content.split(b"\n") if line.startswith(b"data: ")]
    return ["[DONE]" if line == b"data: [DONE]" else json.loads(line[6:]) for line in lines]


def unread_request(port, body, *, path=CHAT, withheld=0):
    """A socket on which this request has been sent, but for its last `withheld` bytes."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: rollfit\r\ncontent-length: {len(data)}\r\n\r\n"
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(120)
    client.connect(("127.0.0.1", port))
    client.sendall(head.encode() + data[: len(data) - withheld])
    return client


def _as_admin(request):
    for name, value in admin_headers(str(request.url)).items():
        request.headers.setdefault(name, value)
    return request


class Agent(httpx.Client):
    """It plays the trainer too: on /rollfit/ routes it sends the key that the gateway has made."""

    def __init__(self, url, **options):
        options.setdefault("auth", _as_admin)
        super().__init__(base_url=url, timeout=300, verify=False, **options)
        self.url = url

    def chat(self, messages=None, *, rollout=None, headers=None, path=CHAT, **fields):
        body = {"model": MODEL, "messages": messages or [user("Hi.")], **fields}
        prefix = f"/rollouts/{rollout}" if rollout else ""
        return self.post(prefix + path, json=body, headers=headers)

    def sdk(self, prefix="", **options):
        options = {"api_key": "EMPTY", "max_retries": 0, **options}
        return openai.OpenAI(base_url=f"{self.url}{prefix}/v1", **options)

    def calls(self, at_least=0, **query):
        def read():
            found, after = [], 0
            while True:
                params = query | {"after": after, "limit": 1000}
                page = self.get("/rollfit/calls", params=params).raise_for_status().json()
                if not page["calls"]:
                    return [found] if len(found) >= at_least else None
                found, after = found + page["calls"], page["next"]

        return wait_for(read)[0]

    def call(self):
        """The one record."""
        (call,) = self.calls(1)
        return call

    def open(self, rollout_id=None, **fields):
        return self.post("/rollfit/rollouts", json={"rollout_id": rollout_id, **fields})

    def finish(self, rollout_id, **fields):
        return self.post(f"/rollfit/rollouts/{rollout_id}/finish", json=fields)

    def discard(self, **fields):
        return self.post("/rollfit/discard", json=fields)

    def rollouts(self, **query):
        params = query | {"limit": 1000}
        return self.get("/rollfit/rollouts", params=params).raise_for_status().json()["rollouts"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"no metric {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


class Fake:
    def __init__(self, server):
        self.server, self.url = server, server.url

    def reset(self):
        fetch(f"{self.url}/fake/reset", {})
        return self

    def configure(self, **config):
        fetch(f"{self.url}/fake/config", config)

    def script(self, *replies):
        fetch(f"{self.url}/fake/script", replies)

    @property
    def state(self):
        return fetch(f"{self.url}/fake/state")

    @property
    def bodies(self):
        return [request["body"] for request in self.state["requests"]]
