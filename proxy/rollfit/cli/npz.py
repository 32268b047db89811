"""A batch as an .npz file, with its rows' images.

Each image is there once, as its pixels, however many rows have it:

    image_index    [[0, 1], [0, -1]]    the first row has two images, and the second has one
    image_0        (height, width, 3)
    image_1        (height, width, 3)
"""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from numpy.typing import NDArray

from rollfit.core.errors import StoreError
from rollfit.core.record import Image
from rollfit.store.reader import Reader
from rollfit.training.batch import Batch
from rollfit.training.samples.images import decode


def write_npz(file: BinaryIO, batch: Batch, stores: Sequence[Reader]) -> None:
    """`numpy.savez` would hold the pixels of all images at once."""
    with ZipFile(file, "w", ZIP_DEFLATED) as archive:
        for name, array in _arrays(batch, stores):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _arrays(batch: Batch, stores: Sequence[Reader]) -> Iterator[tuple[str, NDArray[Any]]]:
    yield from batch.arrays.items()
    most = max(len(row.image_spans) for row in batch.rows)
    if not most:
        return
    index = np.full((len(batch), most), -1, np.int32)
    numbers: dict[Image, int] = {}
    for row, its_index in zip(batch.rows, index, strict=True):
        for place, image in enumerate(row.image_spans):
            pixels = Image(image.file, background=image.background)  # wherever it stands
            its_index[place] = numbers.setdefault(pixels, len(numbers))
    yield "image_index", index
    for image, number in numbers.items():
        yield f"image_{number}", np.asarray(decode(_file(image.file, stores), image))


def _file(name: str, stores: Sequence[Reader]) -> bytes:
    for store in stores:
        if (data := store.file(name)) is not None:
            return data
    raise StoreError(
        "An image left the store while the batch was written. Raise the gateway's "
        "--max-store-bytes, or give --store a copy."
    )
