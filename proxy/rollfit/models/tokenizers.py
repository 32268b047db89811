"""Load tokenizers in the background, each once for all the models that share it."""

import asyncio
import ctypes
import time
from collections.abc import Callable, Collection
from functools import partial
from threading import Thread

from rollfit.core.errors import ConfigError, UncountableError
from rollfit.engines.base import Engine
from rollfit.prompts.local import LocalCounter, PromptOptions
from rollfit.settings import Settings
from rollfit.telemetry.log import logger, printable
from rollfit.upstream.patience import Backoff

_RETRY_SECONDS = (2, 300)


class Loading:
    """One tokenizer, which is tried until it loads."""

    def __init__(self, source: str, load: Callable[[], LocalCounter]) -> None:
        self.counter: LocalCounter | None = None
        self.began = time.monotonic()
        # Calls wait for no later try.
        self.first_try: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._source = source
        self._load = load
        self._retries = Backoff(*_RETRY_SECONDS)
        self._start()

    def retry_if_due(self) -> None:
        if self.counter is None and not self._is_running and self._retries.is_due:
            self._start()

    def _start(self) -> None:
        self._is_running = True
        # A daemon thread, so that a download that hangs cannot hold up shutdown.
        Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        counter = None
        try:
            counter = self._load()
            _return_free_memory()
            source = printable(self._source)
            logger.info("Counting with the tokenizer %s (%s).", source, counter.library)
        except UncountableError as error:
            if not self.first_try.done():
                logger.warning(
                    "Cannot count locally: %s. Until it loads, the server's /tokenize counts "
                    "instead, which is slower. Give --tokenizer a hub id or a folder.",
                    printable(str(error)),
                )
        finally:
            loop = self.first_try.get_loop()
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._end, counter)

    def _end(self, counter: LocalCounter | None) -> None:
        self.counter = counter
        self._is_running = False
        self._retries.put_off()
        if not self.first_try.done():
            self.first_try.set_result(None)


def _return_free_memory() -> None:
    """glibc would keep what a load has freed, tens of megabytes, for a thread that is gone."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Tokenizers:
    def __init__(self, settings: Settings) -> None:
        """Raises ConfigError."""
        self._flagged = PromptOptions(
            _read_template(settings),
            settings.chat_template_kwargs,
            settings.chat_template_content_format,
            settings.trust_remote_code,
        )
        self._plain = PromptOptions(trust_remote_code=settings.trust_remote_code)
        self._loadings: dict[tuple[str, Engine, bool], Loading] = {}

    def load(self, source: str, engine: Engine, *, with_flags: bool) -> Loading:
        """`with_flags` applies --chat-template and the other flags that repeat the server's."""
        options = self._flagged if with_flags else self._plain
        key = (source, engine, options == self._plain)
        if key not in self._loadings:
            self._loadings[key] = Loading(source, partial(engine.load_counter, source, options))
        return self._loadings[key]

    def retry_failed(self) -> None:
        for loading in self._loadings.values():
            loading.retry_if_due()

    def keep_only(self, in_use: Collection[Loading | None]) -> None:
        self._loadings = {key: each for key, each in self._loadings.items() if each in in_use}


def _read_template(settings: Settings) -> str | None:
    if settings.chat_template is None:
        return None
    try:
        # As the server reads it: a byte order mark stays, and line ends become \n.
        return settings.chat_template.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ConfigError(
            f"cannot read {settings.chat_template}: {cause}. Give --chat-template the Jinja file "
            "that the server was started with."
        ) from None
