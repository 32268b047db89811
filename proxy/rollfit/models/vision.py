"""What a model's server has shown about images: the tokens of each size, and the most it takes.

Only the model's processor knows how an image is resized, and that needs PyTorch. So the server
counts a *probe*, a prompt of one image, once for each size. After that, a count is local:

    the probe, by the server           893
    the probe, by the template here     13    with one token where the image is
    so an image of 1280 by 720 adds    880
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from rollfit.core.images import ImagePart, file_of, fingerprint
from rollfit.core.wire import Json, dumps

# Gives the server's count of a probe, or None if it gives none.
CountProbe = Callable[[Json], Awaitable[int | None]]

_MOST_SIZES = 16_384
_MOST_PROBES_OF_A_CALL = 64  # with more new sizes, the server counts the whole prompt
_PROBES_AT_ONCE = 8
_LIMIT_SECONDS = 600  # after which it is learnt again, as the server may have another by then


class _Kind(NamedTuple):
    """Images of one kind take the same number of tokens."""

    shape: Hashable  # a file's width, height and orientation; a link's fingerprint
    settings: bytes  # the image's own, and its request's


def _kind_of(image: ImagePart, fields: Json) -> _Kind:
    settings = dumps([image.settings, fields]) if image.settings or fields else b""
    if not image.is_file:
        return _Kind(fingerprint(image), settings)
    file = file_of(image)
    return _Kind((file.width, file.height, file.orientation), settings)


class ImageTokens(NamedTuple):
    """What one request's images add to its prompt. It holds still while the request is fitted."""

    by_kind: Mapping[_Kind, int] = {}
    fields: Json = {}  # noqa: RUF012

    def of(self, image: ImagePart) -> int | None:
        return self.by_kind.get(_kind_of(image, self.fields))


def probe_of(image: ImagePart, fields: Json) -> Json:
    part = {"type": "image_url", "image_url": {"url": image.url, **image.settings}}
    return {"messages": [{"role": "user", "content": [part]}], **fields}


class Vision:
    """Of one base model, with its aliases and adapters. Only the event loop may change it."""

    def __init__(self) -> None:
        # Calls that meet a new size together share one probe.
        self._probes: LRUCache[_Kind, asyncio.Task[int | None]] = LRUCache(_MOST_SIZES)
        self._turns = asyncio.Semaphore(_PROBES_AT_ONCE)
        self._limit: TTLCache[None, int] = TTLCache(1, _LIMIT_SECONDS)

    @property
    def limit(self) -> int | None:
        """The most images that the server takes in a prompt, if it has refused more of late."""
        return self._limit.get(None)

    def learn_limit(self, limit: int) -> None:
        self._limit[None] = min(limit, self.limit or limit)

    async def measure(
        self, images: Sequence[ImagePart], fields: Json, count: CountProbe, own_tokens: int
    ) -> ImageTokens:
        """`fields` are the request's settings for images. `own_tokens` is a probe's local count."""
        kinds = {_kind_of(image, fields): image for image in images if image.url}
        new = [kind for kind in kinds if kind not in self._probes]
        for kind in new[-_MOST_PROBES_OF_A_CALL:]:
            probing = self._probe(kind, probe_of(kinds[kind], fields), count)
            self._probes[kind] = asyncio.create_task(probing)
        probes = {kind: self._probes[kind] for kind in kinds if kind in self._probes}
        added = {}
        for kind, probe in probes.items():
            if tokens := await asyncio.shield(probe):
                added[kind] = max(0, tokens - own_tokens)
        return ImageTokens(added, fields)

    def forget(self) -> None:
        """A count has proved wrong, so the server may now resize otherwise."""
        self._probes.clear()

    def forget_links(self, links: Iterable[ImagePart], fields: Json) -> None:
        for link in links:
            self._probes.pop(_kind_of(link, fields), None)

    async def _probe(self, kind: _Kind, probe: Json, count: CountProbe) -> int | None:
        tokens = None
        try:
            async with self._turns:
                tokens = await count(probe)
        finally:
            if tokens is None:  # this file may be at fault, and not its size
                self._probes.pop(kind, None)
        return tokens
