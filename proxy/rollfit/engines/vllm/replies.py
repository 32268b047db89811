"""vLLM's replies as chunks, and its errors as drops."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from rollfit.core.drop import Drop, failure
from rollfit.core.errors import HttpError
from rollfit.core.record import DropReason
from rollfit.core.reply import NULL, Chunk, Generation, Logprob, Reply
from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json, whole_number
from rollfit.engines import openai
from rollfit.engines.vllm.rules import release_of

_PROMPT_IDS = b'"prompt_token_ids":['
_LONG = 4096  # bytes, from which it pays to cut the prompt ids out before parsing
_TOKEN_ID = "token_id:"
_SHORTEST_ROUTES = 64  # bytes; the header of a .npy file is no shorter


class _MovedFields(Struct, gc=False):
    token_ids: list[int] | None = None
    routed_experts: Raw = NULL


class _WireChoice(openai.WireChoice, gc=False):
    stop_reason: Any = None
    routed_experts: Raw = NULL
    provider_specific_fields: _MovedFields | None = None  # where LiteLLM puts the ids


class _WireChunk(openai.WireChunk, gc=False):
    choices: list[_WireChoice] | None = None
    response_token_ids: list[list[int]] | None = None  # where Agent Lightning 0.x puts the ids


class _Number(Logprob, frozen=True, gc=False):
    """Only a logprob's number. The other fields get names that no server sends, so are skipped."""

    token: str | None = field(default=None, name="-token")
    bytes: Raw = field(default=NULL, name="-bytes")
    top_logprobs: Raw = field(default=NULL, name="-top_logprobs")


class _Numbers(openai.WireLogprobs, gc=False):
    content: list[_Number] | None = None  # type: ignore[assignment]


class _ChoiceOfNumbers(_WireChoice, gc=False):
    logprobs: _Numbers | None = None


class _ChunkOfNumbers(_WireChunk, gc=False):
    choices: list[_ChoiceOfNumbers] | None = None  # type: ignore[assignment]


_Parse = Callable[[bytes], _WireChunk]


def decode(data: bytes) -> Chunk | None:
    return _decode(_parse_all, data)


def decode_numbers(data: bytes) -> Chunk | None:
    if not data.isascii():  # the parser checks no text that it skips, and agents get these bytes
        data = data.decode(errors="replace").encode()
    chunk = _decode(_parse_numbers, data)
    for generation in chunk.generations if chunk else ():
        if generation.token_ids is None and generation.logprobs:
            return decode(data)  # the tokens may have to stand in for the ids
    return chunk


def _decode(parse: _Parse, data: bytes) -> Chunk | None:
    wire, data = openai.decode_leniently(parse, data)
    if wire.error:
        return None
    generations = []
    for position, choice in enumerate(wire.choices or ()):
        generation = openai.generation(choice, _token_ids(wire, position), choice.stop_reason)
        if routes := _routes(choice):
            generation = replace(generation, routes=routes)
            data = data.replace(routes, b"null", 1)  # these bytes go to the agent
        generations.append(generation)
    return openai.chunk(wire, data, generations)


def _routes(choice: _WireChoice) -> bytes | None:
    raw = choice.routed_experts
    if choice.provider_specific_fields and raw is NULL:
        raw = choice.provider_specific_fields.routed_experts
    return bytes(raw) if len(raw) >= _SHORTEST_ROUTES else None


def _parse(parse_whole: _Parse, data: bytes) -> _WireChunk:
    """Even skipping a chat's prompt ids is most of the parser's work, so they are cut out first."""
    if len(data) > _LONG and (span := _first_prompt_ids(data)):
        # A -1 takes their place, and shows afterwards whether they were the top-level ones.
        wire = parse_whole(b"%s-1%s" % (data[: span.start], data[span.stop :]))
        if bytes(wire.prompt_token_ids) == b"-1":
            wire.prompt_token_ids = Raw(data[span])
            return wire
    return parse_whole(data)


_parse_all = partial(_parse, msgspec.json.Decoder(_WireChunk).decode)
_parse_numbers = partial(_parse, msgspec.json.Decoder(_ChunkOfNumbers).decode)


def _first_prompt_ids(data: bytes) -> slice | None:
    """Where the first `prompt_token_ids` is, if it is a flat array."""
    key = data.find(_PROMPT_IDS)  # inside a string, its quotes would be escaped
    if key < 0:
        return None
    first = key + len(_PROMPT_IDS)
    end = data.find(b"]", first)
    if end < 0 or data.find(b"[", first, end) >= 0 or data.find(b'"', first, end) >= 0:
        return None
    return slice(first - 1, end + 1)


