"""A request as --store-text keeps it: as it was asked, but for the bytes of its images.

The store has those once, as files. In the text, a file's SHA-256 takes the place of its base64:

    asked    {"url": "data:image/png;base64,iVBORw0KGgo..."}
    kept     {"url": "data:image/png;base64,sha256:9f86d0..."}
"""

import re
from typing import Any, NamedTuple

from rollfit.core.images import ImagePart, is_image, known_file
from rollfit.core.messages import derived_once
from rollfit.core.wire import Json, dumps

_HISTORY = ("messages", "input", "prompt")
_HOLDERS = ("content", "output", "source")  # the fields that may lead to an image, in any API
_BASE64 = ";base64,"
_NAME = "sha256:([0-9a-f]{64})"
_IN_URL = re.compile(f"{_BASE64}{_NAME}$")
_IN_JSON = re.compile(f'(?:{_BASE64}|"data":"){_NAME}"'.encode())


class _Kept(NamedTuple):
    value: Any
    taken_out: list[ImagePart]


def request_text(document: Json) -> bytes:
    """With its history last, so that the next turn's begins with the same bytes."""
    settings = {name: value for name, value in document.items() if name not in _HISTORY}
    history = {name: _kept(document[name]).value for name in document if name in _HISTORY}
    return dumps(settings | history, valid_unicode=True)


def images_taken_out(document: Json) -> list[ImagePart]:
    """Those that `request_text` only names."""
    return [image for name in _HISTORY for image in _kept(document.get(name)).taken_out]


def file_named_by(url: str) -> str | None:
    """The SHA-256 in an image's URL, as it was kept."""
    found = _IN_URL.search(url)
    return found[1] if found else None


def files_named_in(request: object) -> list[str]:
    """The same for all images of a request that was kept."""
    return [name.decode() for name in _IN_JSON.findall(dumps(request))]


@derived_once
def _kept(value: Any) -> _Kept:
    """Of a history, or of anything in it. What has no image is not copied."""
    if isinstance(value, list):
        # A completion's prompt may be many ids, and is passed over at once.
        items = [_kept(item) for item in value] if value and isinstance(value[0], dict) else []
        taken_out = [image for item in items for image in item.taken_out]
        return _Kept([item.value for item in items] if taken_out else value, taken_out)
    if not isinstance(value, dict):
        return _Kept(value, [])
    if named := _named(value):
        return named
    for name in _HOLDERS:
        if isinstance(value.get(name), list | dict) and (inner := _kept(value[name])).taken_out:
            return _Kept(value | {name: inner.value}, inner.taken_out)
    return _Kept(value, [])


def _named(part: Json) -> _Kept | None:
    """None unless this is an image that the gateway has accepted. A broken one stays as it came."""
    url: Any
    if part.get("type") == "base64":  # a source of Messages
        url = f"data:{part.get('media_type')}{_BASE64}{part.get('data')}"
    elif is_image(part):
        url = part["image_url"]
        if isinstance(url, dict):
            url = url.get("url")
    else:
        return None
    image = ImagePart(0, url, {})
    file = known_file(image) if isinstance(url, str) else None
    if file is None:
        return None
    name = f"sha256:{file.sha256}"
    if not is_image(part):
        return _Kept(part | {"data": name}, [image])
    source: Any = f"{url[: url.index(_BASE64)]}{_BASE64}{name}"
    if isinstance(part["image_url"], dict):
        source = part["image_url"] | {"url": source}
    return _Kept(part | {"image_url": source}, [image])
