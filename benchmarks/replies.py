"""vLLM's chat replies, whole and streamed, with true token ids, put together from cached parts."""

import functools
import random
import time
import uuid
from collections.abc import Iterator

import numpy as np
from msgspec import Raw, Struct, json, to_builtins

from benchmarks.model import NAME, REPLY_TOKENS, Model, Reply

_SYSTEM = {"role": "system", "content": "-"}


class Function(Struct, frozen=True):
    name: str
    arguments: str


class ToolCall(Struct, frozen=True):
    function: Function


class Message(Struct, frozen=True):
    """What the template reads. It is a cache key, however a gateway orders or escapes its JSON."""

    role: str
    content: str | None = None
    tool_calls: tuple[ToolCall, ...] | None = None


class GivenPrompt(Struct):
    prompt_token_ids: Raw


class Request(Struct):
    messages: list[Message]
    tools: Raw = Raw(b"null")
    seed: int = 0
    priority: int = 0
    stream: bool = False
    kv_transfer_params: GivenPrompt | None = None

    def __post_init__(self) -> None:
        self.seed = self.seed or self.priority


class Replies:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._preamble = len(model.render([_SYSTEM]))
        self._ending = self._ids(model.render([_SYSTEM], prompt=True)[self._preamble :])
        self._first = functools.lru_cache(64)(self._first_message)
        self._later = functools.lru_cache(1 << 16)(self._later_message)
        self._choice = functools.lru_cache(10_000)(self._whole_choice)
        self._entry = functools.cache(self._logprob_entry)
        # Like a sampler's: single precision, mostly near zero, and hard to compress.
        draws = -(10 ** np.random.default_rng(0).uniform(-6, 0.7, 1 << 16)).astype(np.float32)
        self._logprobs = [json.encode(value) for value in draws.tolist()]

    def _ids(self, text: str) -> tuple[int, bytes]:
        ids = self._model.encode(text)
        return len(ids), json.encode(ids)[1:-1]

    def _first_message(self, message: Message, tools: bytes) -> tuple[int, bytes]:
        return self._ids(self._model.render([to_builtins(message)], json.decode(tools)))

    def _later_message(self, message: Message) -> tuple[int, bytes]:
        return self._ids(self._model.render([_SYSTEM, to_builtins(message)])[self._preamble :])

    def prompt(self, request: Request) -> tuple[int, Raw]:
        """The count and the ids of any prompt with at most one tool result in a row.

        The template renders each such message alone, starting with a special token, so the
        messages' ids add up to the prompt's.
        """
        if request.kv_transfer_params:
            given = request.kv_transfer_params.prompt_token_ids
            return bytes(given).count(b",") + 1, given
        first, *later = request.messages
        parts = [self._first(first, bytes(request.tools)), *map(self._later, later), self._ending]
        counts, ids = zip(*parts, strict=True)
        return sum(counts), Raw(b"[%s]" % b",".join(ids))

    def _logprob_entry(self, token: int) -> tuple[bytes, bytes]:
        text = self._model.spelling(token)
        return (
            b'{"token":%s,"logprob":' % json.encode(text),
            b',"bytes":%s,"top_logprobs":[]}' % json.encode(list(text.encode())),
        )

    def _entries(self, reply: Reply, seed: int) -> list[bytes]:
        count = len(reply.token_ids)
        start = random.Random(seed).randrange(len(self._logprobs) - count)
        values = self._logprobs[start : start + count]
        return list(map(bytes.join, values, map(self._entry, reply.token_ids)))

    def _whole_choice(self, seed: int) -> Raw:
        reply = self._model.reply(seed)
        choice = {
            "index": 0,
            "message": {**reply.message, "refusal": None, "reasoning": None},
            "logprobs": {"content": Raw(b"[%s]" % b",".join(self._entries(reply, seed)))},
            "finish_reason": "tool_calls",
            "stop_reason": None,
            "token_ids": reply.token_ids,
        }
        return Raw(json.encode(choice))

    def whole(self, request: Request) -> bytes:
        count, prompt_ids = self.prompt(request)
        fields = {"choices": [self._choice(request.seed)], "usage": _usage(count)}
        return json.encode({**_header("chat.completion"), **fields, "prompt_token_ids": prompt_ids})

    def chunks(self, request: Request) -> Iterator[bytes]:
        """The role, then one chunk a token, then the usage."""
        (count, prompt_ids), reply = self.prompt(request), self._model.reply(request.seed)
        header = _header("chat.completion.chunk")
        choice = {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None}
        choice["finish_reason"] = None
        yield json.encode({**header, "choices": [choice], "prompt_token_ids": prompt_ids})
        for at, entry in enumerate(self._entries(reply, request.seed)):
            token = reply.token_ids[at]
            # A tool parser holds back the text of a call, but not its ids.
            delta = {"content": self._model.spelling(token)} if at < reply.content_tokens else {}
            if at == len(reply.token_ids) - 1:
                delta = {"tool_calls": [{"index": 0, **reply.message["tool_calls"][0]}]}
                choice["finish_reason"] = "tool_calls"
            choice.update(delta=delta, logprobs={"content": [Raw(entry)]}, token_ids=[token])
            yield json.encode({**header, "choices": [choice]})
        yield json.encode({**header, "choices": [], "usage": _usage(count)})


def _header(kind: str) -> dict[str, object]:
    name = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": NAME}


def _usage(prompt_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + REPLY_TOKENS,
        "completion_tokens": REPLY_TOKENS,
    }
