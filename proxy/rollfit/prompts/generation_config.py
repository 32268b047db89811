"""A model's generation_config.json: how it would have tokens drawn, and which ones end a reply."""

from pathlib import Path

import msgspec

from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json

FILE_NAME = "generation_config.json"
_MOST_BYTES = 1 << 20


def stated_defaults(model: str) -> Json | None:
    """Its sampling fields. None if this machine does not have the file."""
    stated = _read(model)
    if stated is None:
        return None
    return {name: stated[name] for name in NEUTRAL if isinstance(stated.get(name), int | float)}


def stated_end_ids(model: str) -> list[int]:
    ids = (_read(model) or {}).get("eos_token_id")
    return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]


def _read(model: str) -> Json | None:
    """`model` is a folder or a name on the Hub. Nothing is downloaded."""
    try:
        path = _find(model)
        if path is None or path.stat().st_size > _MOST_BYTES:
            return None
        return msgspec.json.decode(path.read_bytes(), type=Json)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None


def _find(model: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    local = Path(model, FILE_NAME)
    if local.is_file():
        return local
    cached = try_to_load_from_cache(model, FILE_NAME)
    if isinstance(cached, str):
        return Path(cached)
    return None
