"""Give SGLang's replies the shape that agents and tracers get from any engine.

That shape has a chat's prompt ids in `prompt_token_ids` at the top, each choice's ids in its
`token_ids`, and no chunk without choices unless the agent asked for usage. SGLang has its ids in
other places, which differ by release. They stay there too only if the agent itself asked for them.

Bodies are taken apart only as deep as needed, so ids and logprobs stay JSON. What is not a reply
passes unchanged, for `decode` to report.
"""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from rollfit.core.reply import NULL, Chunk
from rollfit.core.request import ModelRequest
from rollfit.core.wire import SSE_DONE, Json, dumps, is_true, loads
from rollfit.engines.events import MALFORMED, of_reply
from rollfit.engines.openai import decode_leniently

_Fields = dict[str, Any]  # each value is Raw until it is replaced
_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_choices = msgspec.json.Decoder(list[dict[str, Raw]]).decode
# SGLang's own places for ids, and the fields of a request that ask for each.
_ASKED_BY = {
    "prompt_token_ids": ("return_token_ids", "return_prompt_token_ids"),
    "response_token_ids": ("return_token_ids",),
    "meta_info": ("return_meta_info",),
    "input_ids": ("return_input_ids_in_sglext",),
    "output_ids": ("return_output_ids_in_sglext",),
}


class _Delta(Struct, gc=False):
    role: str | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] = []
    sglext: dict[str, Raw] | None = None


class _MetaInfo(Struct):
    output_token_logprobs: list[tuple[Any, int, Any]]


_event = msgspec.json.Decoder(_Event).decode


def plain_chat(request: ModelRequest, bodies: list[bytes]) -> list[bytes]:
    """One body, or its events if the agent wanted a stream."""
    with suppress(*MALFORMED):
        reply, _ = decode_leniently(_fields, bodies[0])
        reply = _with_ids_moved(reply, request.body)
        if request.stream:
            return [dumps(event) for event in of_reply(reply)]
        return [dumps(reply)]
    return bodies


def _with_ids_moved(reply: _Fields, asked: Json) -> _Fields:
    choices: list[_Fields] = _choices(reply["choices"])
    for choice in choices:
        if _has(choice, "prompt_token_ids"):
            reply["prompt_token_ids"] = choice["prompt_token_ids"]
        if _has(choice, "response_token_ids"):
            choice["token_ids"] = choice["response_token_ids"]
        elif _has(choice, "meta_info"):
            sampled = msgspec.json.decode(choice["meta_info"], type=_MetaInfo)
            choice["token_ids"] = [token for _, token, _ in sampled.output_token_logprobs]
    return reply | {"choices": [_as_asked(choice, asked) for choice in choices]}


class ChatStream:
    """SGLang finishes every choice, and then sends all ids in a chunk of their own.

    Agents read the last chunk's choice, so the ids go into the chunks that finish instead.
    """

    def __init__(self, request: ModelRequest) -> None:
        self._asked = request.body
        self._choices = request.choices
        self._has_opened = False
        self._finishes: list[bytes] = []

    def __call__(self, events: list[bytes]) -> list[bytes]:
        return [ready for data in events for ready in self._take(data)]

    def _take(self, data: bytes) -> list[bytes]:
        if data.strip() == SSE_DONE:
            return [*self._release(), data]
        with suppress(*MALFORMED):
            event = _event(data)
            if any(choice.finish_reason for choice in event.choices):
                self._finishes.append(data)
                return []
            if event.sglext and not event.choices:
                return self._with_ids(data, event.sglext)
            if self._choices > 1 and event.choices[0].delta and event.choices[0].delta.role:
                return self._openings(data)
        return [data]

    def _openings(self, data: bytes) -> list[bytes]:
        """SGLang opens a choice at its first token, and SDKs mix up any that open out of turn."""
        if self._has_opened:
            return []
        self._has_opened = True
        event = loads(data)
        (choice,) = event["choices"]
        return [dumps(event | {"choices": [choice | {"index": n}]}) for n in range(self._choices)]

    def _with_ids(self, data: bytes, sglext: _Fields) -> list[bytes]:
        ready = []
        prompt = {}
        if _has(sglext, "input_ids"):
            prompt["prompt_token_ids"] = sglext["input_ids"]
        replies = msgspec.json.decode(sglext["output_ids"], type=list[Raw])
        for finish in map(_fields, self._finishes):
            choices = _choices(finish["choices"])
            for choice in choices:
                choice["token_ids"] = replies[int(bytes(choice["index"]))]
            ready.append(dumps(finish | prompt | {"choices": choices}))
            prompt = {}
        self._release()
        wanted = _as_asked(sglext, self._asked)
        if any(_has(wanted, name) for name in wanted):
            ready.append(dumps(_fields(data) | {"sglext": wanted}))
        return ready

    def _release(self) -> list[bytes]:
        finishes, self._finishes = self._finishes, []
        return finishes


def placeholder(request: ModelRequest, chunks: list[Chunk]) -> list[Chunk]:
    """The other way round: with its ids also wherever SGLang would have put them for this chat."""
    generations = [generation for chunk in chunks for generation in chunk.generations]
    prompt_ids = Raw(chunks[0].prompt_ids or b"[]")
    own = {"prompt_token_ids": prompt_ids, "response_token_ids": generations[0].token_ids}
    sglext = {"input_ids": prompt_ids, "output_ids": [each.token_ids for each in generations]}
    last = chunks[-2] if request.stream else chunks[-1]  # a stream ends with its usage
    reply: _Fields = _fields(last.data)
    if not request.stream:
        own = _as_asked(own, request.body)
        reply["choices"] = [choice | own for choice in _choices(reply["choices"])]
    if sglext := _as_asked(sglext, request.body):
        reply["sglext"] = sglext
    return [replace(chunk, data=dumps(reply)) if chunk is last else chunk for chunk in chunks]


def _as_asked(fields: _Fields, asked: Json) -> _Fields:
    """Without the places for ids that only rollfit asked for."""
    return {
        name: value
        for name, value in fields.items()
        if name not in _ASKED_BY or any(is_true(asked.get(field)) for field in _ASKED_BY[name])
    }


def _has(fields: _Fields, name: str) -> bool:
    return name in fields and fields[name] != NULL
