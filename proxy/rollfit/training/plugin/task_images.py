"""Put a data set's images into its prompts, so that `play` can send a prompt as it is.

Data sets mark an image's place in three ways. Each becomes the part that OpenAI's chat takes:

    [{"type": "image"}, ...]    with the image in that part, or in a column `image` or `images`
    "<image>What is it?"        with a column `images`, as verl has it
    "What is it?"               with either column: the images come first, as TRL has it
"""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import PIL.Image

from rollfit.core.errors import ConfigError

_MARK = "<image>"
_PLACE = {"type": "image"}


def with_images_in_prompt(task: dict[str, Any]) -> dict[str, Any]:
    """A task with no image stays as it is. So does one whose `image` names a container."""
    messages = task.get("prompt")
    if not isinstance(messages, list) or not all(isinstance(each, Mapping) for each in messages):
        return task
    images = column_images(task)
    if not parts_of(messages, "image"):
        if parts_of(messages, "image_url"):
            return task | {"prompt": filled(messages, [])}
        if isinstance(task.get("images"), list) and images and any(map(_has_mark, messages)):
            messages = list(map(_split_at_marks, messages))
        elif images and all(map(_has_pixels, images)):
            messages = _with_places_first(messages, len(images))
        else:
            return task
    given = iter(images)
    in_order = [part.get("image") or next(given, None) for part in parts_of(messages, "image")]
    if any(image is None for image in in_order) or any(map(_has_pixels, given)):
        raise ConfigError(
            f"A task's prompt has places for {len(in_order)} images, and its columns have "
            f"{len(images)}. Give it one image for each place."
        )
    return task | {"prompt": filled(messages, in_order)}


def column_images(task: Mapping[str, Any]) -> list[Any]:
    if isinstance(task.get("images"), list):
        return list(task["images"])
    return [task["image"]] if task.get("image") is not None else []


def parts_of(messages: Sequence[Mapping[str, Any]], *kinds: str) -> list[Mapping[str, Any]]:
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if isinstance(part, Mapping) and part.get("type") in kinds]


def filled(messages: Sequence[Mapping[str, Any]], images: Sequence[Any]) -> list[dict[str, Any]]:
    """With the next of `images` in each part of the type "image"."""
    urls = map(_data_url, images)

    def sendable(part: Mapping[str, Any]) -> dict[str, Any]:
        if part.get("type") == "image":
            return {"type": "image_url", "image_url": {"url": next(urls)}}
        # Parquet gives each part the fields of all the others, as nulls.
        return {name: value for name, value in part.items() if value is not None}

    return [
        {**message, "content": list(map(sendable, message["content"]))}
        if isinstance(message.get("content"), list)
        else dict(message)
        for message in messages
    ]


def _has_pixels(value: Any) -> bool:
    """A text may be a file's path, but also a container's name."""
    if isinstance(value, Mapping):
        return "bytes" in value
    return isinstance(value, bytes | PIL.Image.Image)


def _with_places_first(messages: list[Any], count: int) -> list[Any]:
    """In the first user message."""
    for at, message in enumerate(messages):
        if message.get("role") == "user":
            content = message.get("content") or []
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            with_places = {**message, "content": [_PLACE] * count + parts}
            return [*messages[:at], with_places, *messages[at + 1 :]]
    return messages


def _has_mark(message: Mapping[str, Any]) -> bool:
    return isinstance(message.get("content"), str) and _MARK in message["content"]


def _split_at_marks(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not _has_mark(message):
        return message
    pieces = filter(None, re.split(f"({_MARK})", message["content"]))
    parts = [_PLACE if piece == _MARK else {"type": "text", "text": piece} for piece in pieces]
    return {**message, "content": parts}


def _data_url(image: Any) -> str:
    """From PIL's image, a file's bytes or path, or the mapping in which Parquet holds either."""
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path") or image.get("image")
    if isinstance(image, str) and image.startswith("data:"):
        return image
    try:
        file = _file_of(image)
        kind = PIL.Image.open(io.BytesIO(file)).get_format_mimetype()
    except (OSError, TypeError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise ConfigError(
            f"An image of a task cannot be read ({error!s:.200}). Put its file's bytes or path "
            "into the data set. Links are not fetched."
        ) from None
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"


def _file_of(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    if not isinstance(image, PIL.Image.Image):
        return Path(image).read_bytes()
    file = io.BytesIO()
    image.convert("RGBA" if image.has_transparency_data else "RGB").save(file, "PNG")
    return file.getvalue()
