"""A stand-in for vLLM on a real socket, for faults and speed. test_real_vllm.py checks it
against the real one.

It renders with SmolLM2's tokenizer and template, and returns true ids and made-up logprobs. It
refuses an overflow as vLLM 0.20 does, or clamps as 0.32 does with `--version 0.32.0`. From
0.27 it takes a chat's prompt as ids.

A request's own `"fake": {...}` field scripts its reply. So does each entry of a list posted to
/fake/script, which the next calls use up in order. `reply` of /fake/config scripts the rest.
The keys:

    text, tool_calls, reasoning    the reply; tool_calls is [{"name": ..., "arguments": "..."}]
    tokens                         the length of the default reply (4), which the limit may cut
    token_ids, logprobs, finish_reason, completion_tokens, prompt_tokens    replace the true ones
    stop_reason                    the stop string or token that ended it
    routes                         replaces the base64 of its routed experts
    no_ids                         leave the ids out, as a gateway might
    status, body, headers          answer with this instead
    events                         stream these `data:` payloads instead
    delay, chunk_delay             seconds before the reply, and before each chunk
    token_delay                    seconds for each token of a chat; an abort keeps those so far
    wait_at                        a list: after so many tokens, such a chat waits for a pause
    gather                         answer only once this many calls are running
    break_after                    close the connection after this many chunks (0: before any reply)

GET /fake/state gives `requests` (the latest: path, headers, body), `calls`, `running`, `peak`
and `cancelled`, and the `tokens` that it has sampled for chats with `token_delay` or `wait_at`.
rollfit's own probes are no calls, and count only in `probes`. POST /fake/config
changes max_model_len, stated_len, models, tokenize, version, api_key, chat_template, ignores_ids,
refuses_ids, probe (its script), dead (500 for every call), down (close every connection) or stale
(close one that is used again). POST /pause aborts running calls and refuses new ones until /resume.

POST /pause?mode=keep suspends the chats that have `token_delay` or `wait_at`. The number `weights`
of /fake/config is taken off every logprob. With `middleware` there, it has the
routes and fields of rollfit.middleware.

With a number of `experts` there, it gives the routed experts of fake_experts.py, as under
--enable-return-routed-experts. `route_shape` is its layers and its top-k. `route_bytes` of
/fake/state counts their base64.

A probe's logprobs follow a temperature near 0, unless /fake/config has `raw_logprobs`. With
`rendered_sampling` there, /v1/completions/render gives those fields.

More faults of /fake/config:

    hang        true: calls, probes and running streams wait until it is switched off
    stall       true: calls get the headers of a 200 and no more, and break when it is switched off
    hang_paths  other requests that wait, such as ["/v1/models", "/tokenize"]
    started_at  the start of its process that /metrics gives
    fail_paths  requests that get a status in place of an answer, such as {"/version": 500}

`paths` in /fake/state counts the requests for each path.
"""

import argparse
import asyncio
import collections
import contextlib
import functools
import itertools
import json
import resource
import time
import uuid
import weakref

import msgspec
from aiohttp import web

from rollfit.core import middleware
from tests.support import fake_experts
from tests.support.servers import MODEL

_STARTED_AT = time.time()


def error(status, message):
    body = {"error": {"message": message, "type": "Error", "param": None, "code": status}}
    return web.json_response(body, status=status)


def stretches_of(weights):
    """Each token's weights, as vLLM's `weight_versions`."""
    found = []
    for label, tokens in itertools.groupby(weights):
        start = found[-1]["end"] if found else 0
        found.append({"version": str(label), "start": start, "end": start + len(list(tokens))})
    return found


