"""Read the samples out of a reply or a stream, without changing what is relayed."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Raw, Struct

from rollfit.core.record import Choice, CutBy, DropReason, Note
from rollfit.core.wire import Json, dumps
from rollfit.fitting.budget import ReplyLimit

_NULL = Raw(b"null")
_PROMPT_IDS = b'"prompt_token_ids":['
_LONG = 4096
_TOKEN_ID = "token_id:"


class _Token(Struct, gc=False):
    token: str | None = None
    logprob: float | None = None


class _Logprobs(Struct, gc=False):
    content: list[_Token] | None = None
    tokens: list[str | None] | None = None
    token_logprobs: list[float | None] | None = None


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Message(Struct, gc=False):
    content: Any = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Moved(Struct, gc=False):
    token_ids: list[int] | None = None


class _Choice(Struct, gc=False):
    index: int = 0
    message: _Message | None = None
    delta: _Message | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = _NULL
    provider_specific_fields: _Moved | None = None  # where LiteLLM puts the ids


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Chunk(Struct, gc=False):
    """A reply or one chunk of it. Prompt ids stay undecoded: they are most of its bytes."""

    id: str | None = None
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    prompt_token_ids: Raw = _NULL
    response_token_ids: list[list[int]] | None = None
    error: Any = None


_decode = msgspec.json.Decoder(Chunk).decode


def decode(data: bytes) -> tuple[Chunk, bytes]:
    """The chunk, and its bytes as valid JSON: NaN becomes null. Raises ValueError."""
    try:
        try:
            return (_decode_long if len(data) > _LONG else _decode)(data), data
        except (msgspec.DecodeError, UnicodeError):
            lenient = json.loads(data.decode(errors="replace"), parse_constant=lambda _: None)
            data = dumps(lenient, valid_unicode=True)
            return _decode(data), data
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _decode_long(data: bytes) -> Chunk:
    """Even skipping a chat's prompt ids is most of the parser's work, so they are cut out first."""
    key = data.rfind(_PROMPT_IDS)  # inside a string, its quotes would be escaped
    start = key + len(_PROMPT_IDS) - 1
    end = data.find(b"]", start) + 1
    if key > 0 and end and all(data.find(mark, start + 1, end) < 0 for mark in (b"[", b'"')):
        chunk = _decode(b"%s-1%s" % (data[:start], data[end:]))
        if bytes(chunk.prompt_token_ids) == b"-1":  # they were the top-level ones
            chunk.prompt_token_ids = Raw(data[start:end])
            return chunk
    return _decode(data)


def _id_array(raw: Raw) -> bytes | None:
    data = bytes(raw)
    return data if data.translate(None, b"0123456789, \t\r\n") == b"[]" else None


@dataclass(slots=True)
class _Sample:
    ids: list[int] | None = None
    logprobs: list[float | None] = field(default_factory=list)
    tokens: list[str | None] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: dict[int, Json] = field(default_factory=dict)
    finish_reason: str | None = None
    prompt_ids: bytes | None = None

    @property
    def has_output(self) -> bool:
        return bool(self.ids or self.logprobs or self.text or self.reasoning or self.calls)

    def add(self, choice: _Choice) -> None:
        ids = choice.token_ids
        if ids is None and choice.provider_specific_fields:
            ids = choice.provider_specific_fields.token_ids
        if self.ids is None:
            self.ids = ids
        elif ids:
            self.ids += ids
        if logprobs := choice.logprobs:
            content = logprobs.content or ()
            self.logprobs += logprobs.token_logprobs or [token.logprob for token in content]
            if ids is None:
                self.tokens += logprobs.tokens or [token.token for token in content]
        if message := choice.delta or choice.message:
            self._add_message(message)
        elif choice.text:
            self.text.append(choice.text)
        if choice.prompt_token_ids != _NULL and self.prompt_ids is None:
            self.prompt_ids = _id_array(choice.prompt_token_ids)
        self.finish_reason = choice.finish_reason or self.finish_reason

    def _add_message(self, message: _Message) -> None:
        if message.content and isinstance(message.content, str):
            self.text.append(message.content)
        if reasoning := message.reasoning or message.reasoning_content:
            self.reasoning.append(reasoning)
        for position, part in enumerate(message.tool_calls or ()):
            empty = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
            call = self.calls.setdefault(position if part.index is None else part.index, empty)
            call["id"] = part.id or call["id"]
            if part.function:
                call["function"]["name"] = part.function.name or call["function"]["name"]
                call["function"]["arguments"] += part.function.arguments or ""

    def settle(self, echoed: int) -> None:
        """Drop an echoed prompt's logprobs, and take an old server's ids from its tokens."""
        if echoed:
            start = echoed if self.ids is None else max(0, len(self.logprobs) - len(self.ids))
            self.logprobs, self.tokens = self.logprobs[start:], self.tokens[start:]
        if self.ids is None and self.tokens:
            numbers = [(token or "").partition(_TOKEN_ID) for token in self.tokens]
            if all(not before and number.isdecimal() for before, _, number in numbers):
                self.ids = [int(number) for _, _, number in numbers]


class Capture:
    """Everything that one upstream request has sent so far."""

    def __init__(self, choices: int) -> None:
        self.response_id: str | None = None
        self.usage = Usage()
        self.has_output = self.aborted = False
        self._expected, self._finished = choices, 0
        self._samples: dict[int, _Sample] = {}
        self._prompt_ids: bytes | None = None

    def add(self, chunk: Chunk) -> None:
        self.response_id = self.response_id or chunk.id
        self.usage = chunk.usage or self.usage
        if self._prompt_ids is None and chunk.prompt_token_ids != _NULL:
            self._prompt_ids = _id_array(chunk.prompt_token_ids)
        for position, choice in enumerate(chunk.choices or ()):
            if choice.token_ids is None and position < len(chunk.response_token_ids or ()):
                choice.token_ids = (chunk.response_token_ids or [])[position]
            sample = self._samples.get(choice.index)
            if sample is None:
                sample = self._samples[choice.index] = _Sample()
            if choice.finish_reason:
                self._finished += sample.finish_reason is None
                self.aborted |= choice.finish_reason == "abort"
            sample.add(choice)
            self.has_output = self.has_output or sample.has_output

    @property
    def finished(self) -> bool:
        return self._finished >= self._expected

    @property
    def prompt_ids(self) -> bytes | None:
        """The first prompt's ids, as the JSON array that upstream sent."""
        return self._prompt_ids or (self._samples[0].prompt_ids if 0 in self._samples else None)

    @property
    def reply_tokens(self) -> int:
        by_ids = sum(len(sample.ids or ()) for sample in self._samples.values())
        return max(by_ids, self.usage.completion_tokens or 0)

    @property
    def is_empty(self) -> bool:
        """A choice has no token at all. A lone end token is a token, even with its id stripped."""
        samples = self._samples.values()
        if any(sample.ids is not None for sample in samples):
            return not all(sample.has_output for sample in samples)
        return not self.has_output and not (samples and self.usage.completion_tokens)

    def settle(self, *, echo: bool) -> None:
        for sample in self._samples.values():
            sample.settle((self.usage.prompt_tokens or 1) if echo else 0)

    def flaw(self) -> tuple[DropReason, str] | None:
        """Why a finished reply is no sample."""
        samples = self._samples.values()
        if any(sample.finish_reason == "error" for sample in samples):
            return "upstream_error", "Upstream's engine failed while it generated the reply."
        if any(None in sample.logprobs for sample in samples):
            return "bad_output", "A sampled token has no finite logprob. Check the weights."
        if all(sample.ids is not None for sample in samples):
            found = sum(len(sample.ids or ()) for sample in samples)
            if found < (stated := self.usage.completion_tokens or 0):
                return "bad_output", (
                    f"Upstream sent {found} token ids for a reply of {stated} tokens. vLLM before "
                    "0.13 loses streamed ids that a tool parser holds back: upgrade it."
                )
        return None

    def notes(self) -> list[Note]:
        samples = self._samples.values()
        missing: dict[Note, bool] = {
            "prompt_ids_missing": self.prompt_ids is None,
            "reply_ids_missing": any(sample.ids is None for sample in samples),
            "logprobs_missing": any(_logprobs(sample) is None for sample in samples),
        }
        return [note for note, applies in missing.items() if applies]

    def choices(self, rooms: list[int], limit: ReplyLimit | None) -> list[Choice]:
        """`rooms` is what the window leaves after each prompt; a placeholder has no `limit`."""
        choices = []
        for index, sample in sorted(self._samples.items()):
            cut_by: CutBy | None = None
            if limit and sample.finish_reason == "length":
                tokens = len(sample.ids or sample.logprobs) or self.reply_tokens // self._expected
                room = rooms[index * len(rooms) // self._expected % len(rooms)]
                at_limit = limit.tokens is not None and tokens >= limit.tokens
                cut_by = limit.set_by if at_limit else "window" if tokens >= room else "server"
            own_prompt = sample.prompt_ids if len(rooms) > 1 else None
            choices.append(
                Choice(
                    index=index,
                    token_ids=sample.ids,
                    logprobs=_logprobs(sample),
                    finish_reason=sample.finish_reason,
                    cut_by=cut_by,
                    text="".join(sample.text) or None,
                    reasoning="".join(sample.reasoning) or None,
                    tool_calls=list(sample.calls.values()) or None,
                    prompt_token_ids=msgspec.json.decode(own_prompt) if own_prompt else None,
                )
            )
        return choices


def _logprobs(sample: _Sample) -> list[float] | None:
    """One finite logprob per token, or none at all."""
    logprobs = [logprob for logprob in sample.logprobs if logprob is not None]
    expected = len(sample.logprobs) or -1 if sample.ids is None else len(sample.ids)
    return logprobs if len(logprobs) == len(sample.logprobs) == expected else None
