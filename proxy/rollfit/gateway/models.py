"""What is known about each served model: its window, and who counts its prompts."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from threading import Thread
from typing import Literal

from rollfit.core.errors import ConfigError, UncountableError
from rollfit.fitting.budget import UNBOUNDED, Budget
from rollfit.prompts.local import LocalCounter
from rollfit.settings import Settings
from rollfit.telemetry.log import Warnings, logger, printable
from rollfit.upstream import discovery
from rollfit.upstream.client import Upstream
from rollfit.upstream.discovery import Card, Details

UNLISTED = "unknown"  # the metrics label of a name that the server does not list
_LOAD_PATIENCE = 30  # seconds that calls wait for a tokenizer which the server could stand in for
_FRESH = 0.25
_KEY_HEADERS = ("authorization", "x-api-key")

Loading = asyncio.Future[LocalCounter | None]


@dataclass(slots=True, eq=False)
class Model:
    label: str
    budget: Budget
    version: str | None
    loading: Loading | None
    patient_until: float | None  # None: nobody else can count, so wait for the tokenizer
    server_counts: bool = True  # until /tokenize proves to be missing
    prefer_server: bool = False  # after a mismatch

    @property
    def counter(self) -> LocalCounter | None:
        return self.loading.result() if self.loading and self.loading.done() else None

    @property
    def settled(self) -> bool:
        impatient = self.patient_until is not None and time.monotonic() >= self.patient_until
        return self.loading is None or self.loading.done() or impatient

    @property
    def counted_by(self) -> Literal["local", "server"] | None:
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
        self._settings, self._upstream, self._warnings = settings, upstream, warnings
        self._on_model = on_model
        self._template = _read_template(settings)
        key = settings.upstream_key
        self._key = {"authorization": f"Bearer {key.get_secret_value()}"} if key else {}
        self._cards: dict[str, Card] = {}
        self._details = Details()
        self._loads: dict[tuple[str, Details], Loading] = {}
        self._listed: dict[str, Model] = {}
        self._unlisted: Model | None = None
        self._refreshing: asyncio.Task[None] | None = None
        self._refreshed = 0.0
        self._unauthorized = self._was_down = False

    @property
    def known(self) -> list[Model]:
        """The listed models, or the one that the flags describe when upstream lists none."""
        return list(self._listed.values()) or ([self.unlisted] if self._described else [])

    @property
    def unlisted(self) -> Model:
        """Stands for any other name: a gateway upstream may well override it."""
        if self._unlisted is None:
            self._unlisted = self._build(UNLISTED, Card(None, None))
        return self._unlisted

    def not_ready(self) -> str | None:
        if not any(replica.up for replica in self._upstream.replicas.all):
            return "no upstream answers: start vLLM, or check --upstream"
        if self._unauthorized and not self.known:
            return "upstream wants a key to list its models: set --upstream-key"
        if not self.known or any(model.budget.window == UNBOUNDED for model in self.known):
            return "upstream does not state its window: set --max-model-len and --tokenizer"
        return None if all(model.settled for model in self.known) else "the tokenizer is loading"

    async def get(self, name: str | None, headers: Mapping[str, str]) -> Model:
        model = self._find(name)
        stale = time.monotonic() - self._refreshed > _FRESH or self._unauthorized
        flags_suffice = self._described and not any(card.window for card in self._cards.values())
        if model is None and stale and not flags_suffice:  # perhaps a LoRA that was just loaded
            await self.refresh(headers)
            model = self._find(name)
        model = model or self.unlisted
        if model.loading and not model.settled:
            patience = model.patient_until and model.patient_until - time.monotonic()
            await asyncio.wait([model.loading], timeout=patience)
        return model

    async def refresh(
        self, headers: Mapping[str, str] | None = None, *, anew: bool = False
    ) -> None:
        """Read the model lists again. Callers share one request, lending their key if it needs one.

        With `anew`, a request that began before this one does not count.
        """
        if anew and self._refreshing:
            self._was_down = True
            await asyncio.shield(self._refreshing)
        lent = {name: headers[name] for name in _KEY_HEADERS if headers and name in headers}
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

    def _find(self, name: str | None) -> Model | None:
        return self._listed.get(name) if name else next(iter(self._listed.values()), None)

    async def _refresh(self, key: dict[str, str]) -> None:
        cards, self._unauthorized = await discovery.list_models(self._upstream, key)
        if cards is not None:
            self._key = key
            if cards != self._cards or self._was_down:
                is_vllm = any(card.root or card.window for card in cards.values())
                self._adopt(
                    cards, await discovery.details(self._upstream, key) if is_vllm else Details()
                )
        self._was_down, self._refreshed = cards is None, time.monotonic()

    def _adopt(self, cards: dict[str, Card], details: Details) -> None:
        unchanged = self._cards if details == self._details else {}
        self._cards, self._details = cards, details
        self._listed = {
            name: self._listed[name] if unchanged.get(name) == card else self._build(name, card)
            for name, card in cards.items()
        }
        in_use = {model.loading for model in [*self._listed.values(), self._unlisted] if model}
        self._loads = {key: load for key, load in self._loads.items() if load in in_use}

    def _build(self, label: str, card: Card) -> Model:
        settings, budget = self._settings, self._settings.budget(card.window)
        source = settings.tokenizer or card.root
        loading = self._load(source) if source else None
        patient_until = time.monotonic() + _LOAD_PATIENCE if card.window else None
        self._on_model(label)
        if budget.window < UNBOUNDED:
            logger.info(
                "Model %s: window %d, prompts cut above %d, minimum reply %d.",
                *(printable(label), budget.window, budget.high_mark, budget.min_reply),
            )
        if (settings.min_response_tokens or 0) >= budget.window:
            message = f"--min-response-tokens is not below the window of {label}, and is ignored."
            self._warnings.once(("min_reply", label), f"{message} Lower it.", logging.ERROR)
        if card.window and (settings.max_model_len or 0) > card.window:
            message = f"--max-model-len is above the server's {card.window}, which holds instead."
            self._warnings.once(("window", card.window), message)
        return Model(label, budget, self._details.version, loading, patient_until)

    def _load(self, source: str) -> Loading:
        key = (source, self._details)
        if key not in self._loads:
            load = partial(
                LocalCounter.load,
                source,
                chat_template=self._template or self._details.chat_template,
                server_version=self._details.version,
                template_kwargs=self._settings.chat_template_kwargs,
                content_format=self._settings.chat_template_content_format,
                trust_remote_code=self._settings.trust_remote_code,
            )
            self._loads[key] = loading = asyncio.get_running_loop().create_future()
            # A daemon thread, so that a download that hangs cannot hold up shutdown.
            Thread(target=_load_into, args=(loading, source, load), daemon=True).start()
        return self._loads[key]


def _load_into(loading: Loading, source: str, load: Callable[[], LocalCounter]) -> None:
    counter = None
    try:
        counter = load()
        logger.info("Counting with the tokenizer %s (%s).", printable(source), counter.engine)
    except UncountableError as error:
        logger.warning(
            "Cannot count locally: %s. The server's /tokenize will count instead, which is slower. "
            "Give --tokenizer a hub id or a folder.",
            printable(str(error)),
        )
    finally:
        if not loading.get_loop().is_closed():
            loading.get_loop().call_soon_threadsafe(loading.set_result, counter)


def _read_template(settings: Settings) -> str | None:
    try:
        # As vLLM reads it: a byte order mark stays, and line ends become \n.
        return settings.chat_template.read_text("utf-8") if settings.chat_template else None
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ConfigError(
            f"cannot read {settings.chat_template}: {cause}. Give --chat-template the Jinja file "
            "that vLLM was started with."
        ) from None
