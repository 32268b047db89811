"""An image's pixels, from its file, as the engine that served the call decoded them."""

from contextlib import suppress
from io import BytesIO

import PIL.Image
import PIL.ImageOps

from rollfit.core.images import FORMATS
from rollfit.core.record import Image


def decode(data: bytes, image: Image) -> PIL.Image.Image:
    """In RGB, turned as its EXIF tag says, and with any transparency on the record's background."""
    pixels: PIL.Image.Image = PIL.Image.open(BytesIO(data), formats=FORMATS)
    with suppress(Exception):  # the engines too ignore a tag that they cannot read
        pixels = PIL.ImageOps.exif_transpose(pixels)
    if image.background is None or pixels.mode == "RGB" or not pixels.has_transparency_data:
        return pixels.convert("RGB")
    layer = pixels.convert("RGBA")
    flat = PIL.Image.new("RGB", layer.size, image.background)
    flat.paste(layer, mask=layer)
    return flat
