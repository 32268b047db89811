"""A call's lists of media, which are stored as what they add to those of its prompt's base."""

from collections.abc import Callable
from contextlib import suppress

from cachetools import LRUCache

from rollfit.core.media import Media, PackedMedia, unpack_media

_MOST_ITEMS = 250_000  # of about 200 bytes each


class StoredMedia:
    """Gives the whole lists of any call, and keeps the latest for the calls that follow."""

    def __init__(self, packed_at: Callable[[int], PackedMedia | None]) -> None:
        """`packed_at` reads the call with a `seq`, or raises LostError."""
        self._packed_at = packed_at
        self._known: LRUCache[int, Media] = LRUCache(_MOST_ITEMS, _weight)

    def whole(self, seq: int) -> Media:
        """Follow the bases back to a call whose lists are known, and then add what each adds."""
        additions = []
        at: int | None = seq
        while at is not None and at not in self._known and (packed := self._packed_at(at)):
            additions.append(packed)
            at = packed.base
        media = Media() if at is None else self._known.get(at, Media())
        for packed in reversed(additions):
            media = unpack_media(packed, media)
        self.remember(seq, media, instead_of=at)
        return media

    def remember(self, seq: int, media: Media, *, instead_of: int | None) -> None:
        if instead_of is not None:
            self._known.pop(instead_of, None)
        with suppress(ValueError):  # larger than the whole cache
            self._known[seq] = media


def _weight(media: Media) -> int:
    return len(media.images) + len(media.digests) + 2
