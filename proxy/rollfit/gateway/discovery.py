"""Ask the replicas what they serve. The same request is their health probe."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from rollfit import engines
from rollfit.engines.base import Card, Engine
from rollfit.upstream.client import Upstream
from rollfit.upstream.replicas import Replica


class Listing(NamedTuple):
    """The models of all replicas. The first replica that listed any speaks for the rest."""

    cards: dict[str, Card]
    replica: Replica
    kind: type[Engine]


async def list_models(
    upstream: Upstream, headers: Mapping[str, str], engine: str
) -> tuple[Listing | None, bool]:
    """The listing, if any replica gave one, and whether a key is what it takes to get one."""
    replicas = upstream.replicas.all
    answers = await asyncio.gather(*(upstream.probe(replica, headers) for replica in replicas))
    listings = []
    for replica, answer in zip(replicas, answers, strict=True):
        if answer and answer.status == 200:
            kind = engines.kind_of(answer.data, engine)
            if (cards := kind.cards(answer.data)) is not None:
                listings.append(Listing(cards, replica, kind))
    if not listings:
        return None, any(answer and answer.status in (401, 403) for answer in answers)
    return listings[0]._replace(cards=_merged(listings)), False


async def find_engine(upstream: Upstream, listing: Listing, headers: Mapping[str, str]) -> Engine:
    async def get(path: str) -> bytes | None:
        answer = await upstream.get(listing.replica, path, headers)
        return answer.data if answer and answer.status == 200 else None

    return await listing.kind.discover(listing.cards, get)


def _merged(listings: list[Listing]) -> dict[str, Card]:
    """Where replicas disagree on a window, the smallest holds."""
    merged: dict[str, Card] = {}
    for listing in listings:
        for name, card in listing.cards.items():
            windows = [card.window, merged.get(name, card).window]
            merged[name] = card._replace(window=min(filter(None, windows), default=None))
    return merged
