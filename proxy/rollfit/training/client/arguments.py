"""The trainer's values as plain JSON, and as parts of a URL.

A value that JSON would silently change, such as NaN, is refused.
"""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from rollfit.core import address
from rollfit.core.errors import ConfigError
from rollfit.core.request import MAX_ID_LENGTH, has_control_character
from rollfit.core.wire import Json
from rollfit.training.options import finite


def given(**fields: object) -> Json:
    """The fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def run(name: str | None) -> str | None:
    """A checked run name. An empty one is refused, since a query cannot tell it from none."""
    if name is None:
        return None
    fits = isinstance(name, str) and 0 < len(name) <= MAX_ID_LENGTH
    if not fits or has_control_character(name):
        problem = f"A run's name needs 1 to {MAX_ID_LENGTH} printable characters"
        raise ConfigError(f"{problem}, unlike {name!r:.40}.")
    return name


def text(name: object) -> str | None:
    if name is None:
        return None
    return str(name)


def whole(number: Any) -> int | None:
    """numpy's and torch's numbers become plain ones, and 3.0 becomes 3."""
    if number is None:
        return None
    if getattr(number, "ndim", None) == 0:
        number = number.item()
    if isinstance(number, float) and number.is_integer():
        return int(number)
    try:
        return operator.index(number)
    except TypeError:
        raise ConfigError(
            f"A step, a version or a limit must be a whole number, not {number!r}."
        ) from None


def reward(value: float | None, name: str = "A reward") -> float | None:
    if value is None:
        return None
    return finite(value, name)


def scores(named: Mapping[str, float] | None) -> dict[str, float] | None:
    if named is None:
        return None
    if not isinstance(named, Mapping):
        raise ConfigError(f"scores must map names to numbers, unlike {named!r:.80}.")
    checked = {str(name): finite(score, f"The score {name!r}") for name, score in named.items()}
    return checked or None


def turn_rewards(values: Iterable[float | None] | None) -> list[float | None] | None:
    if values is None:
        return None
    # A mapping would give its keys.
    if isinstance(values, Mapping) or not isinstance(values, Iterable):
        raise ConfigError(f"turn_rewards must list each turn's reward, unlike {values!r:.80}.")
    return [reward(value, "Each of turn_rewards") for value in values] or None


def json_object(fields: Mapping[str, Any] | None, name: str) -> Json | None:
    """A copy. NaN would arrive as null, which in a pin of the sampling means "not named"."""
    if fields is None:
        return None
    if not isinstance(fields, Mapping):
        raise ConfigError(f"{name} must be a dict, unlike {fields!r:.80}.")
    try:
        copy: Json = json.loads(json.dumps(fields, allow_nan=False, default=_builtin))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} must hold only JSON's values ({error}). Convert it.") from None
    return copy


def _builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")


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


def path_segment(name: str) -> str:
    """An id, escaped so that it is one segment of a URL's path."""
    text = str(name)
    if name is None or not 0 < len(text) <= MAX_ID_LENGTH:
        raise ConfigError(f"An id needs 1 to {MAX_ID_LENGTH} characters, unlike {name!r:.40}.")
    if text in (".", ".."):
        # HTTP clients resolve these as they would in a file's path.
        return "%2E" * len(text)
    return quote(text, safe="", errors="replace")
