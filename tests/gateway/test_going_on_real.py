"""On real vLLM, a reply that outlives an update equals the uncut one, with the right logprobs."""

import asyncio
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rollfit.core import middleware
from rollfit.upstream.transport import Transport
from tests.middleware import chats
from tests.support.by_heart import CALLS, CHAT, REASONING, TEXT
from tests.support.replies import APIS, ask
from tests.support.servers import MODEL, fetch, wait_for

EXACT = 1e-3  # the logprobs of the two models are 0.3 apart
KINDS = list(itertools.product(APIS, [False, True]))


def recite(gateway, api, stream, rollout, **fields):
    root = f"{gateway.url}/rollouts/{rollout}"
    fields |= {"temperature": 0, "tools": CHAT["tools"]}
    return ask(api, root, CHAT["model"], CHAT["messages"], stream=stream, **fields)


def said(seen, stream):
    """Under load, vLLM 0.24 loses white space after `</think>`, in uncut streams too."""
    return seen._replace(text=seen.text.lstrip()).said if stream else seen.said


def control(gateway, route, **body):
    return gateway.post(f"/rollfit/{route}", json=body).raise_for_status().json()


def versions_of(call):
    (choice,) = call["choices"]
    whole = [{"tokens": call["reply_tokens"], "weight_version": call["weight_version"]}]
    segments = choice["segments"] or whole
    return [each["weight_version"] for each in segments for _ in range(each["tokens"])]


class Cutter(Transport):
    """Has vLLM end a call at the token that it names, and passes that off as an abort.

    vLLM parses both endings alike. So where it hides an abort behind `tool_calls`, it does here.
    """

    def __init__(self):
        super().__init__(reuses_connections=False)
        self.waiting = 0
        self.hidden = 0
        self.may_abort = asyncio.Event()

    async def handle_async_request(self, request):
        body = json.loads(await request.aread() or b"{}")
        cut = body.get("vllm_xargs", {}).get("cut")
        if cut is None or "reply_ids" in body.get(middleware.FIELD, {}):
            return await super().handle_async_request(request)
        short = httpx.Request("POST", request.url, json=body | {"max_completion_tokens": cut})
        data = await (await super().handle_async_request(short)).aread()
        self.waiting += 1
        self.hidden += b'"finish_reason":"tool_calls"' in data
        await self.may_abort.wait()
        data = data.replace(b'"finish_reason":"length"', b'"finish_reason":"abort"')
        return httpx.Response(200, content=data)


@pytest.mark.parametrize(("api", "stream"), KINDS)
def test_a_reply_that_is_cut_at_any_token_equals_the_uncut_one(serve, reciter, api, stream):
    cutter = Cutter()
    gateway = serve(reciter.url, transport=cutter, lean_replies=True)  # as under a plug-in
    control(gateway, "resume", weight_version=0)
    uncut = recite(gateway, api, stream, "uncut")
    assert (uncut.reasoning.strip(), uncut.text.strip()) == (REASONING, TEXT)
    assert uncut.calls == [(call["name"], call["arguments"]) for call in CALLS]
    (whole,) = gateway.call()["choices"]
    tokens = len(whole["token_ids"])
    cuts = range(1, tokens, 1 if api == "chat" else 6)  # the other two are made from chat's
    with ThreadPoolExecutor(len(cuts)) as pool:
        running = {
            cut: pool.submit(recite, gateway, api, stream, cut, vllm_xargs={"cut": cut})
            for cut in cuts
        }
        try:
            wait_for(lambda: cutter.waiting == len(cuts), 120)
            control(gateway, "pause", timeout=0)
        finally:
            gateway.loop.call_soon_threadsafe(cutter.may_abort.set)
        assert control(gateway, "pause")["drained"]
        control(gateway, "resume", weight_version=1)
    records = {call["rollout_id"]: call for call in gateway.calls(len(cuts) + 1)}
    assert len(records) == len(cuts) + 1
    for cut in cuts:
        seen, call = running[cut].result(), records[str(cut)]
        (choice,) = call["choices"]
        assert said(seen, stream) == said(uncut, stream), cut
        assert seen.call_ids == [each["id"] for each in choice["tool_calls"]], cut
        assert (choice["reasoning"], choice["text"]) == (seen.reasoning, seen.text), cut
        assert (choice["token_ids"], choice["finish_reason"]) == (whole["token_ids"], "tool_calls")
        assert versions_of(call) == [0] * cut + [1] * (tokens - cut)
    assert cutter.hidden or stream, "no abort looked like a finished tool call"


