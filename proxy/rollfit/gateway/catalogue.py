"""One list of models from those of all the replicas."""

from collections.abc import Sequence
from typing import NamedTuple

from rollfit.engines.base import Card, Engine
from rollfit.gateway.discovery import Server


class Entry(NamedTuple):
    card: Card
    engine: Engine
    label: str
    follows_flags: bool = True  # --tokenizer and --chat-template describe it


def entries(servers: Sequence[Server]) -> dict[str, Entry]:
    """The first replica that lists a model speaks for it, and the smallest window holds.

    A replica that is down has a say only if none that is up lists the model.
    """
    offers: dict[str, list[Server]] = {}
    for server in servers:
        for name in server.cards:
            offers.setdefault(name, []).append(server)
    found = {}
    bases: dict[str | None, str] = {}
    for name, listing in offers.items():
        speakers = [server for server in listing if server.replica.up] or listing
        card = _smallest([server.engine.completed(server.cards[name]) for server in speakers])
        found[name] = Entry(card, speakers[0].engine, name)
        if not card.is_adapter:
            bases.setdefault(card.base_model, name)
    first_base = next((entry.card.base_model for entry in found.values()), None)
    return {name: _placed(entry, bases, first_base) for name, entry in found.items()}


def _smallest(cards: list[Card]) -> Card:
    return cards[0]._replace(
        window=min(filter(None, (card.window for card in cards)), default=None),
        longest_prompt=min(filter(None, (card.longest_prompt for card in cards)), default=None),
    )


def _placed(entry: Entry, bases: dict[str | None, str], first_base: str | None) -> Entry:
    card = entry.card
    if card.is_adapter:
        entry = entry._replace(label=bases.get(card.base_model) or card.base_model or entry.label)
    return entry._replace(follows_flags=card.base_model == first_base or not card.tokenizer)