class Fake:
    def __init__(self, options):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.encode = functools.lru_cache(4096)(
            lambda text: self.tokenizer.encode(text, add_special_tokens=False)
        )
        self.decode = functools.lru_cache(None)(lambda i: self.tokenizer.decode([i]))
        self.defaults = options
        self.changed = asyncio.Event()
        self.reset()
        self.running, self.connections = 0, weakref.WeakSet()

    def reset(self):
        self.config = dict(self.defaults)
        self.script, self.requests = collections.deque(), collections.deque(maxlen=50)
        self.calls = self.peak = self.cancelled = self.probes = self.tokens = 0
        self.paused, self.gathered = asyncio.Event(), asyncio.Event()
        self.is_suspended = False
        self.pauses = self.route_bytes = 0
        self.paths = collections.Counter()
        self.configure({})

    def configure(self, changes):
        self.config |= changes
        self.changed.set()
        self.changed.clear()

    async def wait_while(self, holds):
        while holds():
            await self.changed.wait()

    @property
    def version(self):
        return tuple(map(int, self.config["version"].split(".")))

    def prompts(self, body):
        if "messages" not in body:
            prompt = body["prompt"]
            several = isinstance(prompt, list) and not isinstance(prompt[0], int)
            prompts = prompt if several else [prompt]
            return [self.encode(p) if isinstance(p, str) else p for p in prompts]
        if ids := self.given_ids(body):
            return [ids]
        messages = []
        for message in body["messages"]:
            content = message.get("content") or ""
            if isinstance(content, list):  # an image takes 20 tokens
                parts = [part.get("text", " pixel" * 20) for part in content]
                content = "\n".join(filter(None, parts))
            messages.append({**message, "content": content})
        text = self.tokenizer.apply_chat_template(
            messages,
            tools=body.get("tools"),
            chat_template=self.config["chat_template"],
            **(body.get("chat_template_kwargs") or {})
            | {name: body[name] for name in ["reasoning_effort"] if name in body},
            tokenize=False,
            add_generation_prompt=body.get("add_generation_prompt", True),
            continue_final_message=body.get("continue_final_message", False),
        )
        return [self.encode(text)]

    def own_fields(self, body):
        """Those of the middleware."""
        return body.get(middleware.FIELD, {}) if self.config.get("middleware") else {}

    def given_ids(self, body):
        if self.own_fields(body).get("reply_ids") and body.get("presence_penalty"):
            raise ValueError("A reply with a presence penalty cannot go on.")
        if ids := self.own_fields(body).get("prompt_ids"):
            return ids
        ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        if ids is None or self.version < (0, 27) or self.config.get("ignores_ids"):
            return None
        if self.config.get("refuses_ids"):
            raise ValueError("kv_transfer_params is not allowed")
        if body.get("echo") or body.get("return_prompt_text"):
            return None
        if not ids or not all(0 <= i < len(self.tokenizer) for i in ids):
            raise ValueError("Token id is out of vocabulary")
        return ids

    def overflow(self, length, limit):
        window = self.config["max_model_len"]
        start = f"This model's maximum context length is {window} tokens. However, "
        if (limit or 0) > window:
            return f"max_tokens={limit} cannot be greater than max_model_len={window}."
        if self.version < (0, 32) and length + (limit or 0) > window:
            return f"{start}you requested {limit or 0} output tokens and your prompt contains " + (
                f"at least {window - (limit or 0) + 1} input tokens."
            )
        if length > window:
            return f"{start}your prompt contains at least {window + 1} input tokens."
        if length == window or (limit is not None and limit < 1):
            return "max_tokens must be at least 1, got 0. (parameter=max_tokens, value=0)"
        return None

    def sample(self, script, room):
        calls = script.get("tool_calls")
        text = script.get("text", "" if calls else " word" * (script.get("tokens", 4) - 1))
        ids = [*self.encode(text + (json.dumps(calls) if calls else "")), 2]
        ids = script.get("token_ids", ids)
        finish = "tool_calls" if calls else "stop"
        if len(ids) > room:
            ids, finish, calls = ids[:room], "length", None
        pieces = ["" if calls or i == 2 else self.decode(i) for i in ids]
        if calls and text:
            pieces[0] = text
        logprobs = script.get("logprobs") or list(map(self.logprob, ids))
        return ids, pieces, logprobs, calls, script.get("finish_reason", finish)

    def logprob(self, token):
        """Its whole part shows which weights sampled it."""
        return -((token % 7) + 1) / 8 - self.config.get("weights", 0)

    def choice(self, body, script, index, ids, pieces, logprobs, calls, finish, field="message"):
        choice = {"index": index, "finish_reason": finish, "logprobs": None}
        if finish and "stop_reason" in script:
            choice["stop_reason"] = script["stop_reason"]
        as_ids = body.get("return_tokens_as_token_ids")
        tokens = [f"token_id:{i}" if as_ids else self.decode(i) for i in ids]
        if "messages" in body:
            choice[field] = {"content": "".join(pieces) or (None if calls else "")}
            if field == "message":
                choice[field] |= {"role": "assistant", "reasoning": script.get("reasoning")}
            if calls:
                choice[field]["tool_calls"] = [
                    {"index": i, "id": f"call-{uuid.uuid4().hex}", "type": "function"}
                    | {"function": call}
                    for i, call in enumerate(calls)
                ]
            if body.get("logprobs"):
                content = [
                    {"token": token, "logprob": logprob, "bytes": None, "top_logprobs": []}
                    for token, logprob in zip(tokens, logprobs, strict=False)
                ]
                choice["logprobs"] = {"content": content}
                if self.own_fields(body).get("bare_logprobs"):
                    numbers = [each["logprob"] for each in content]
                    choice["logprobs"] = {"content": None, "token_logprobs": numbers}
        else:
            choice["text"] = "".join(pieces)
            if body.get("logprobs") is not None:
                choice["logprobs"] = {"tokens": tokens, "token_logprobs": logprobs}
        return choice | ({"token_ids": ids} if self.gives_ids(body, script) else {})

    def routed(self, body, script, prompt, ids, weights=None):
        """The field for a choice that has finished."""
        own = self.own_fields(body)
        earlier, wanted = len(own.get("reply_ids", ())), own.get(middleware.ROUTES)
        experts = self.config.get("experts")
        if not experts or len(ids) <= earlier or (body.get("stream") and wanted is None):
            return {}
        start = body.get("routed_experts_prompt_start", 0) if self.version >= (0, 32) else 0
        if wanted is not None:
            start = fake_experts.first_token(wanted, prompt, earlier)
        weights = self.config.get("weights", 0) if weights is None else weights
        shape = self.config.get("route_shape", (fake_experts.LAYERS, fake_experts.TOP_K))
        array = fake_experts.routes(prompt + ids, weights, experts, shape)
        text = fake_experts.encoded(array[start:])
        self.route_bytes += len(text)
        return {"routed_experts": script.get("routes", text)}

    def gives_ids(self, body, script):
        able = self.version >= (0, 10, 2) and not script.get("no_ids")
        return able and body.get("return_token_ids")

    async def generate(self, request):
        body = await request.json()
        headers = {name.lower(): value for name, value in request.headers.items()}
        if headers.get("x-request-id", "").startswith("rollfit-probe-"):
            self.probes += 1
            is_cold = 0 < body.get("temperature", 1) < 0.1 and not self.config.get("raw_logprobs")
            script = {"logprobs": [0.0] * 4} if is_cold else {}
            return await self.answer(request, body, self.config.get("probe") or script)
        self.requests.append({"path": request.raw_path, "headers": headers, "body": body})
        script = (
            self.script.popleft() if self.script else body.get("fake", self.config.get("reply", {}))
        )
        self.calls += 1
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            return await self.answer(request, body, script)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.running -= 1

    async def sleep(self, seconds):
        """True if a pause came first."""
        if seconds:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.paused.wait(), seconds)
                return True
        return False

    async def answer(self, request, body, script):
        await self.wait_while(lambda: self.config.get("hang"))
        if self.config.get("stall"):
            response = web.StreamResponse()
            await response.prepare(request)
            await self.wait_while(lambda: self.config.get("stall"))
            request.transport.close()
            return response
        if self.config.get("dead"):
            return error(500, "The server had an error while processing your request.")
        if self.paused.is_set():
            return error(503, "Generation is paused. Please retry after it resumes.")
        if script.get("break_after") == 0:
            await self.sleep(script.get("delay"))
            request.transport.close()
            return web.Response()
        if "gather" in script:
            if self.running >= script["gather"]:
                self.gathered.set()
                self.gathered.clear()
            else:
                await self.gathered.wait()
        if "status" in script:
            text = script.get("body", "")
            text = text if isinstance(text, str) else json.dumps(text)
            return web.Response(status=script["status"], text=text, headers=script.get("headers"))
        if "events" in script:
            return await self.stream(request, script, script["events"])
        listed = [card["id"] for card in self.cards()]
        if listed and body.get("model", listed[0]) not in listed:
            return error(404, f"The model `{body['model']}` does not exist.")
        try:
            prompts = self.prompts(body)
            limit = body.get("max_completion_tokens")
            limit = (
                body.get("max_tokens", None if "messages" in body else 16)
                if limit is None
                else limit
            )
            limit = None if limit is None else int(limit)
            count = range(int(body.get("n") or 1))[:128]
        except Exception as problem:
            return error(400, str(problem))
        if message := self.overflow(max(map(len, prompts)), limit):
            return error(400, message)
        if await self.sleep(script.get("delay")):
            script = {**script, "finish_reason": "abort", "tokens": 1}
        window = self.config["max_model_len"]
        samples = [
            (prompt, self.sample(script, min(limit or window, window - len(prompt))))
            for prompt in prompts
            for _ in count
        ]
        usage = {
            "prompt_tokens": script.get("prompt_tokens", sum(map(len, prompts))),
            "completion_tokens": script.get(
                "completion_tokens", sum(len(s[0]) for _, s in samples)
            ),
        }
        usage["total_tokens"] = sum(usage.values())
        chat = "messages" in body
        head = {"id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}", "created": 1}
        head |= {"model": body.get("model", MODEL), "object": "text_completion"}
        if chat and body.get("stream"):
            head |= {"object": "chat.completion.chunk"}
        is_paced = script.keys() & {"token_delay", "wait_at"} or self.own_fields(body).get(
            "reply_ids"
        )
        if chat and is_paced and len(samples) == 1:
            return await self.paced(request, body, script, head, *samples[0])
        if body.get("stream"):
            return await self.stream(
                request, script, self.chunks(body, script, head, samples, usage)
            )
        choices = [self.choice(body, script, i, *sample) for i, (_, sample) in enumerate(samples)]
        for choice, (prompt, sample) in zip(choices, samples, strict=True):
            choice |= self.routed(body, script, prompt, sample[0])
        return self.plain(body, script, head, choices, samples, usage)

    def plain(self, body, script, head, choices, samples, usage):
        chat = "messages" in body
        reply = head | {"choices": choices, "usage": usage, "fake_extra": True}
        reply |= {"object": "chat.completion"} if chat else {}
        if self.gives_ids(body, script):
            for holder, (prompt, _) in zip([reply] if chat else choices, samples, strict=False):
                holder["prompt_token_ids"] = prompt
        return web.json_response(reply, dumps=functools.partial(json.dumps, separators=",:"))

    async def paced(self, request, body, script, head, prompt, sample):
        """A chat that is sampled token by token, so that a pause finds it half done."""
        ids, pieces, logprobs, calls, finish = sample
        earlier = self.own_fields(body).get("reply_logprobs", [])
        logprobs = earlier + logprobs[len(earlier) :]
        usage = {"prompt_tokens": len(prompt)}
        samples = [(prompt, (ids, pieces, logprobs, calls, finish))]
        events = self.chunks(body, script, head, samples, usage)  # each is made when it is taken
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})

        async def write(event):
            if body.get("stream"):
                await stream.prepare(request)
                data = event if isinstance(event, str) else json.dumps(event)
                with contextlib.suppress(ConnectionError):
                    await stream.write(f"data: {data}\n\n".encode())

        await write(next(events))
        weights = []
        count = len(ids)
        for step in range(len(ids)):
            if step >= len(earlier):
                waits = step in script.get("wait_at", ()) and (weights or not earlier)
                if await self.is_aborted_in(script.get("token_delay"), waits):
                    count, calls, finish = step, None, "abort"
                    break
                weights.append(self.config.get("weights", 0))
                logprobs[step] = self.logprob(ids[step])
                self.tokens += 1
            if step < len(ids) - 1:
                await write(next(events))
        usage |= {"completion_tokens": count, "total_tokens": len(prompt) + count}
        more = self.routed(body, script, prompt, ids[:count], *weights[:1])
        if self.version >= (0, 35) and body.get("return_weight_versions") and not earlier:
            more["weight_versions"] = stretches_of(weights)
        if not body.get("stream"):
            parts = (values[:count] for values in (ids, pieces, logprobs))
            choice = self.choice(body, script, 0, *parts, calls, finish) | more
            return self.plain(body, script, head, [choice], samples, usage)
        last = next(events)
        if finish == "abort":
            last["choices"] = [self.choice(body, script, 0, [], [], [], None, finish, "delta")]
        last["choices"][0] |= more
        await write(last)
        for event in events:
            if event == "[DONE]" or not event["choices"]:
                await write(event)
        return stream

    async def is_aborted_in(self, seconds, waits):
        """The time of one token, and of any suspension."""
        pauses = self.pauses
        await self.wait_while(lambda: waits and self.pauses == pauses)
        await self.sleep(seconds)
        await self.wait_while(lambda: self.is_suspended)
        return self.paused.is_set()

    def chunks(self, body, script, head, samples, usage):
        with_ids = self.gives_ids(body, script)
        for index, (prompt, _) in enumerate(samples if "messages" in body else ()):
            delta = {"role": "assistant", "content": "", "reasoning": script.get("reasoning")}
            role = head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
            yield role | ({"prompt_token_ids": prompt} if with_ids else {})
        for step in range(max(1, *(len(sample[0]) for _, sample in samples))):
            for index, (prompt, (ids, pieces, logprobs, calls, finish)) in enumerate(samples):
                if step >= max(1, len(ids)):
                    continue
                end = (calls, finish) if step >= len(ids) - 1 else (None, None)
                parts = (values[step : step + 1] for values in (ids, pieces, logprobs))
                choice = self.choice(body, script, index, *parts, *end, field="delta")
                if with_ids and step == 0 and "messages" not in body:
                    choice["prompt_token_ids"] = prompt
                if end[1] and not script.keys() & {"token_delay", "wait_at"}:
                    choice |= self.routed(body, script, prompt, ids)
                yield head | {"choices": [choice]}
        if (body.get("stream_options") or {}).get("include_usage"):
            yield head | {"choices": [], "usage": usage}
        yield "[DONE]"

    async def stream(self, request, script, events):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for sent, event in enumerate(events):
            await self.wait_while(lambda: self.config.get("hang"))
            if sent == script.get("break_after"):
                await asyncio.sleep(0.05)
                request.transport.close()
                break
            if await self.sleep(script.get("chunk_delay")):
                event = {"choices": [{"index": 0, "delta": {}, "finish_reason": "abort"}]}
            data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
            with contextlib.suppress(ConnectionError):
                await response.write(f"data: {data}\n\n".encode())
        return response

    def cards(self):
        window = self.config.get("stated_len") or self.config["max_model_len"]
        default = [{"id": MODEL, "object": "model", "root": MODEL, "max_model_len": window}]
        return self.config.get("models", default) or []

    async def tokenize(self, request):
        if not self.config["tokenize"]:
            raise web.HTTPNotFound
        if self.config["tokenize"] == "once":
            self.config["tokenize"] = "broken"
        elif self.config["tokenize"] == "broken":
            raise web.HTTPInternalServerError
        try:
            (tokens,) = self.prompts(await request.json())
        except Exception as problem:
            return error(400, str(problem))
        return web.json_response({"count": len(tokens), "tokens": tokens})

    async def other(self, request):
        path = request.path
        if path == "/fake/state":
            names = ("calls", "running", "peak", "cancelled", "probes", "paths", "tokens")
            names += ("route_bytes",)
            state = {name: getattr(self, name) for name in names}
            return web.json_response(state | {"requests": list(self.requests)})
        if path == "/v1/models" and self.cards():
            return web.json_response({"object": "list", "data": self.cards()})
        if path == "/version":
            return web.json_response({"version": self.config["version"]})
        if path == "/v1/completions/render" and "rendered_sampling" in self.config:
            return web.json_response([{"sampling_params": self.config["rendered_sampling"]}])
        if path == middleware.PATH and self.config.get("middleware"):
            return web.json_response(msgspec.to_builtins(middleware.Announcement("0")))
        if path == "/metrics":
            started_at = self.config.get("started_at", _STARTED_AT)
            return web.Response(text=f"process_start_time_seconds {started_at:.11e}\n")
        if path == "/fake/script":
            self.script.extend(await request.json())
        elif path == "/fake/config":
            self.configure(await request.json())
        elif path == "/fake/reset":
            self.reset()
        elif path in ("/pause", "/resume"):
            self.pauses += path == "/pause"
            self.is_suspended = request.query.get("mode") == "keep"
            (self.paused.set if path == "/pause" and not self.is_suspended else self.paused.clear)()
            self.configure({})
        elif path.endswith("/events"):
            return web.json_response({"path": path, "event": await request.json()}, status=201)
        elif path != "/health":
            return web.json_response({"detail": "Not Found"}, status=404)
        return web.json_response({})

    async def route(self, request):
        stale = self.config.get("stale") and request.transport in self.connections
        if (stale or self.config.get("down")) and not request.path.startswith("/fake"):
            request.transport.close()
            return web.Response()
        self.connections.add(request.transport)
        self.paths[request.path] += 1
        await self.wait_while(lambda: request.path in (self.config.get("hang_paths") or ()))
        if status := (self.config.get("fail_paths") or {}).get(request.path):
            return error(status, "This path fails.")
        key = self.config["api_key"]
        offered = request.headers.get("authorization")
        if key and request.path.startswith("/v1") and offered != f"Bearer {key}":
            return web.json_response({"error": f"Unauthorized: {offered}"}, status=401)
        if request.path.endswith("/completions"):
            return await self.generate(request)
        return await (self.tokenize if request.path == "/tokenize" else self.other)(request)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--max-model-len", type=int, default=256)
    parser.add_argument("--version", default="0.20.2")
    parser.add_argument("--api-key")
    parser.add_argument("--middleware", action="store_true")
    parser.add_argument("--chat-template", type=lambda path: open(path).read())  # noqa: SIM115
    options = vars(parser.parse_args()) | {"tokenize": True}
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    app = web.Application(client_max_size=1 << 28)
    app.router.add_route("*", "/{path:.*}", Fake(options).route)
    web.run_app(
        app,
        host="127.0.0.1",
        port=options["port"],
        backlog=8192,
        keepalive_timeout=5,  # as vLLM's
        handler_cancellation=True,
        shutdown_timeout=0.1,
        access_log=None,
    )


if __name__ == "__main__":
    main()
