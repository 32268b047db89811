"""The images in a chat's messages, and what their files' headers say.

An image comes as a file, in a data URL, or as a link. rollfit never fetches a link: it may have
changed since the server saw it, and the server may allow only some hosts.
"""

import base64
import hashlib
import io
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from cachetools import LRUCache, cached
from PIL import ExifTags, Image, UnidentifiedImageError

from rollfit.core.errors import HttpError
from rollfit.core.messages import derived_once
from rollfit.core.wire import Json

MOST_PIXELS = 80_000_000  # below the number at which Pillow warns, in the trainer too
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

_MOST_FILES_KNOWN = 65_536  # each takes about 500 bytes
_UPRIGHT = 1  # as an EXIF orientation
_END_OF_JPEG = b"\xff\xd9"
_END_OF_GIF = b"\x00;"
_PADDING = b"\x00\r\n "  # which may follow that end


class ImagePart(NamedTuple):
    """An image in a message's content."""

    place: int  # among the content's parts
    url: str  # empty if it has only a `uuid`, which names an image in the server's cache
    settings: Json  # for this image alone, such as SGLang's `max_dynamic_patch`

    @property
    def is_file(self) -> bool:
        return self.url[:5].lower() == "data:"


class ImageFile(NamedTuple):
    sha256: str  # in hex
    width: int  # before any rotation
    height: int
    orientation: int  # by EXIF
    may_be_transparent: bool

    @property
    def is_upright(self) -> bool:
        return self.orientation == _UPRIGHT


@derived_once
def images_in(messages: object) -> list[ImagePart]:
    """In the order of the prompt. What is malformed has none, and is left for the server."""
    if not isinstance(messages, list):
        return []
    # This runs several times on every turn of every agent, so plain text takes a short cut.
    objects = [each for each in messages if isinstance(each, dict)]
    in_parts = [each for each in objects if type(each.get("content")) is list]
    return [image for message in in_parts for image in images_of(message)]


@derived_once
def images_of(message: object) -> list[ImagePart]:
    content = message.get("content") if isinstance(message, dict) else None
    if not isinstance(content, list):
        return []
    return [_image_part(place, part) for place, part in enumerate(content) if is_image(part)]


def is_image(part: Any) -> bool:
    """A part may go without its type."""
    if not isinstance(part, dict) or "image_url" not in part:
        return False
    return part.get("type") in ("image_url", "input_image", None)


def _image_part(place: int, part: Json) -> ImagePart:
    source = part["image_url"]
    if not isinstance(source, dict):
        source = {"url": source}
    url = source.get("url")
    # No server resizes by OpenAI's `detail`.
    settings = {name: value for name, value in source.items() if name not in ("url", "detail")}
    return ImagePart(place, url if isinstance(url, str) else "", settings)


def with_parts(message: Json, parts: Iterable[tuple[int, Json]]) -> Json:
    """A copy of the message, with these parts at these places of its content."""
    content = list(message["content"])
    for place, part in parts:
        content[place] = part
    return message | {"content": content}


def bytes_of(image: ImagePart) -> bytes:
    """Of a file. Raises ValueError."""
    return base64.b64decode(image.url.partition(";base64,")[2], validate=True)


def fingerprint(image: ImagePart) -> tuple[int, int]:
    """Tells URLs apart without holding them. A string keeps its hash, so an old one is free."""
    return len(image.url), hash(image.url)


_known: LRUCache[tuple[int, int], ImageFile] = LRUCache(_MOST_FILES_KNOWN)
_known_lock = threading.Lock()


def known_file(image: ImagePart) -> ImageFile | None:
    """What `file_of` has lately given for it. Nothing is read."""
    with _known_lock:
        return _known.get(fingerprint(image))


@cached(_known, key=fingerprint, lock=_known_lock)
def file_of(image: ImagePart) -> ImageFile:
    """Each file is read once, however many turns and rollouts send it. Raises HttpError."""
    try:
        data = bytes_of(image)
    except ValueError:
        data = b""
    if not data:
        raise _refusal("is not in base64. Send it as data:image/png;base64,... on one line")
    try:
        return _read(data)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _refusal(f"has over {MOST_PIXELS:,} pixels. Scale it down") from None
    except UnidentifiedImageError:
        formats = ", ".join(FORMATS)
        raise _refusal(f"is broken, or in none of {formats}. Save it as one of them") from None
    except Exception:  # each of Pillow's readers fails in its own ways
        raise _refusal("is damaged or cut short. Send the whole file") from None


def _read(data: bytes) -> ImageFile:
    """No pixel is decoded, so some damage is left for the server to find."""
    stream = io.BytesIO(data)
    with Image.open(stream, formats=FORMATS) as image:
        width, height = image.size
        if width * height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if _is_cut_short(data, image.format, stream.tell()):
            raise EOFError
        digest = hashlib.sha256(data).hexdigest()
        file = ImageFile(digest, width, height, _orientation(image), image.has_transparency_data)
        image.verify()  # a PNG's checksums
    return file


def _is_cut_short(data: bytes, kind: str | None, end_of_header: int) -> bool:
    """Pillow itself notices this of a PNG or a WebP."""
    if kind == "JPEG":
        return data.find(_END_OF_JPEG, end_of_header) < 0
    if kind == "GIF":
        return not data.rstrip(_PADDING).endswith(_END_OF_GIF)
    return kind == "BMP" and len(data) < int.from_bytes(data[2:6], "little")  # its stated size


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # servers too take a broken EXIF block for none
        # The base class reads the header alone. PNG's own method would decode the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, _UPRIGHT))
    return _UPRIGHT


def _refusal(problem: str) -> HttpError:
    return HttpError(400, f"An image {problem}.", code="invalid_image")
