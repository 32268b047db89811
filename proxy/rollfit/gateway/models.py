"""What is known about each served model: its window, and who counts its prompts."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rollfit import engines
from rollfit.core.drop import Drop
from rollfit.core.errors import HttpError
from rollfit.core.record import CountedBy, Mode
from rollfit.engines.base import Card, Engine
from rollfit.fitting.budget import Budget
from rollfit.gateway import discovery
from rollfit.gateway.loading import Loading, Tokenizers
from rollfit.prompts.local import LocalCounter
from rollfit.settings import Settings
from rollfit.telemetry.log import Warnings, logger, printable
from rollfit.upstream.client import Upstream
from rollfit.upstream.keys import key_headers

UNLISTED = "unknown"  # the metrics label of a name that the server does not list
_LOAD_PATIENCE = 30  # seconds that calls wait for a tokenizer which the server could stand in for
_MOST_NAMES_SHOWN = 10
_FRESH = 0.25  # seconds for which a list of models is trusted to lack a name


@dataclass(slots=True, eq=False)
class Model:
    label: str
    card: Card
    budget: Budget
    engine: Engine
    loading: Loading | None
    patient_until: float | None  # None: nobody else can count, so wait for the tokenizer
    server_counts: bool = True  # until /tokenize proves to be missing
    prefer_server: bool = False  # after a mismatch

    def budget_for(self, mode: Mode) -> Budget:
        if mode == "judge":  # no trainer reads its tokens, so no trainer's cap applies
            own = self.budget
            return Budget(own.window, own.min_reply, longest_prompt=own.longest_prompt)
        return self.budget

    @property
    def counter(self) -> LocalCounter | None:
        if self.loading and self.loading.done():
            return self.loading.result()
        return None

    @property
    def _trusted_counter(self) -> LocalCounter | None:
        """After a mismatch, the tokenizer here may not be the server's."""
        return None if self.prefer_server else self.counter

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokens with which it may end a reply. Empty if they are not known."""
        counter = self._trusted_counter
        return counter.end_ids if counter else frozenset()

    def knows_ids(self, ids: list[int]) -> bool:
        """False only where one of them is sure to be outside its vocabulary."""
        if min(ids) < 0:
            return False
        counter = self._trusted_counter
        return counter is None or max(ids) < counter.vocabulary_size

    @property
    def settled(self) -> bool:
        impatient = self.patient_until is not None and time.monotonic() >= self.patient_until
        return self.loading is None or self.loading.done() or impatient

    @property
    def counted_by(self) -> CountedBy | None:
        if self.server_counts and (self.prefer_server or not self.counter):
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
        self.engine = engines.undiscovered(settings.engine)
        self._cards: dict[str, Card] = {}
        self._listed: dict[str, Model] = {}
        self._unlisted: Model | None = None
        self._refreshing: asyncio.Task[None] | None = None
        self._refreshed = 0.0
        self._unauthorized = False
        self._may_have_restarted = False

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
            self._unlisted = self._build(UNLISTED, Card())
        return self._unlisted

    def not_ready(self) -> str | None:
        if not any(replica.up for replica in self._upstream.replicas.all):
            return "no upstream answers: start the server, or check --upstream"
        if self._unauthorized and not self.known:
            return "upstream wants a key to list its models: set --upstream-key"
        if not self.known or any(model.budget.window is None for model in self.known):
            return "upstream does not state its window: set --max-model-len and --tokenizer"
        if not all(model.settled for model in self.known):
            return "the tokenizer is loading"
        return None

    async def get(self, name: str | None, headers: Mapping[str, str]) -> Model:
        model = self._find(name)
        if model is None and self._is_worth_refreshing:  # perhaps a LoRA that was just loaded
            await self.refresh(headers)
            model = self._find(name)
        model = model or self.unlisted
        if model.loading and not model.settled:
            patience = model.patient_until and model.patient_until - time.monotonic()
            await asyncio.wait([model.loading], timeout=patience)
        return model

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
        """Read the model lists again. Callers share one request, lending their key if it needs one.

        With `anew`, a request that began before this one does not count.
        """
        if anew and self._refreshing:
            self._may_have_restarted = True
            await asyncio.shield(self._refreshing)
        lent = key_headers(headers or {})
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh(self._key))
        await asyncio.shield(self._refreshing)
        if self._unauthorized and lent and lent != self._key:
            await self._refresh(lent)

    def close(self) -> None:
        if self._refreshing:
            self._refreshing.cancel()

    @property
    def _described(self) -> bool:
        return bool(self._settings.max_model_len and self._settings.tokenizer)

    @property
    def _is_worth_refreshing(self) -> bool:
        if self._described and not any(card.window for card in self._cards.values()):
            return False  # upstream has nothing to add to the flags
        return self._unauthorized or time.monotonic() - self._refreshed > _FRESH

    def _find(self, name: str | None) -> Model | None:
        if name is None:
            return next(iter(self._listed.values()), None)
        if name not in self._listed:
            name = self.engine.answers_as(name, self._listed)
        return self._listed.get(name)

    async def _refresh(self, key: dict[str, str]) -> None:
        choice = self._settings.engine
        listing, self._unauthorized = await discovery.list_models(self._upstream, key, choice)
        if listing:
            self._key = key
            is_known = self.engine.is_discovered and isinstance(self.engine, listing.kind)
            if listing.cards != self._cards or self._may_have_restarted or not is_known:
                engine = await discovery.find_engine(self._upstream, listing, key)
                self._adopt(listing.cards, engine)
        self._may_have_restarted = listing is None
        self._refreshed = time.monotonic()

    def _adopt(self, cards: dict[str, Card], engine: Engine) -> None:
        """A model that has not changed keeps what has been learnt of it."""
        unchanged = {}
        if engine == self.engine:
            unchanged = {
                name: model
                for name, model in self._listed.items()
                if self._cards[name] == cards.get(name)
            }
        self._cards = cards
        self.engine = engine
        for message, remedy in engine.shortcomings():
            self._warnings.once(message, f"{message} {remedy}")
        self._listed = {
            name: unchanged.get(name) or self._build(name, card) for name, card in cards.items()
        }
        if self._unlisted and self._unlisted.engine != engine:
            self._unlisted = None
        models = [*self._listed.values(), self._unlisted]
        self._tokenizers.keep_only({model.loading for model in models if model})

    def _build(self, label: str, card: Card) -> Model:
        card = self.engine.completed(card)
        budget = self._settings.budget(card.window, card.longest_prompt)
        loading = None
        if source := self._settings.tokenizer or card.tokenizer:
            loading = self._tokenizers.load(source, self.engine)
        patient_until = None
        if card.window:  # a server that states its window can count too
            patient_until = time.monotonic() + _LOAD_PATIENCE
        self._on_model(label)
        self._announce(label, card, budget)
        return Model(label, card, budget, self.engine, loading, patient_until)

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
