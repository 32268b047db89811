"""Check a request's images, before anything is counted or sent."""

from rollfit.core.errors import HttpError
from rollfit.core.images import file_of, images_in, images_of, with_parts
from rollfit.core.messages import derived_once
from rollfit.core.wire import Json


def check_files(body: Json) -> None:
    """Raises HttpError for one that is broken or too large."""
    images = images_in(body.get("messages"))
    for number, image in enumerate(images, 1):
        try:
            if image.is_file:
                file_of(image)
        except HttpError as error:
            message = f"{error.message} It is image {number} of the request's {len(images)}."
            raise HttpError(400, message, code=error.code) from None


def without_uuids(body: Json) -> Json | None:
    """Under a `uuid` that it knows, vLLM ignores the file and uses the pixels that it has cached.

    None if no file has one.
    """
    messages = body.get("messages")
    if not messages or not images_in(messages) or not any(map(_without_uuids, messages)):
        return None
    return body | {"messages": [_without_uuids(message) or message for message in messages]}


@derived_once
def _without_uuids(message: Json) -> Json | None:
    files = [image.place for image in images_of(message) if image.is_file]
    named = [place for place in files if message["content"][place].get("uuid") is not None]
    if not named:
        return None
    return with_parts(message, [(place, _unnamed(message["content"][place])) for place in named])


def _unnamed(part: Json) -> Json:
    rest = {name: value for name, value in part.items() if name != "uuid"}
    # Only beside a `uuid` may a part of this type have a bare URL.
    if part.get("type") == "image_url" and isinstance(part["image_url"], str):
        rest["image_url"] = {"url": part["image_url"]}
    return rest
