"""Images among a prompt's ids.

All images have the same pad id, so a new screenshot would pass for the one that it replaced. Before
two prompts are compared, each image's ids are therefore replaced by its own *mark*, which is a
number that no vocabulary has:

    recorded    Look <|vision_start|> pad pad pad <|vision_end|>
    marked      Look <|vision_start|> -81 -81 -81 <|vision_end|>
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
from msgspec.structs import replace

from rollfit.core.media import shared_items
from rollfit.core.record import Image
from rollfit.training.samples.turns import ID


def mark_of(image: Image) -> int:
    """The same in every rollout."""
    return -(2**30) - int(image.file[:8], 16) % 2**30


def by_mark(images: Iterable[Image]) -> dict[int, Image]:
    return {mark_of(image): image for image in images if image.start is not None}


def marked(ids: bytes, first: int, images: Iterable[Image]) -> bytes:
    """`ids` are those of a prompt, from its position `first` on."""
    array = np.frombuffer(ids, ID).copy()
    for image in images:
        if image.start is not None and image.start + image.tokens > first:
            start = image.start - first
            array[max(start, 0) : start + image.tokens] = mark_of(image)
    return array.tobytes()


def shared_with_images(shared: int, earlier: Sequence[Image], now: Sequence[Image]) -> int:
    """How many ids two prompts share if their images count too. `shared` is by their ids alone."""
    same = shared_items(earlier, now)
    differing = [*earlier[same : same + 1], *now[same : same + 1]]
    return min([shared, *(image.start for image in differing if image.start is not None)])


def around_images(ids: list[int], images: Mapping[int, Image]) -> Iterator[list[int] | Image]:
    """Marked ids as stretches of text, and the images between them. `images` is by the mark."""
    if not images:
        yield ids
        return
    for image, group in groupby(ids, images.get):
        run = list(group)
        yield run if image is None else replace(image, tokens=len(run))
