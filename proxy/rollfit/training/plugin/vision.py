"""Check that the trainer's processor cuts each image into as many tokens as the server did.

Otherwise the trainer would fail in its forward pass, with no word of the cause. If the errors of
two images cancelled out, it would even train on pixels in the wrong places.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import PIL.Image

from rollfit.core.errors import ConfigError
from rollfit.core.record import Image
from rollfit.training.samples import Row

_SIZES_KEPT = 4096


class Vision:
    """A trainer's processor of transformers, with the arguments that the trainer gives it.

    Use it on the thread that the trainer does. Its tokenizer fails with "Already borrowed" if one
    thread changes the padding while another encodes.
    """

    def __init__(self, processor: Any, arguments: Mapping[str, Any], remedy: str) -> None:
        """`remedy` says how to give this trainer and its servers the same settings."""
        self._processor = processor
        self._arguments = arguments
        self._remedy = remedy
        self._tokens_of = lru_cache(_SIZES_KEPT)(self._count)

    @property
    def processor(self) -> Any:
        """Raises if it takes no images."""
        if not hasattr(self._processor, "image_token"):
            raise ConfigError(
                "There are images, and the trainer has no processor for them that names an "
                "image_token. Give it a vision-language model with transformers' own processor, "
                "and install torchvision. To leave out the turns that saw an image, set rollfit's "
                'batch option media="mask".'
            )
        return self._processor

    def check_all(self, row: Row, images: list[PIL.Image.Image]) -> None:
        """`images` are `row.images`, which the caller has fetched."""
        if images:
            self.check(row, zip(images, row.image_spans, strict=True))

    def check(self, row: Row, images: Iterable[tuple[PIL.Image.Image, Image]]) -> None:
        """Check some of a row's images, each with its place in `row.image_spans`."""
        ids = row.prompt.tolist() + row.response.tolist()
        for image, span in images:
            assert span.start is not None  # or its turn would be in no row
            tokens = self._tokens_of(image.size, ids[span.start])
            if tokens != span.tokens:
                raise ConfigError(
                    f"The server made {span.tokens} tokens of an image of {image.width} by "
                    f"{image.height} pixels, and the trainer's processor makes {tokens}. So the "
                    f"trainer would not see what the model saw. {self._remedy}"
                )

    def inputs(self, *rows_images: list[PIL.Image.Image]) -> dict[str, Any]:
        """The processor's output for these rows, if each were only its images."""
        texts = [self.processor.image_token * len(images) for images in rows_images]
        arguments = {**self._arguments, "padding": True, "return_tensors": "pt"}
        return dict(self.processor(text=texts, images=list(rows_images), **arguments))

    def blank(self) -> tuple[list[int], PIL.Image.Image]:
        """The ids and the pixels of a small image, for a pass that would skip the vision tower.

        That tower's weights are sharded, so a rank that skipped it would hang the others.
        """
        image = PIL.Image.new("RGB", (64, 64))
        chat = [{"role": "user", "content": [{"type": "image"}]}]
        text = self.processor.apply_chat_template(chat, tokenize=False)
        ids = self.processor(text=[text], images=[[image]], **self._arguments)["input_ids"][0]
        return list(map(int, ids)), image

    def _count(self, size: tuple[int, int], pad: int) -> int:
        return int((self.inputs([PIL.Image.new("RGB", size)])["input_ids"] == pad).sum())
