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
    bases: dict[str | None, str] = {}  # a base's name, by the path that any replica has it at
    for name, listing in offers.items():
        speakers = [server for server in listing if server.replica.up] or listing
        card = _smallest([server.engine.completed(server.cards[name]) for server in speakers])
        found[name] = Entry(card, speakers[0].engine, name)
        if not card.is_adapter:
            for server in listing:
                bases.setdefault(server.engine.completed(server.cards[name]).base_model, name)
    for name, entry in found.items():
        if entry.card.is_adapter:
            found[name] = _with_its_base(entry, found.get(bases.get(entry.card.base_model, "")))
    first_base = None
    if found and not servers[0].replica.lists_none:
        first_base = next(iter(found.values())).card.base_model
    return {name: _placed(entry, first_base) for name, entry in found.items()}


def _smallest(cards: list[Card]) -> Card:
    return cards[0]._replace(
        window=min(filter(None, (card.window for card in cards)), default=None),
        longest_prompt=min(filter(None, (card.longest_prompt for card in cards)), default=None),
    )


def _with_its_base(adapter: Entry, base: Entry | None) -> Entry:
    if base is None:
        return adapter._replace(label=adapter.card.base_model or adapter.label)
    card = adapter.card._replace(base_model=base.card.base_model)
    return adapter._replace(card=card, label=base.label)


def _placed(entry: Entry, first_base: str | None) -> Entry:
    card = entry.card
    return entry._replace(follows_flags=card.base_model == first_base or not card.tokenizer)
