"""The parts of a URL: servers' roots, and ids as path segments."""

from collections.abc import Sequence
from urllib.parse import quote

from rollfit.core import address
from rollfit.core.errors import ConfigError

_LONGEST_ID = 256


def roots(urls: str | Sequence[str], kind: str) -> list[str]:
    """One URL or several, each once, as its server's root."""
    if isinstance(urls, str):
        urls = [urls]
    try:
        found = [address.base_url(str(url)) for url in urls]
    except ValueError as error:
        raise ConfigError(f"The address of each {kind} {error}.") from None
    if not found:
        raise ConfigError(f"Give the URL of at least one {kind}.")
    return list(dict.fromkeys(found))


def segment(name: str) -> str:
    """An id as one segment of a path."""
    text = str(name)
    if name is None or not 0 < len(text) <= _LONGEST_ID:
        raise ConfigError(f"An id needs 1 to {_LONGEST_ID} characters, unlike {name!r:.40}.")
    if text in (".", ".."):
        # HTTP clients resolve these as they would in a file's path.
        return "%2E" * len(text)
    return quote(text, safe="", errors="replace")
