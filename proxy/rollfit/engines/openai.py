"""The replies and the errors that every OpenAI-compatible server writes alike."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import replace

from rollfit.core.drop import LONGEST_CAUSE, Drop
from rollfit.core.errors import HttpError
from rollfit.core.record import DropReason
from rollfit.core.reply import NULL, Chunk, Generation, Logprob, Passage, Reply, ToolCall, Usage
from rollfit.core.request import ModelRequest
from rollfit.core.wire import dumps, is_true, loads, valid_text, whole_number

T = TypeVar("T")
_LONG = 65_536  # bytes of ids, from which numpy checks them faster


_VALIDATION = re.compile(r"\d+ validation errors?\b|\[\{'type':")
_NAMES_FLAG = re.compile(r"[^\n]{0,200}?\b(requires|but|with|set|pass|use|using) [`'\"]?--[a-z]+-")
_ECHO = re.compile(r"(, )?'input': .*|, input_value=.*", re.S)


class WireLogprobs(Struct, gc=False):
    content: list[Logprob] | None = None  # in a chat
    tokens: list[str | None] | None = None  # in a completion, with the next
    token_logprobs: list[float | None] | None = None


class WireFunction(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class WireToolCall(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: WireFunction | None = None


class WirePart(Struct, gc=False):
    text: str | None = None


class WireMessage(Struct, gc=False):
    content: str | list[WirePart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[WireToolCall] | None = None


class WireStretch(Struct, gc=False):
    """The tokens that one version of the weights sampled."""

    start: int = 0
    end: int = 0


class WireChoice(Struct, gc=False):
    """An engine adds its own fields in a subclass."""

    index: int = 0
    message: WireMessage | None = None
    delta: WireMessage | None = None
    text: str | None = None
    logprobs: WireLogprobs | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = NULL
    weight_versions: list[WireStretch] | None = None


class WireUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: Any = None
    completion_tokens_details: Any = None
    reasoning_tokens: Any = None  # where a server has no details


class WireChunk(Struct, gc=False):
    """An engine adds its choices in a subclass."""

    id: str | None = None
    model: Any = None
    created: Any = None
    usage: WireUsage | None = None
    prompt_token_ids: Raw = NULL
    rollfit: Any = None  # of a placeholder, if upstream is another rollfit
    error: Any = None


def chunk(wire: WireChunk, data: bytes, generations: list[Generation]) -> Chunk:
    return Chunk(
        data,
        generations,
        wire.id,
        wire.model,
        wire.created,
        usage(wire.usage),
        id_array(wire.prompt_token_ids),
        wire.rollfit if isinstance(wire.rollfit, dict) else None,
    )


def generation(
    choice: WireChoice, token_ids: list[int] | None, stop: str | int | None
) -> Generation:
    return Generation(
        choice.index,
        passages(choice),
        tool_calls(choice),
        token_ids,
        logprobs(choice),
        choice.finish_reason,
        stop,
        id_array(choice.prompt_token_ids),
        [each.end - each.start for each in choice.weight_versions]
        if choice.weight_versions
        else (),
    )


def without_echo(request: ModelRequest, reply: Reply) -> Sequence[Generation]:
    """An echoed prompt has logprobs too, ahead of the reply's."""
    if request.form != "completions" or not is_true(request.body.get("echo")):
        return reply.generations
    generations = []
    for each in reply.generations:
        echoed = reply.usage.prompt_tokens or 1
        if each.token_ids is not None:
            echoed = max(0, len(each.logprobs) - len(each.token_ids))
        generations.append(replace(each, logprobs=each.logprobs[echoed:]))
    return generations


def decode_leniently(decode: Callable[[bytes], T], data: bytes) -> tuple[T, bytes]:
    """The value, and its bytes as valid JSON: NaN becomes null. Raises ValueError."""
    try:
        try:
            return decode(data), data
        except (msgspec.DecodeError, UnicodeError):
            lenient = json.loads(data.decode(errors="replace"), parse_constant=lambda _: None)
            data = dumps(lenient, valid_unicode=True)
            return decode(data), data
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from None


