"""What vLLM says about itself."""

from typing import TypeVar

import msgspec

from rollfit.engines.base import Card, Get

T = TypeVar("T")


class _Listed(msgspec.Struct):
    id: str
    root: str | None = None  # the model argument; of an adapter, its path
    parent: str | None = None  # of an adapter
    max_model_len: int | None = None


class _Listing(msgspec.Struct):
    data: list[_Listed]


class _Version(msgspec.Struct):
    version: str


class _TokenizerInfo(msgspec.Struct):
    chat_template: str


def cards(data: bytes) -> dict[str, Card] | None:
    listing = _decode(data, _Listing)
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


async def version(get: Get) -> str | None:
    answer = _decode(await get("/version"), _Version)
    return answer.version if answer else None


async def chat_template(get: Get) -> str | None:
    answer = _decode(await get("/tokenizer_info"), _TokenizerInfo)
    return answer.chat_template if answer else None


def _decode(data: bytes | None, shape: type[T]) -> T | None:
    try:
        return msgspec.json.decode(data or b"", type=shape)
    except (msgspec.MsgspecError, UnicodeError):
        return None
