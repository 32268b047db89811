"""What SGLang does with a request's images."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from rollfit.core.drop import Drop
from rollfit.core.images import ImagePart, images_of
from rollfit.core.wire import Json, dumps
from rollfit.engines import routes
from rollfit.engines.base import Post
from rollfit.engines.sglang import replies
from rollfit.fitting.counts import TOO_MANY, Count

# With these, a request has its images resized in its own way.
IMAGE_FIELDS = ("mm_processor_kwargs", "images_config", "max_dynamic_patch", "min_dynamic_patch")

_LIMIT = re.compile(r"Image count \d+ exceeds limit (\d{1,9}) per request")


class _Usage(msgspec.Struct):
    prompt_tokens: int


class _Answer(msgspec.Struct):
    usage: _Usage


def encode_count(body: Json, headers: Mapping[str, str]) -> Post:
    """As a chat of one token, since /tokenize counts an image as one."""
    return Post("/v1/chat/completions", dumps(body | {"max_tokens": 1}), headers)


def decode_count(status: int, data: bytes) -> Count | None:
    """None for anything but such a chat's answer, or its overflow."""
    if status == 400 and replies.classify(status, data, None).reason == "prompt_too_long":
        return TOO_MANY
    answer = routes.read(data, _Answer)
    return answer.usage.prompt_tokens if answer else None


def alters_images(body: Json, images: Sequence[ImagePart]) -> bool:
    if any(body.get(name) for name in IMAGE_FIELDS) or any(each.settings for each in images):
        return True
    return _may_reorder_images(body["messages"])


def _may_reorder_images(messages: list[Any]) -> bool:
    """With some templates, SGLang sorts a reply's tool results into the order of its calls."""
    places: dict[str, int] = {}  # of the latest reply's calls, by id
    last = 0  # the place of the latest of their results that has an image
    for message in _objects(messages):
        if calls := _objects(message.get("tool_calls")):
            places = {str(call.get("id")): place for place, call in enumerate(calls)}
            last = 0
        elif images_of(message):
            place = places.get(str(message.get("tool_call_id")), last)
            if place < last:
                return True
            last = place
    return False


def _objects(value: Any) -> list[Json]:
    """A request that the server refused is recorded too, and may be malformed."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def image_limit(drop: Drop) -> int | None:
    stated = _LIMIT.search(drop.cause)
    return int(stated[1]) if stated else None
