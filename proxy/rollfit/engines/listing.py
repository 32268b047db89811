"""The answer to GET /v1/models, and reading what else a server says about itself."""

from typing import TypeVar

import msgspec

from rollfit.engines.base import Card

T = TypeVar("T")


class Listed(msgspec.Struct):
    id: str
    owned_by: object = None
    root: str | None = None  # the model argument; of an adapter, its path
    parent: str | None = None  # of an adapter
    max_model_len: int | None = None


class Listing(msgspec.Struct):
    data: list[Listed]


def cards(data: bytes) -> dict[str, Card] | None:
    listing = read(data, Listing)
    if listing is None:
        return None
    bases = {listed.id: listed for listed in listing.data if not listed.parent}
    found = {}
    for listed in listing.data:
        base = listed
        if listed.parent:
            base = bases.get(listed.parent, listing.data[0])
        # An adapter that takes its base's only name is that model with newer weights: no call can
        # reach the base any more.
        replaces_base = bases.keys() == {listed.id}
        found[listed.id] = Card(
            tokenizer=base.root,
            window=base.max_model_len or None,
            base_model=base.root or base.id,
            is_adapter=bool(listed.parent) and not replaces_base,
        )
    return found


def read(data: bytes | None, shape: type[T]) -> T | None:
    """None if there was no answer, or one of another shape."""
    try:
        return msgspec.json.decode(data or b"", type=shape)
    except (msgspec.MsgspecError, UnicodeError):
        return None
