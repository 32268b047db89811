"""Load a model's tokenizer and its other small files, from the hub or from a folder."""

import os
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollfit.core.errors import UncountableError
from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json

# transformers swaps its module for another while it is imported. A second thread that waits for
# that import is left with the first module, which is empty.
_importing = threading.Lock()


def load_tokenizer(name: str, *, rebuilt: bool, trust_remote_code: bool) -> Any:
    """transformers 5 rebuilds parts of a tokenizer from its class. Unless `rebuilt`, it may not."""
    # transformers reads these as it is imported; without them it remarks on the missing PyTorch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", category=FutureWarning, module="transformers")
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise UncountableError(f"the tokenizer {name} is not a folder on this machine")
    try:
        with _importing:
            from transformers import AutoTokenizer, PreTrainedTokenizerFast

        # An explicit False also keeps transformers from asking on the terminal.
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=bool(trust_remote_code))
        built_in = type(tokenizer).__module__.startswith("transformers.models.")
        if built_in and not rebuilt and model_file(name, "tokenizer.json"):
            special_tokens: dict[str, Any] = tokenizer.special_tokens_map
            tokenizer = PreTrainedTokenizerFast.from_pretrained(name, **special_tokens)
    except Exception as error:
        if "trust_remote_code" in str(error):
            cause = "it needs code from its repository, which only --trust-remote-code runs"
        else:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise UncountableError(f"the tokenizer {name} cannot be loaded: {cause}") from error
    # Given only a config.json, transformers makes a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise UncountableError(f"the tokenizer {name} has no vocabulary: its files are missing")
    return tokenizer


def model_file(name: str, filename: str) -> Path | None:
    from transformers.utils.hub import cached_file

    try:
        path = cached_file(name, filename)
    except OSError:
        return None
    return Path(path) if path else None


def file_names(name: str) -> list[str]:
    if Path(name).is_dir():
        return [file.name for file in Path(name).iterdir()]
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(name)
    except Exception:  # offline; if the guess is wrong, the first reply's usage shows it
        return []


class Pads(NamedTuple):
    """The ids that stand in a prompt for what is no text. A model for text alone has none."""

    image: int | None = None
    texts: Mapping[int, str] = {}  # of each, by id: an image's, a video's and a sound's


def pads_of(tokenizer: Any) -> Pads:
    """As the model's config.json names them."""
    file = model_file(tokenizer.name_or_path, "config.json")
    config = (_read_file(file) if file else None) or {}
    ids = {}
    for kind in ("image", "video", "audio"):
        stated = config.get(f"{kind}_token_id", config.get(f"{kind}_token_index"))
        if type(stated) is int and 0 <= stated < len(tokenizer):
            ids[kind] = stated
    texts = {each: tokenizer.convert_ids_to_tokens(each) for each in ids.values()}
    return Pads(ids.get("image"), texts)


# How a model would have its tokens drawn, and which ones end a reply

GENERATION_CONFIG = "generation_config.json"
_MOST_BYTES = 1 << 20


def stated_defaults(model: str) -> Json | None:
    """The file's sampling fields. None if this machine does not have the file."""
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
    except (OSError, ValueError):
        return None
    return _read_file(path) if path else None


def _read_file(path: Path) -> Json | None:
    try:
        if path.stat().st_size > _MOST_BYTES:
            return None
        return msgspec.json.decode(path.read_bytes(), type=Json)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None


def _find(model: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    local = Path(model, GENERATION_CONFIG)
    if local.is_file():
        return local
    cached = try_to_load_from_cache(model, GENERATION_CONFIG)
    if isinstance(cached, str):
        return Path(cached)
    return None
