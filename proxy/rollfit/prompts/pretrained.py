"""Load a model's tokenizer and its other small files, from the hub or from a folder."""

import os
import threading
import warnings
from pathlib import Path
from typing import Any

from rollfit.core.errors import UncountableError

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
