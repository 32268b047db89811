"""What SGLang does with a request's images."""

import re
from collections.abc import Sequence

from rollfit.core.drop import Drop
from rollfit.core.images import ImagePart
from rollfit.core.wire import Json

# With these, a request has its images resized in its own way.
IMAGE_FIELDS = ("mm_processor_kwargs", "images_config", "max_dynamic_patch", "min_dynamic_patch")

_LIMIT = re.compile(r"Image count \d+ exceeds limit (\d{1,9}) per request")


def alters_images(body: Json, images: Sequence[ImagePart]) -> bool:
    return any(body.get(name) for name in IMAGE_FIELDS) or any(each.settings for each in images)


def image_limit(drop: Drop) -> int | None:
    stated = _LIMIT.search(drop.cause)
    return int(stated[1]) if stated else None
