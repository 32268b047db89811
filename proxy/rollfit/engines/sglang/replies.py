"""SGLang's replies as chunks, and its errors as drops. shapes.py has already moved the ids."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from rollfit.core.drop import Drop, failure
from rollfit.core.reply import Chunk, Reply
from rollfit.core.request import ModelRequest
from rollfit.engines import openai

# The stop string that SGLang reports when it has put an end token in place of an impossible id.
_NAN = "NaN happened"


class _WireChoice(openai.WireChoice, gc=False):
    matched_stop: Any = None


class _Metadata(msgspec.Struct, gc=False):
    weight_versions: list[openai.WireStretch] | None = None  # of a plain reply's first choice


class _WireChunk(openai.WireChunk, gc=False):
    metadata: _Metadata | None = None
    choices: list[_WireChoice] | None = None
    object: Any = None


_parse = msgspec.json.Decoder(_WireChunk).decode


def decode(data: bytes) -> Chunk | None:
    wire, data = openai.decode_leniently(_parse, data)
    if wire.error or wire.object == "error":
        return None
    if wire.metadata and wire.choices:
        wire.choices[0].weight_versions = wire.metadata.weight_versions
    generations = [
        openai.generation(choice, choice.token_ids, choice.matched_stop)
        for choice in wire.choices or ()
    ]
    return openai.chunk(wire, data, generations)


def settle(request: ModelRequest, reply: Reply) -> Reply:
    return replace(reply, generations=openai.without_echo(request, reply))


def flaw(reply: Reply) -> Drop | None:
    if any(generation.stop == _NAN for generation in reply.generations):
        return failure(
            "bad_output", "Upstream sampled from logits that are NaN: check the weights."
        )
    if 0 < reply.reply_ids < reply.reply_tokens:
        counts = f"{reply.reply_ids} token ids for a reply of {reply.reply_tokens} tokens"
        return failure("bad_output", f"Upstream sent {counts}. See its log.")
    return None


# Matched at the start only: a validation error echoes the request, whose text may say anything.
_OVERFLOW = re.compile(
    "|".join(
        [
            r"Input length \(\d+ tokens\) exceeds the maximum allowed length",
            r"Multimodal prompt is too long",
            r"Requested token count exceeds",
            r"max_completion_tokens is too large",
            r"The input \(\d+ tokens\) is longer than the model's context length",  # before 1.0
        ]
    )
)


def classify(status: int, data: bytes, retry_after: str | None) -> Drop:
    error = openai.parse_error(status, data, retry_after)
    if error.status == 400 and _OVERFLOW.match(error.message):
        return openai.as_drop(error, "prompt_too_long")
    return openai.as_drop(error, openai.usual_reason(error.status, error.message))
