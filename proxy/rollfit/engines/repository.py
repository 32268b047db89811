"""What every engine has to find out from a model's files before it can count."""

import fnmatch
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollfit.core.errors import UncountableError
from rollfit.prompts.pretrained import file_names, model_file


@contextmanager
def loading(tokenizer: str) -> Iterator[None]:
    """Whatever goes wrong with these files becomes an UncountableError."""
    try:
        yield
    except UncountableError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise UncountableError(f"the tokenizer {tokenizer} does not work: {cause}") from error


def renders_with_jinja(name: str, exceptions: tuple[str, ...]) -> bool:
    """`exceptions` begin the names of architectures whose prompts the engine builds in Python."""
    file = model_file(name, "config.json")  # a tokenizer may be saved without its model
    config = json.loads(file.read_bytes()) if file else {}
    for architecture in config.get("architectures") or ():
        if str(architecture).startswith(exceptions):
            return False
    # Listing a hub repository is one more request, so it is made only for Mistral's families.
    if Path(name).is_dir() or "tral" in str(config.get("model_type", "mistral")):
        return not _is_mistral_format(file_names(name))
    return True


def _is_mistral_format(files: list[str]) -> bool:
    own_tokenizer = "tekken.json" in files or fnmatch.filter(files, "tokenizer.model.v*")
    own_weights = fnmatch.filter(files, "consolidated*.safetensors")
    return bool(own_tokenizer and own_weights)
