"""What a conversation's images take of a prompt, and how the oldest give way to the marker."""

from collections.abc import Callable, Iterable

from rollfit.core.images import ImagePart, images_of, with_parts
from rollfit.core.wire import Json
from rollfit.fitting.texts import OMITTED

# The tokens that an image adds to a prompt, beyond the template's own marks for it.
MeasureImage = Callable[[ImagePart], int | None]

_UNKNOWN_SIZE = 256  # a guess, for an image that the server would not count
_MARKER = {"type": "text", "text": OMITTED}


def unmeasured(_: ImagePart) -> None:
    """For when no image's size is known."""


def image_sizes(messages: Iterable[Json], measure: MeasureImage) -> list[int]:
    """Of each image, in order."""
    sizes = [measure(image) for message in messages for image in images_of(message)]
    return [_UNKNOWN_SIZE if size is None else size for size in sizes]


def without_oldest(messages: list[Json], count: int) -> list[Json]:
    """The messages, with the marker in place of their first `count` images."""
    result = list(messages)
    for position, message in enumerate(messages):
        if count <= 0:
            break
        if omitted := images_of(message)[:count]:
            result[position] = with_parts(message, [(each.place, _MARKER) for each in omitted])
            count -= len(omitted)
    return result


def lost_images(message: Json, asked: Json) -> int:
    return len(images_of(asked)) - len(images_of(message))


def lost_only_images(message: Json, asked: Json) -> bool:
    lost = lost_images(message, asked)
    return lost > 0 and [message] == without_oldest([asked], lost)