def _token_ids(wire: _WireChunk, position: int) -> list[int] | None:
    assert wire.choices is not None
    choice = wire.choices[position]
    if choice.token_ids is not None:
        return choice.token_ids
    if wire.response_token_ids and position < len(wire.response_token_ids):
        return wire.response_token_ids[position]
    if choice.provider_specific_fields:
        return choice.provider_specific_fields.token_ids
    return None


def settle(request: ModelRequest, reply: Reply) -> Reply:
    generations = openai.without_echo(request, reply)
    return replace(reply, generations=[_with_ids(generation) for generation in generations])


def _with_ids(generation: Generation) -> Generation:
    """A server that cannot return ids was asked to spell each token as `token_id:N`."""
    if generation.token_ids is not None or not generation.logprobs:
        return generation
    token_ids = []
    for logprob in generation.logprobs:
        before, _, number = (logprob.token or "").partition(_TOKEN_ID)
        if before or not number.isdecimal():
            return generation
        token_ids.append(int(number))
    return replace(generation, token_ids=token_ids)


def flaw(reply: Reply) -> Drop | None:
    if any(generation.finish_reason == "error" for generation in reply.generations):
        return failure("upstream_error", "Upstream's engine failed while it generated the reply.")
    if 0 < reply.reply_ids < reply.reply_tokens:
        return failure(
            "bad_output",
            f"Upstream sent {reply.reply_ids} token ids for a reply of {reply.reply_tokens} tokens."
            " vLLM before 0.13 loses streamed ids that a tool parser holds back: upgrade it.",
        )
    return None


def may_hide_abort(request: ModelRequest, version: str | None) -> bool:
    if version is not None:
        return release_of(version) < (0, 35)
    # A gateway is in between, and may not pass on the `stop_reason` that would explain the end.
    return not (request.body.get("stop") or request.body.get("stop_token_ids"))


# Errors, in every version's wording

# The numbers in these messages are never used: most are only lower bounds, and some versions
# state the window less `max_tokens` as the window.
# They are matched at the start only: a validation error echoes the request's own text.
_OVERFLOW = re.compile(
    "|".join(
        [
            r"This (model's )?maximum context length is \d+",
            r"'max_tokens' or 'max_completion_tokens' is too large",
            r"You passed \d+ input (tokens|characters) and requested",
            r"max_(completion_|output_)?tokens=\d+ ?cannot be greater than max_model_len",
            r"Input length \(\d+\) exceeds model's maximum context length",
            r"The (decoder )?prompt \((total )?length \d+\) .{0,80}is (longer than|too long)",
            r"The engine prompt length \d+ exceeds the max_model_len",
            # The same, from behind LiteLLM, which Agent Lightning 0.x puts in front of vLLM.
            r"litellm\.ContextWindowExceededError",
        ]
    )
)
_WRAPPER = re.compile(r"litellm\.BadRequestError: \w+ - (\{.{0,40}?\"message\": ?\")?")
_NAN = re.compile("Out of range float values are not JSON compliant")
_NO_ROOM = re.compile(r"max_tokens must be at least 1, got (0|-\d+)")
_NO_ROOM_FOR_MINIMUM = re.compile(r"min_tokens must be less than or equal to max_tokens=(\d{1,9})")
_NO_STREAMS = "Streaming responses are not supported"  # Agent Lightning 1.0's gateway


def classify(request: ModelRequest, status: int, data: bytes, retry_after: str | None) -> Drop:
    error = openai.parse_error(status, data, retry_after)
    # vLLM calls it a bad request when it cannot write a NaN. Unless the request has one, the
    # NaN is a logprob.
    if _NAN.match(_unwrapped(error.message)) and request.is_strict_json:
        return failure("bad_output", "Upstream computed a logprob that is NaN: check the weights.")
    return openai.as_drop(error, reason(error, request.body))


def reason(error: HttpError, body: Json) -> DropReason:
    """Why upstream refused the request `body`."""
    message = _unwrapped(error.message)
    if error.status == 400:
        if _OVERFLOW.match(message) or _refuses_its_own_limit(message, body):
            return "prompt_too_long"
        if message.startswith(_NO_STREAMS):
            return "misconfigured"
    return openai.usual_reason(error.status, message)


def _unwrapped(message: str) -> str:
    if wrapper := _WRAPPER.match(message):
        return message[wrapper.end() :]
    return message


def _refuses_its_own_limit(message: str, body: Json) -> bool:
    """vLLM lowers the limit to the room that is left, then refuses it as if the client set it."""
    if _NO_ROOM.match(message):
        refused = 0
    elif lowered := _NO_ROOM_FOR_MINIMUM.match(message):
        refused = int(lowered[1])
    else:
        return False
    written = body.get("max_completion_tokens")
    if written is None:
        written = body.get("max_tokens")
    asked = whole_number(written)
    return asked is None or asked > refused
