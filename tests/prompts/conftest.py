import json
import shutil

import pytest
from huggingface_hub import hf_hub_download

from rollfit.engines.vllm.rendering import load_counter
from tests.support.servers import MODEL


@pytest.fixture(scope="session")
def counter():
    return load_counter(MODEL)


@pytest.fixture(scope="session")
def reference():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def model_folder(tmp_path):
    """Make a copy of SmolLM2's files, with changes given as `config={"key": value}`."""

    def make(**changes):
        for name in ("config", "tokenizer", "tokenizer_config"):
            path = tmp_path / f"{name}.json"
            shutil.copyfile(hf_hub_download(MODEL, path.name), path)
            if name in changes:
                path.write_text(json.dumps(json.loads(path.read_bytes()) | changes[name]))
        return str(tmp_path)

    return make
