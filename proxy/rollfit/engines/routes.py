"""The routes that servers have alike beside their calls: GET /v1/models and POST /tokenize."""

from typing import TypeVar

import msgspec

from rollfit.core.wire import Json
from rollfit.engines import openai
from rollfit.engines.base import CannotCountError, Card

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


class _Tokenized(msgspec.Struct):
    count: int


def given(body: Json, names: tuple[str, ...]) -> Json:
    """Those of these fields that the request sets."""
    return {name: body[name] for name in names if body.get(name) not in (None, [])}


def decode_count(status: int, data: bytes) -> int | None:
    """None if the server refuses this request. Raises CannotCountError."""
    if status == 200:
        answer = read(data, _Tokenized)
        return answer.count if answer else None
    if (
        status in (404, 405, 501)
        and "does not exist" not in openai.parse_error(status, data).message
    ):
        raise CannotCountError
    return None
