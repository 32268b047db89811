import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import servers


@pytest.fixture(scope="session")
def gateway_url(vllm_url, tmp_path_factory):
    store = tmp_path_factory.mktemp("trainers") / "rollfit.db"
    caps = "--max-model-len", 256, "--max-prompt-tokens", 128, "--max-response-tokens", 6
    with servers.rollfit(vllm_url, store, *caps) as gateway:
        yield gateway.url


@pytest.fixture
def policy():
    """The model that vLLM serves."""
    return AutoModelForCausalLM.from_pretrained(servers.MODEL, dtype=torch.float32)
