"""Ask the replicas what they serve. The same request is their health probe."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import msgspec

from rollfit.upstream.client import ConnectionLostError, Upstream
from rollfit.upstream.replicas import Replica

T = TypeVar("T")
_PROBE_SECONDS = 10


class Card(NamedTuple):
    """One served name. A LoRA adapter has its parent's root and window."""

    root: str | None
    window: int | None


class Listing(NamedTuple):
    cards: dict[str, Card] | None  # None if no replica listed its models
    unauthorized: bool


class Details(NamedTuple):
    version: str | None = None
    chat_template: str | None = None  # with --enable-tokenizer-info-endpoint only


class _Entry(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Entry]


class _Version(msgspec.Struct):
    version: str


class _TokenizerInfo(msgspec.Struct):
    chat_template: str


async def list_models(upstream: Upstream, headers: Mapping[str, str]) -> Listing:
    """Where replicas disagree on a window, the smallest holds."""
    answers = await asyncio.gather(*(_probe(upstream, r, headers) for r in upstream.replicas.all))
    lists = [models.data for _, models in answers if models]
    cards: dict[str, Card] = {}
    for entries in lists:
        by_id = {entry.id: entry for entry in entries}
        for entry in entries:
            base = by_id.get(entry.parent or "", entries[0]) if entry.parent else entry
            windows = (base.max_model_len, cards.get(entry.id, Card(None, None)).window)
            cards[entry.id] = Card(base.root, min(filter(None, windows), default=None))
    unauthorized = not lists and any(status in (401, 403) for status, _ in answers)
    return Listing(cards if lists else None, unauthorized)


async def details(upstream: Upstream, headers: Mapping[str, str]) -> Details:
    _, version = await _get(upstream, "/version", _Version, headers)
    _, info = await _get(upstream, "/tokenizer_info", _TokenizerInfo, headers)
    return Details(version.version if version else None, info.chat_template if info else None)


async def _probe(
    upstream: Upstream, replica: Replica, headers: Mapping[str, str]
) -> tuple[int | None, _Models | None]:
    # Not /health: a gateway may lack it, and LiteLLM's runs a completion on every model.
    status, models = await _get(upstream, "/v1/models", _Models, headers, replica)
    replica.up = status is not None and status < 500
    return status, models


async def _get(
    upstream: Upstream,
    path: str,
    shape: type[T],
    headers: Mapping[str, str],
    replica: Replica | None = None,
) -> tuple[int | None, T | None]:
    try:
        request = upstream.request(path, None, headers, replica=replica)
        async with asyncio.timeout(_PROBE_SECONDS), request as reply:
            data = await reply.read()
    except (ConnectionLostError, TimeoutError):
        return None, None
    try:
        return reply.status, msgspec.json.decode(data, type=shape) if reply.status == 200 else None
    except (msgspec.MsgspecError, UnicodeError):
        return reply.status, None
