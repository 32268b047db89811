"""The sampling defaults in a model's generation_config.json, where this machine has that file."""

from pathlib import Path

import msgspec
from huggingface_hub import try_to_load_from_cache

from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json

_NAME = "generation_config.json"
_MOST_BYTES = 1 << 20


def stated_defaults(model: str) -> Json | None:
    """`model` is a folder or a name on the Hub. Nothing is downloaded."""
    try:
        path = _find(model)
        if path is None or path.stat().st_size > _MOST_BYTES:
            return None
        stated = msgspec.json.decode(path.read_bytes(), type=Json)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None
    return {name: stated[name] for name in NEUTRAL if isinstance(stated.get(name), int | float)}


def _find(model: str) -> Path | None:
    local = Path(model, _NAME)
    if local.is_file():
        return local
    cached = try_to_load_from_cache(model, _NAME)
    if isinstance(cached, str):
        return Path(cached)
    return None
