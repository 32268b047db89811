"""The test model's files, for suites that then run with no network."""

from huggingface_hub import hf_hub_download

from tests.support.servers import MODEL

TOKENIZER = ("config.json", "tokenizer.json", "tokenizer_config.json")
ALL_BUT_WEIGHTS = (
    *TOKENIZER,
    "generation_config.json",
    "special_tokens_map.json",
    "merges.txt",
    "vocab.json",
)


def download(*names):
    """By name, since a mirror of the hub may fail to list what `main` holds."""
    return [hf_hub_download(MODEL, name) for name in names]
