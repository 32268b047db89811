"""Load tokenizers in the background, each once for all the models that share it."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from threading import Thread

from rollfit.core.errors import ConfigError, UncountableError
from rollfit.engines.base import Engine
from rollfit.prompts.local import LocalCounter
from rollfit.prompts.options import PromptOptions
from rollfit.settings import Settings
from rollfit.telemetry.log import logger, printable

Loading = asyncio.Future[LocalCounter | None]  # None if it cannot be loaded


class Tokenizers:
    def __init__(self, settings: Settings) -> None:
        """Raises ConfigError."""
        self._options = PromptOptions(
            _read_template(settings),
            settings.chat_template_kwargs,
            settings.chat_template_content_format,
            settings.trust_remote_code,
        )
        self._loadings: dict[tuple[str, Engine], Loading] = {}

    def load(self, source: str, engine: Engine) -> Loading:
        if (source, engine) not in self._loadings:
            loading = self._loadings[source, engine] = asyncio.get_running_loop().create_future()
            load = partial(engine.load_counter, source, self._options)
            # A daemon thread, so that a download that hangs cannot hold up shutdown.
            Thread(target=_load_into, args=(loading, source, load), daemon=True).start()
        return self._loadings[source, engine]

    def keep_only(self, in_use: Collection[Loading | None]) -> None:
        self._loadings = {key: each for key, each in self._loadings.items() if each in in_use}


def _load_into(loading: Loading, source: str, load: Callable[[], LocalCounter]) -> None:
    counter = None
    try:
        counter = load()
        logger.info("Counting with the tokenizer %s (%s).", printable(source), counter.library)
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
