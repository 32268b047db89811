"""A tiny Qwen3-MoE on real vLLM: a row's routes are those of transformers' own router."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from rollfit.core import middleware
from rollfit.upstream.transport import Transport
from tests.gateway.test_experts import samples_of
from tests.gateway.test_going_on_real import control, versions_of
from tests.support import fake_experts
from tests.support.clients import CHAT, events
from tests.support.servers import MODEL, fetch, wait_for
from tests.support.tiny_experts import LAYERS, NAME, TOP_K
from tests.support.words import assistant, system, user

variant = pytest.mark.variant
START = [system("Be brief."), user("Name a colour.")]
SHORT = {"model": NAME, "max_tokens": 2, "seed": 1}


class Tap(Transport):
    """Counts the tokens whose routes the server sends. It can hide the middleware."""

    def __init__(self, *, shows_middleware=True):
        super().__init__(reuses_connections=False)
        self._shows_middleware = shows_middleware
        self.tokens = 0

    async def handle_async_request(self, request):
        if request.url.path == middleware.PATH and not self._shows_middleware:
            return httpx.Response(404)
        is_agents = START[0]["content"].encode() in await request.aread()  # and so no probe
        response = await super().handle_async_request(request)
        reply = httpx.Response(response.status_code, content=await response.aread())
        if request.url.path == CHAT and is_agents:
            self.tokens += sum(map(len, routes_in(reply)))
        return reply


def choices_in(reply):
    chunks = events(reply)[:-1] if reply.content.startswith(b"data: ") else [reply.json()]
    return [choice for chunk in chunks for choice in chunk["choices"]]


def routes_in(reply):
    texts = [choice.get("routed_experts") for choice in choices_in(reply)]
    return [fake_experts.decoded(text) for text in texts if text]


def play(gateway, streams):
    messages = START
    for stream in streams:
        reply = gateway.chat(messages, rollout="r", stream=stream, **SHORT).raise_for_status()
        assert not routes_in(reply)
        parts = [each.get("delta") or each.get("message") or {} for each in choices_in(reply)]
        text = "".join(part.get("content") or "" for part in parts)
        messages = [*messages, assistant(text), user("And another.")]


def rows_of(gateway):
    return [sample.row for sample in samples_of(gateway)]


def routers_own(moe, row, seed=0):
    return np.array(moe.routes(moe.weights(seed), [*row.prompt, *row.response]))


def assert_routers_own(moe, rows):
    for row in rows:
        np.testing.assert_array_equal(np.sort(row.routed_experts), routers_own(moe, row))


def test_three_turns_have_the_routers_routes_and_each_is_sent_once(serve, moe):
    tap = Tap()
    gateway = serve(moe.url, transport=tap, routed_experts=True, token_in=True)
    play(gateway, streams=[False, True, False])
    (row,) = rows_of(gateway)
    tokens = len(row.prompt) + len(row.response)
    assert (len(row.entries), row.routed_experts.shape) == (3, (tokens - 1, LAYERS, TOP_K))
    assert_routers_own(moe, [row])
    assert tap.tokens == tokens - 1


@variant
@pytest.mark.parametrize("helped_by", ["middleware", "token-in", "neither"])
def test_rendered_prompts_and_servers_without_the_middleware(serve, moe, helped_by):
    shows_middleware = helped_by == "middleware"
    token_in = helped_by == "token-in" and moe.release != "0.24"  # which would need the middleware
    tap = Tap(shows_middleware=shows_middleware)
    gateway = serve(moe.url, transport=tap, routed_experts=True, token_in=token_in)
    play(gateway, streams=[True, False, True])
    calls, rows = gateway.calls(3), rows_of(gateway)
    assert sum(len(row.entries) for row in rows) == 3
    assert_routers_own(moe, rows)
    ran = [call["prompt_tokens"] + call["reply_tokens"] - 1 for call in calls]
    kept = [call["choices"][0]["routes"]["start"] for call in calls]
    assert kept[2] >= calls[1]["prompt_tokens"] - 1
    assert tap.tokens == sum(ran) - (sum(kept) if shows_middleware or token_in else 0)


@variant
@pytest.mark.parametrize("stream", [False, True])
def test_several_choices_and_several_prompts(serve, moe, stream):
    gateway = serve(moe.url, routed_experts=True)
    asked = SHORT | {"stream": stream}
    gateway.chat(START, rollout="r", n=2, **asked).raise_for_status()
    body = asked | {"prompt": [[5, 6, 7], [5, 6, 8, 9]]}
    gateway.post("/rollouts/r/v1/completions", json=body).raise_for_status()
    rows = rows_of(gateway)
    assert len(rows) == 4
    assert_routers_own(moe, rows)


@variant
@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_routes_with_the_reply(serve, moe, stream):
    gateway = serve(moe.url, routed_experts=True)
    whole = gateway.chat(START, **SHORT).json()["choices"][0]["message"]["content"]
    asked = SHORT | {"max_tokens": 6, "stop": [whole[-2:]], "stream": stream}
    gateway.chat(START, rollout="r", **asked).raise_for_status()
    (row,) = rows_of(gateway)
    assert len(row.response) < 6
    assert_routers_own(moe, [row])


@variant
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_goes_on_into_a_stop_string_has_the_routes_of_its_own_tokens(moe, stream):
    body = SHORT | {"messages": START, "temperature": 0, "return_token_ids": True}
    whole = httpx.post(moe.url + CHAT, json=body | {"max_tokens": 3}, timeout=120).json()
    (choice,) = whole["choices"]
    so_far = {"reply_ids": choice["token_ids"][:1], "reply_logprobs": [-1.0]}
    start = len(whole["prompt_token_ids"])
    body |= {"max_tokens": 9, "stop": [choice["message"]["content"][-3:]], "stream": stream}
    body["rollfit"] = so_far | {"routes": {"start": start}}
    reply = httpx.post(moe.url + CHAT, json=body, timeout=120).raise_for_status()
    assert choices_in(reply)[-1]["finish_reason"] == "stop"
    expected = fake_experts.decoded(choice["routed_experts"])[start:]
    np.testing.assert_array_equal(np.sort(routes_in(reply)), np.sort([expected]))


def generated(moe):
    lines = httpx.get(f"{moe.url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if "generation_tokens_total{" in line)


def update(moe, seed):
    """Abort every call. On a CPU, 0.32 garbles the experts that it reloads, so it keeps its own."""
    fetch(f"{moe.url}/pause?mode=abort&clear_cache=true", {})
    if moe.release == "0.24":
        moe.load(moe.weights(seed))
    fetch(f"{moe.url}/resume", {})


@pytest.mark.parametrize("stream", [pytest.param(False, marks=variant), True])
def test_the_tokens_from_before_a_real_abort_keep_their_routes(serve, moe, stream, request):
    new_seed = 1 if moe.release == "0.24" else 0
    moe.weights(new_seed)  # built now, so that the pause is short
    request.addfinalizer(lambda: update(moe, seed=0))
    gateway = serve(moe.url, routed_experts=True)
    control(gateway, "resume", weight_version=0)
    tokens = {"0.24": 400, "0.32": 8}[moe.release]  # which last long enough to be aborted
    asked = SHORT | {"rollout": "r", "stream": stream, "max_tokens": tokens}
    before = generated(moe)
    running = ThreadPoolExecutor(1).submit(gateway.chat, START, **asked)
    wait_for(lambda: generated(moe) >= before + 2, 120)
    control(gateway, "pause", timeout=0)
    update(moe, new_seed)
    control(gateway, "resume", weight_version=1)
    running.result().raise_for_status()

    call, (row,) = gateway.call(), rows_of(gateway)
    assert call["notes"] == ["continued", "spans_update"]
    cut = len(row.prompt) + versions_of(call).count(0) - 1
    old, new = routers_own(moe, row), routers_own(moe, row, new_seed)
    np.testing.assert_array_equal(np.sort(row.routed_experts), [*old[:cut], *new[cut:]])


@pytest.mark.parametrize(
    ("stream", "wanted"),
    [
        (False, None),
        *(pytest.param(*each, marks=variant) for each in [(True, None), (False, {"start": 999})]),
        (True, {"start": 1, "known_ids": [5, 6, 7, 9]}),
    ],
)
def test_the_fake_gives_as_many_routes_as_vllm(fake, moe, stream, wanted):
    fake.configure(experts=16, middleware=True, version=f"{moe.release}.0")
    body = {"messages": START, "max_tokens": 1, "stream": stream}
    body |= {"routed_experts_prompt_start": 2}
    body["rollfit"] = {"prompt_ids": [5, 6, 7, 8, 9]} | ({"routes": wanted} if wanted else {})
    found = []
    for server, model in ((fake, MODEL), (moe, NAME)):
        reply = httpx.post(server.url + CHAT, json=body | {"model": model}, timeout=120)
        found.append([(len(each), each.dtype) for each in routes_in(reply.raise_for_status())])
    assert found[0] == found[1]
