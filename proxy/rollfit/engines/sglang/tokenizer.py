"""A model's tokenizer as SGLang loads it: by transformers 5, with two of its changes undone."""

from typing import Any

from rollfit.core.wire import loads
from rollfit.engines.repository import loading
from rollfit.prompts.pretrained import load_tokenizer, model_file

# In transformers 4, these put BOS in front of a text unless their settings said otherwise.
_ADD_BOS = (
    "CodeLlamaTokenizer",
    "GemmaTokenizer",
    "LlamaTokenizer",
    "CohereTokenizerFast",
)


def load(name: str, *, trust_remote_code: bool) -> Any:
    """Raises UncountableError."""
    tokenizer = load_tokenizer(name, rebuilt=True, trust_remote_code=trust_remote_code)
    if tokenizer.is_fast:
        with loading(name):
            _split_as_its_file_says(tokenizer.backend_tokenizer, name)
            _add_bos_as_its_settings_say(tokenizer, name)
    return tokenizer


def _split_as_its_file_says(backend: Any, name: str) -> None:
    """Only where the tokenizer's class has put in a pre-tokenizer of another kind."""
    file = model_file(name, "tokenizer.json")
    if file is None:
        return
    saved = type(backend).from_file(str(file))
    kinds = {type(each.pre_tokenizer) for each in (saved, backend)}
    if len(kinds) == 2 and type(None) not in kinds:
        for part in ("normalizer", "pre_tokenizer", "decoder"):
            setattr(backend, part, getattr(saved, part))


def _add_bos_as_its_settings_say(tokenizer: Any, name: str) -> None:
    file = model_file(name, "tokenizer_config.json")
    settings = loads(file.read_bytes()) if file else {}
    if not str(settings.get("tokenizer_class")).startswith(_ADD_BOS):
        return
    adds_bos = settings.get("add_bos_token") is not False
    if (tokenizer.add_bos_token, tokenizer.add_eos_token) != (adds_bos, False):
        tokenizer.add_eos_token = False
        tokenizer.add_bos_token = adds_bos