def id_array(raw: Raw) -> bytes | None:
    """The JSON, if it is a flat array of ids."""
    if raw is NULL:
        return None
    data = bytes(raw)
    return data if is_id_array(data) else None


def is_id_array(data: bytes) -> bool:
    if len(data) > _LONG and data.startswith(b"[") and data.endswith(b"]"):
        # In ASCII, only `-./` stand between the comma and the digits.
        inside = np.frombuffer(data, np.uint8)[1:-1]
        if inside.min() >= ord(",") and inside.max() <= ord("9"):
            return not (b"-" in data or b"." in data or b"/" in data)
    return data.translate(None, b"0123456789, \t\r\n") == b"[]"


def passages(choice: WireChoice) -> list[Passage]:
    message = choice.delta or choice.message
    if message is None:
        return [Passage("text", choice.text)] if choice.text else []
    found = []
    if reasoning := message.reasoning or message.reasoning_content:
        found.append(Passage("reasoning", reasoning))
    text = message.content
    if isinstance(text, list):  # of parts, as some gateways give it
        text = "".join([part.text for part in text if part.text])
    if text:
        found.append(Passage("text", text))
    return found


def tool_calls(choice: WireChoice) -> Sequence[ToolCall]:
    message = choice.delta or choice.message
    if message is None or not message.tool_calls:
        return ()
    calls = []
    for position, call in enumerate(message.tool_calls):
        function = call.function or WireFunction()
        # Only a fragment's index counts: gateways leave null or 0 on each whole call.
        index = call.index if choice.delta else position
        calls.append(ToolCall(call.id, function.name or "", function.arguments or "", index))
    return calls


def logprobs(choice: WireChoice) -> Sequence[Logprob]:
    found = choice.logprobs
    if found is None:
        return ()
    if not found.token_logprobs:
        return found.content or ()
    tokens = (found.tokens or [])[: len(found.token_logprobs)]
    return [Logprob(token, logprob) for token, logprob in zip_longest(tokens, found.token_logprobs)]


def usage(stated: WireUsage | None) -> Usage | None:
    if stated is None:
        return None
    reasoning_tokens = _detail(stated.completion_tokens_details, "reasoning_tokens")
    return Usage(
        prompt_tokens=stated.prompt_tokens,
        reply_tokens=stated.completion_tokens,
        cached_tokens=_detail(stated.prompt_tokens_details, "cached_tokens"),
        reasoning_tokens=reasoning_tokens or whole_number(stated.reasoning_tokens) or 0,
    )


def _detail(details: Any, name: str) -> int:
    if not isinstance(details, dict):
        return 0
    return whole_number(details.get(name)) or 0


# Errors


def parse_error(status: int, data: bytes, retry_after: str | None = None) -> HttpError:
    """Read an error in any of the usual envelopes. Inside a stream, its own code is the status."""
    try:
        error: Any = loads(data)
    except ValueError:
        error = data.decode(errors="replace")
    if isinstance(error, dict):
        error = error.get("error") or error.get("detail") or error
    param = None
    if isinstance(error, dict):
        if status == 200:
            status = whole_number(error.get("code")) or 502
        if isinstance(error.get("param"), str):
            param = valid_text(error["param"])
        error = error.get("message", error)
    if not 400 <= status <= 599:
        status = 502
    message = str(error or f"Upstream answered {status} and gave no cause.")
    return HttpError(status, valid_text(message), param=param, retry_after=retry_after)


def usual_reason(status: int, message: str) -> DropReason:
    """The reason for an error that matches none of its engine's own wordings."""
    if status in (408, 504):
        return "timeout"
    if status != 400:
        return "upstream_error"
    if _NAMES_FLAG.match(message) and not _VALIDATION.match(message):
        return "misconfigured"
    return "bad_request"


def as_drop(error: HttpError, reason: DropReason) -> Drop:
    """The agent gets the whole message. The record loses the part that quotes the request."""
    cause = _ECHO.sub(" ...", error.message[:LONGEST_CAUSE])
    return Drop(reason, error, cause, is_refusal=error.status == 400)
