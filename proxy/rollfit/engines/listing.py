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
    by_id = {listed.id: listed for listed in listing.data}
    found = {}
    for listed in listing.data:
        base = listed
        if listed.parent:
            base = by_id.get(listed.parent, listing.data[0])
        found[listed.id] = Card(
            tokenizer=base.root,
            window=base.max_model_len or None,
            base_model=base.root or base.id,
            is_adapter=bool(listed.parent),
        )
    return found


def read(data: bytes | None, shape: type[T]) -> T | None:
    """None if there was no answer, or one of another shape."""
    try:
        return msgspec.json.decode(data or b"", type=shape)
    except (msgspec.MsgspecError, UnicodeError):
        return None