class Trainer:
    """Even versions are one model's weights, and odd ones the other's."""

    def __init__(self, gateway, reciter):
        self.gateway, self.reciter = gateway, reciter
        self.version = 0
        control(gateway, "resume", weight_version=0)

    def update(self, mode):
        control(self.gateway, "pause", timeout=0)
        fetch(f"{self.reciter.url}/pause?mode={mode}&clear_cache=true", {})
        self.version += 1
        self.reciter.load(self.reciter.weights(self.version % 2))
        time.sleep(0.5)  # a real model takes far longer to load
        fetch(f"{self.reciter.url}/resume", {})
        control(self.gateway, "resume", weight_version=self.version)

    def error(self, call):
        """The largest difference of a logprob from that of the version that its token has."""
        (choice,) = call["choices"]
        ids = call["prompt_token_ids"], choice["token_ids"]
        own = [self.reciter.logprobs(self.reciter.weights(seed), *ids) for seed in (0, 1)]
        tokens = enumerate(zip(versions_of(call), choice["logprobs"], strict=True))
        known = [(at, version, logprob) for at, (version, logprob) in tokens if version is not None]
        return max((abs(own[version % 2][at] - value) for at, version, value in known), default=0)


@pytest.fixture
def trainer(serve, reciter):
    reciter.load(reciter.weights(0))
    yield Trainer(serve(reciter.url), reciter)
    fetch(f"{reciter.url}/resume", {})
    reciter.load(reciter.weights(0))


def test_each_side_of_a_real_abort_has_the_logprobs_of_its_own_weights(trainer):
    gateway = trainer.gateway
    uncut = {kind: recite(gateway, *kind, "uncut") for kind in KINDS}
    seconds = gateway.calls()[-1]["timing"]["upstream"]
    left = set(KINDS)
    # Where an abort lands is a matter of timing, so each kind of call is tried until one has.
    for attempt in range(20):
        with ThreadPoolExecutor(len(left)) as pool:
            running = {kind: pool.submit(recite, gateway, *kind, attempt) for kind in left}
            time.sleep(seconds * (attempt % 5 + 2) / 6)
            trainer.update("abort")
        for api, stream in left:
            assert said(running[api, stream].result(), stream) == said(uncut[api, stream], stream)
        for call in gateway.calls(len(left), rollout_id=attempt):
            assert trainer.error(call) < EXACT
            if "continued" in call["notes"]:
                assert set(versions_of(call)) == {trainer.version - 1, trainer.version}
                left.remove((call["api"], call["stream"]))
        if not left:
            break
    assert not left


def test_a_suspended_stream_changes_its_version_where_the_weights_did(trainer):
    body = CHAT | {"stream": True, "ignore_eos": True, "max_tokens": 400}
    with trainer.gateway.stream("POST", "/v1/chat/completions", json=body) as response:
        trainer.update("keep")
        response.read()
    call = trainer.gateway.call()
    assert (call["notes"], call["reply_tokens"]) == (["spans_update"], 400)
    assert set(versions_of(call)) >= {0, 1}
    assert trainer.error(call) < EXACT


@pytest.mark.parametrize("stream", [False, True])
def test_the_fake_goes_on_as_the_middleware_does(fake, reciter, stream):
    fake.configure(middleware=True, version="0.32.0")
    for server, model in ((fake, MODEL), (reciter, CHAT["model"])):
        assert middleware.is_announced(json.dumps(fetch(server.url + middleware.PATH)).encode())
        asked = {"model": model, "stream": stream}
        whole = chats.ask(server, **asked)
        so_far = {"reply_ids": whole["ids"][:2], "reply_logprobs": [-7.0, -8.0]}
        so_far["prompt_ids"] = whole["prompt_ids"][1:]
        again = chats.ask(server, **asked, rollfit=so_far)
        assert (again["prompt_ids"], again["logprobs"][:2]) == (so_far["prompt_ids"], [-7, -8])
        assert (again["ids"], again["content"]) == (whole["ids"], whole["content"])
        counts = [again["usage"][name] for name in ("prompt_tokens", "completion_tokens")]
        assert counts == [len(so_far["prompt_ids"]), len(whole["ids"])]
        assert chats.post(server, **asked, rollfit=so_far, presence_penalty=1).status_code == 400
