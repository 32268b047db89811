"""What vLLM does with a request's images."""

import re
from collections.abc import Sequence

from rollfit.core.drop import Drop
from rollfit.core.images import ImagePart, file_of
from rollfit.core.wire import Json
from rollfit.engines.vllm.rules import release_of

# With these, a request has its images decoded or resized in its own way.
IMAGE_FIELDS = ("mm_processor_kwargs", "media_io_kwargs")

# Older releases may leave out the rotation, or the background of some kinds of file.
_DECODING_KNOWN_SINCE = (0, 24)
_LIMIT = re.compile(r"At most (\d{1,9}) image\(s\) may be provided")


def alters_images(body: Json, images: Sequence[ImagePart], version: str | None) -> bool:
    if any(body.get(name) for name in IMAGE_FIELDS):
        return True
    if release_of(version) >= _DECODING_KNOWN_SINCE:
        return False
    files = [file_of(image) for image in images if image.is_file]
    return any(file.may_be_transparent or not file.is_upright for file in files)


def image_limit(drop: Drop) -> int | None:
    stated = _LIMIT.search(drop.cause)
    return int(stated[1]) if stated else None
