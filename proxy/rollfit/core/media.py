"""The lists of a prompt's images and other media, as what each call adds to an earlier one's.

A record lists all the media of its prompt, so whole lists would grow with the square of the turns:

    call 1    [a]
    call 2    [a, b]       packed as: call 1, 1 kept, and [b]
    call 3    [a, b, c]    packed as: call 2, 2 kept, and [c]

Unpacked, those three are views of one list.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar, overload

from msgspec import Struct

from rollfit.core.record import Call, Image

T = TypeVar("T")


class Media(NamedTuple):
    """`Call.images` and `Call.media`."""

    images: Sequence[Image] = ()
    digests: Sequence[int] = ()


class PackedMedia(Struct, frozen=True, array_like=True):
    """Each list as how many items it keeps of an earlier call's, and those that follow."""

    base: int | None  # that call: its position in a packed rollout, and its `seq` in the store
    kept_images: int
    images: list[Image]
    kept_digests: int
    digests: list[int]


def media_of(call: Call) -> Media:
    return Media(call.images, call.media)


def pack_media(own: Media, base: int | None, of_base: Media) -> PackedMedia:
    kept_images = shared_items(own.images, of_base.images)
    kept_digests = shared_items(own.digests, of_base.digests)
    return PackedMedia(
        base if kept_images or kept_digests else None,
        kept_images,
        list(own.images[kept_images:]),
        kept_digests,
        list(own.digests[kept_digests:]),
    )


def unpack_media(packed: PackedMedia, of_base: Media) -> Media:
    """Takes the time and the memory of what is added, unless the call branches off."""
    return Media(
        _extended(of_base.images, packed.kept_images, packed.images),
        _extended(of_base.digests, packed.kept_digests, packed.digests),
    )


def begins_with(items: Sequence[T], start: Sequence[T]) -> bool:
    if isinstance(items, _View) and isinstance(start, _View) and items.shared is start.shared:
        return len(items) >= len(start)
    return shared_items(items, start) == len(start)


def shared_items(one: Sequence[T], other: Sequence[T]) -> int:
    """How many leading items are equal."""
    for index, (item, its_match) in enumerate(zip(one, other, strict=False)):
        if item != its_match:
            return index
    return min(len(one), len(other))


def _extended(base: Sequence[T], kept: int, added: list[T]) -> Sequence[T]:
    if not isinstance(base, _View):
        shared = [*base[:kept], *added]
    elif not added or kept == len(base.shared):
        shared = base.shared
        shared += added
    else:  # another call has gone on from there
        shared = base.shared[:kept] + added
    return _View(shared, kept + len(added))


class _View(Sequence[T]):
    """The start of a list that later calls add to."""

    def __init__(self, shared: list[T], length: int) -> None:
        self.shared = shared
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return islice(self.shared, self._length)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: Any) -> Any:
        places = range(self._length)[index]
        if isinstance(places, range):
            return [self.shared[place] for place in places]
        return self.shared[places]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
