"""A stored image for the browser.

An agent chose the stored bytes, so they never reach the browser. It gets a new PNG of the pixels
that the engine decoded from them: upright, and on the engine's background.
"""

import asyncio
from io import BytesIO

from rollfit.core.errors import HttpError
from rollfit.core.record import Image
from rollfit.review.reading.stores import Stores
from rollfit.review.viewer.addresses import ImageQuery
from rollfit.training.samples.images import decode

_LONGEST_SIDE = 4096  # pixels. A larger image is scaled down.


async def picture(stores: Stores, query: ImageQuery) -> bytes:
    for browser in stores.browsers:
        if (data := browser.file(query.sha256)) is not None:
            return await asyncio.to_thread(_as_png, data, query.image)
    raise HttpError(404, "There is no such image in this store.")


def _as_png(data: bytes, image: Image) -> bytes:
    try:
        pixels = decode(data, image)
    except Exception:  # each of Pillow's readers fails in its own ways
        raise HttpError(404, "This file is no image.") from None
    pixels.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    pixels.info.clear()  # such as a colour profile, which the model never saw
    file = BytesIO()
    pixels.save(file, "PNG", compress_level=1)
    return file.getvalue()
