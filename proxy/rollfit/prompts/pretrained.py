"""Load a model's tokenizer, and tell whether vLLM renders its chats with Jinja at all."""

import fnmatch
import json
import os
import warnings
from pathlib import Path
from typing import Any

from rollfit.core.errors import UncountableError
from rollfit.engines.vllm.rules import Rules

# vLLM builds these models' prompts in Python, whatever template their repositories hold.
_ARCHITECTURES_WITHOUT_JINJA = (
    "GptOss",
    "DeepseekV32",
    "DeepseekV4",
    "KimiK3",
    "MoonshotKimia",
    "Inkling",
    "HYV4VL",
    "Alpamayo2Super",
)


def load_tokenizer(name: str, rules: Rules, *, trust_remote_code: bool) -> Any:
    # transformers reads these as it is imported; without them it remarks on the missing PyTorch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", category=FutureWarning, module="transformers")
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise UncountableError(f"the tokenizer {name} is not a folder on this machine")
    try:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        # An explicit False also keeps transformers from asking on the terminal.
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=bool(trust_remote_code))
        built_in = type(tokenizer).__module__.startswith("transformers.models.")
        if built_in and not rules.rebuilds_tokenizer and _file(name, "tokenizer.json"):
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


def renders_with_jinja(name: str) -> bool:
    file = _file(name, "config.json")  # a tokenizer may be saved without its model
    config = json.loads(file.read_bytes()) if file else {}
    if any(
        str(a).startswith(_ARCHITECTURES_WITHOUT_JINJA) for a in config.get("architectures") or ()
    ):
        return False
    # Listing a hub repository is one more request, so it is made only for Mistral's families.
    if Path(name).is_dir() or "tral" in str(config.get("model_type", "mistral")):
        files = _files(name)
        own_tokenizer = "tekken.json" in files or fnmatch.filter(files, "tokenizer.model.v*")
        return not (own_tokenizer and fnmatch.filter(files, "consolidated*.safetensors"))
    return True


def _file(name: str, filename: str) -> Path | None:
    from transformers.utils.hub import cached_file

    try:
        path = cached_file(name, filename)
    except OSError:
        return None
    return Path(path) if path else None


def _files(name: str) -> list[str]:
    if Path(name).is_dir():
        return [file.name for file in Path(name).iterdir()]
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(name)
    except Exception:  # offline; if the guess is wrong, the first reply's usage shows it
        return []
