"""One list of models, made from those of all the replicas, and the model that a name stands for."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from rollfit import engines
from rollfit.core.drop import Drop
from rollfit.core.errors import HttpError
from rollfit.engines.base import Card, Engine
from rollfit.fitting.budget import Budget
from rollfit.models.discovery import DiscoveredServer, Discovery
from rollfit.models.model import UNLISTED, Model, Trust
from rollfit.models.tokenizers import Loading, Tokenizers
from rollfit.models.vision import Vision
from rollfit.settings import Settings, flag
from rollfit.telemetry.log import Warnings, logger, printable
from rollfit.upstream.answers import key_headers
from rollfit.upstream.client import Upstream

_MOST_NAMES_SHOWN = 10
_MOST_NAMES_SOUGHT = 1024
_FRESH = 0.25  # seconds for which the lists are trusted to lack a name that was sought in them


class Entry(NamedTuple):
    card: Card
    engine: Engine
    label: str
    follows_flags: bool = True  # --tokenizer and --chat-template describe it


class Models:
    def __init__(
        self,
        settings: Settings,
        upstream: Upstream,
        warnings: Warnings,
        on_model: Callable[[str], object],
    ) -> None:
        self._settings = settings
        self._upstream = upstream
        self._warnings = warnings
        self._on_model = on_model
        self._tokenizers = Tokenizers(settings)
        self._key: dict[str, str] = {}
        if settings.upstream_key:
            self._key["authorization"] = f"Bearer {settings.upstream_key.get_secret_value()}"
        self._discovery = Discovery(upstream, settings.engine, self._key, self._adopt)
        self.engine = engines.undiscovered(settings.engine)  # of the first model
        self._entries: dict[str, Entry] = {}
        self._listed: dict[str, Model] = {}
        self._unlisted: Model | None = None
        self._trusts: dict[tuple[str | None, Loading | None], Trust] = {}
        self._visions: dict[tuple[str | None, Loading | None], Vision] = {}
        self._sought: LRUCache[str | None, float] = LRUCache(_MOST_NAMES_SOUGHT)
        self._has_looked = False
        self._waiting = 0  # calls, for a tokenizer
        self._ready_at = time.time()

    @property
    def ready_since(self) -> float:
        """The Unix time of the gateway's start, or at which a call last waited for a tokenizer."""
        return time.time() if self._waiting else self._ready_at

    @property
    def known(self) -> list[Model]:
        """The listed models, or the one that the flags describe when upstream lists none."""
        if self._described and not self._listed:
            return [self.unlisted]
        return list(self._listed.values())

    @property
    def unlisted(self) -> Model:
        """Stands for any other name: a gateway upstream may well override it."""
        if self._unlisted is None:
            self._unlisted = self._build(UNLISTED, Entry(Card(), self.engine, UNLISTED))
        return self._unlisted

    def not_ready(self) -> str | None:
        if not any(replica.up for replica in self._upstream.replicas.all):
            return "no upstream answers: start the server, or check --upstream"
        if not self._has_looked:
            return "upstream is being asked for its models"
        if self._wants_key and not self.known:
            return "upstream wants a key to list its models: set --upstream-key"
        if not self.known or any(model.budget.window is None for model in self.known):
            return "upstream does not state its window: set --max-model-len and --tokenizer"
        if not all(model.settled for model in self.known):
            return "the tokenizer is loading"
        return None

    async def get(self, name: str | None, headers: Mapping[str, str]) -> Model:
        model = self._listed.get(name) if name else self._find(None)
        if model is None or not self._has_looked:
            await self._seek(name, headers)
            model = self._find(name) or self.unlisted
        if model.loading and not model.settled:
            self._waiting += 1
            try:
                await asyncio.wait([model.loading.first_try], timeout=model.patience)
            finally:
                self._waiting -= 1
                self._ready_at = time.time()
        return model

    def engine_for(self, name: str | None, opened: str | None) -> Engine:
        """Of the model that a call will go to, as far as that is known without asking."""
        if opened and name not in self._listed:
            name = opened
        model = self._listed.get(name or "")
        return model.engine if model else self.engine

    def stands_in_for(self, opened: str, name: str | None) -> bool:
        """Whether an opened rollout's model is called in place of the one that the agent named.

        Another listed model is a judge or a helper, unless it is only another name for this one,
        or this adapter's own frozen base.
        """
        if name == opened:
            return False
        named = self._listed.get(name or "")
        if named is None:
            return True
        own = self._find(opened)
        if own is None or named.card.is_adapter:
            return False
        return named.card.base_model == own.card.base_model

    def stands_in_for_judge(self, opened: str, name: str | None) -> bool:
        """Only for a name that nobody lists, and only if no other model could have been meant."""
        own = self._find(opened)
        if own is None or name in self._listed:
            return False
        return all(each.card.base_model == own.card.base_model for each in self._listed.values())

    def with_served_names(self, drop: Drop) -> Drop:
        """For the 404 of a name that upstream does not list."""
        names = list(self._listed)
        if not names:
            return drop
        shown = ", ".join(f"`{name}`" for name in names[:_MOST_NAMES_SHOWN])
        if len(names) > _MOST_NAMES_SHOWN:
            shown += f" and {len(names) - _MOST_NAMES_SHOWN} more"
        remedy = f"Upstream serves {shown}. Name one of them, or open the rollout with its `model`."
        message = f"{drop.error.message} {remedy}"
        error = HttpError(404, message, code="model_not_found", param="model")
        return Drop(drop.reason, error, f"{drop.cause} {remedy}")

    async def refresh(
        self, headers: Mapping[str, str] | None = None, *, anew: bool = False
    ) -> None:
        """Read the lists again, lending a call's key to a replica that wants one.

        `anew` is for a new set of replicas, and forgets that any has been running all along.
        """
        self._tokenizers.retry_failed()
        if anew:
            await self._discovery.start_over()
            self._adopt()  # even if none of them has answered
        else:
            await self._look(headers or {}, anew=False)

    @property
    def _described(self) -> bool:
        return bool(self._settings.max_model_len and self._settings.tokenizer)

    @property
    def _first(self) -> Model | None:
        """The policy, unless that is behind a gateway that lists no models."""
        if self._upstream.replicas.all[0].lists_none:
            return None
        return next(iter(self._listed.values()), None)

    @property
    def _wants_key(self) -> bool:
        return any(server.wants_key for server in self._discovery.servers)

    async def _look(self, headers: Mapping[str, str], *, anew: bool) -> None:
        lent = key_headers(headers)
        await self._discovery.look({} if lent == self._key else lent, anew=anew)
        self._has_looked = True

    async def _seek(self, name: str | None, headers: Mapping[str, str]) -> None:
        """It may be an adapter that was loaded a moment ago, so no earlier list will do."""
        if self._described and not any(each.card.window for each in self._entries.values()):
            return  # upstream has nothing to add to the flags
        sought = self._sought.get(name)
        if sought is not None:
            if self._find(name):
                return  # another name for a listed model
            if time.monotonic() - sought <= _FRESH and not self._wants_key:
                return
        await self._look(headers, anew=sought is None and self._has_looked)
        self._sought[name] = time.monotonic()

    def _find(self, name: str | None) -> Model | None:
        if name is None:
            return self._first
        if name in self._listed:
            return self._listed[name]
        for server in self._discovery.servers:
            model = self._listed.get(server.engine.answers_as(name, server.cards))
            if model and (model.card.is_adapter or model is self._first):  # never a judge
                return model
        return None

    def _adopt(self) -> None:
        """A model that has not changed keeps what has been learnt of it."""
        servers = self._discovery.servers
        entries = _entries(servers)
        if not entries:
            return
        speaker = servers[0] if servers[0].replica.lists_none else next(iter(entries.values()))
        if list(entries.items()) == list(self._entries.items()) and speaker.engine == self.engine:
            return
        unchanged = {
            name: self._listed[name]
            for name, entry in entries.items()
            if entry == self._entries.get(name)
        }
        self._entries = entries
        self.engine = speaker.engine
        for engine in {entry.engine for entry in entries.values()}:
            for message, remedy in engine.shortcomings():
                self._warnings.once(message, f"{message} {remedy}")
        self._listed = {
            name: unchanged.get(name) or self._build(name, entry) for name, entry in entries.items()
        }
        if self._unlisted and self._unlisted.engine != self.engine:
            self._unlisted = None
        models = [model for model in (*self._listed.values(), self._unlisted) if model]
        self._tokenizers.keep_only({model.loading for model in models})
        self._trusts = {(model.card.base_model, model.loading): model.trust for model in models}
        self._visions = {(model.card.base_model, model.loading): model.vision for model in models}

    def _build(self, name: str, entry: Entry) -> Model:
        card, engine, label, follows_flags = entry
        budget = self._settings.budget(card.window, card.longest_prompt)
        loading = None
        if source := (follows_flags and self._settings.tokenizer) or card.tokenizer:
            loading = self._tokenizers.load(source, engine, with_flags=follows_flags)
        if name == label:
            self._on_model(label)
            self._announce(label, card, budget)
        return Model(
            name=name,
            label=label,
            card=card,
            budget=budget,
            engine=engine,
            loading=loading,
            trust=self._trusts.setdefault((card.base_model, loading), Trust()),
            vision=self._visions.setdefault((card.base_model, loading), Vision()),
            image_background=None if engine.drops_alpha else self._settings.image_background,
            all_replicas=self._upstream.replicas,
            look_again=partial(self._look, {}, anew=True),
        )

    def _announce(self, label: str, card: Card, budget: Budget) -> None:
        if budget.window is None:
            return
        logger.info(
            "Model %s: window %d, prompts cut above %d, minimum reply %d.",
            printable(label),
            budget.window,
            budget.high_mark,
            budget.min_reply,
        )
        if (self._settings.min_response_tokens or 0) >= budget.window:
            message = f"--min-response-tokens is not below the window of {label}, and is ignored."
            self._warnings.once(("min_reply", label), f"{message} Lower it.", logging.ERROR)
        if card.window and (self._settings.max_model_len or 0) > card.window:
            message = f"--max-model-len is above the server's {card.window}, which holds instead."
            self._warnings.once(("window", card.window), message)
        for name in ("max_prompt_tokens", "max_response_tokens", "max_observation_tokens"):
            cap = getattr(self._settings, name)
            if cap and cap > budget.window:
                message = (
                    f"{flag(name)} {cap} is above the window of {budget.window}, which holds "
                    "instead. Lower the cap, or raise the window."
                )
                self._warnings.once((name, budget.window), message)


def _entries(servers: Sequence[DiscoveredServer]) -> dict[str, Entry]:
    """The first replica that lists a model speaks for it, and the smallest window holds.

    A replica that is down has a say only if none that is up lists the model.
    """
    offers: dict[str, list[DiscoveredServer]] = {}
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
