"""What is known about each served model: its window, and who counts its prompts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache

from rollfit import engines
from rollfit.core.drop import Drop
from rollfit.core.errors import HttpError
from rollfit.core.record import CountedBy, Mode
from rollfit.engines.base import Card, Engine
from rollfit.fitting.budget import Budget
from rollfit.gateway import catalogue
from rollfit.gateway.catalogue import Entry
from rollfit.gateway.discovery import Discovery
from rollfit.gateway.loading import Loading, Tokenizers
from rollfit.gateway.trust import Trust
from rollfit.prompts.local import LocalCounter
from rollfit.prompts.vocabulary import Vocabulary
from rollfit.settings import Settings, flag
from rollfit.telemetry.log import Warnings, logger, printable
from rollfit.upstream.client import Upstream
from rollfit.upstream.keys import key_headers
from rollfit.upstream.replicas import Replica, Replicas

UNLISTED = "unknown"  # the metrics label of a name that the server does not list
_LOAD_PATIENCE = 30  # seconds that calls wait for a tokenizer which the server could stand in for
_MOST_NAMES_SHOWN = 10
_MOST_NAMES_SOUGHT = 1024
_FRESH = 0.25  # seconds for which the lists are trusted to lack a name that was sought in them


@dataclass(slots=True, eq=False, kw_only=True)
class Model:
    name: str  # as listed
    label: str  # in metrics and warnings: an adapter has its base's, since each step may bring one
    card: Card
    budget: Budget
    engine: Engine
    loading: Loading | None
    trust: Trust  # shared with its aliases and adapters
    all_replicas: Replicas
    look_again: Callable[[], Awaitable[None]]  # at which replicas list it

    @property
    def replicas(self) -> list[Replica]:
        return self.all_replicas.serving(None if self.label == UNLISTED else self.name)

    @property
    def prefer_server(self) -> bool:
        return self.trust.is_lost

    @property
    def server_counts(self) -> bool:
        return any(replica.counts for replica in self.replicas)

    def budget_for(self, mode: Mode) -> Budget:
        if mode == "judge":  # no trainer reads its tokens, so no trainer's cap applies
            own = self.budget
            return Budget(own.window, own.min_reply, longest_prompt=own.longest_prompt)
        return self.budget

    @property
    def counter(self) -> LocalCounter | None:
        return self.loading.counter if self.loading else None

    @property
    def _trusted_counter(self) -> LocalCounter | None:
        """After a mismatch, the tokenizer here may not be the server's."""
        return None if self.prefer_server else self.counter

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens with which it may end a reply. Empty if they are not known."""
        counter = self._trusted_counter
        return counter.end_ids if counter else frozenset()

    @property
    def vocabulary(self) -> Vocabulary | None:
        counter = self._trusted_counter
        return counter.vocabulary if counter else None

    def surely_ends_on(self, token_id: int) -> bool:
        """Most special tokens end nothing, such as those around a tool call."""
        counter = self._trusted_counter
        return counter is not None and token_id in counter.stated_end_ids

    def knows_ids(self, ids: list[int]) -> bool:
        """False only where one of them is sure to be outside its vocabulary."""
        if min(ids) < 0:
            return False
        counter = self._trusted_counter
        return counter is None or max(ids) < counter.vocabulary_size

    @property
    def patience(self) -> float | None:
        """Seconds that a call may still wait for the tokenizer. None: nobody else can count."""
        if self.loading is None or self.loading.first_try.done():
            return 0
        if not self.card.window:  # a server that states its window can count too
            return None
        return max(0, self.loading.began + _LOAD_PATIENCE - time.monotonic())

    @property
    def settled(self) -> bool:
        return self.patience == 0

    @property
    def counted_by(self) -> CountedBy | None:
        if (self.prefer_server or not self.counter) and self.server_counts:
            return "server"
        return "local" if self.counter else None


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
        if opened and self.stands_in_for(opened, name):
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
        entries = catalogue.entries(servers)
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
