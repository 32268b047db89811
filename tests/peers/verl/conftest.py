from pathlib import Path

import pytest

from tests.peers.verl.launch import server_flags
from tests.support import servers, tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model.build(folder, seed=0)
    return folder


@pytest.fixture(scope="session")
def server_url(model):
    with _vllm(model) as server:
        yield server.url


@pytest.fixture(scope="session")
def second_server_url(model):
    with _vllm(model) as server:
        yield server.url


def _vllm(model):
    """The release that verl pins."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "Ray listens on every interface, so run `scripts/peers verl`."
    flags = [*server_flags(), "--logprobs-mode", "processed_logprobs"]  # verl's default
    flags += ["--block-size", tiny_model.BLOCK, "--num-gpu-blocks-override", 1024]  # to save memory
    env = {"OMP_NUM_THREADS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    env["PYTHONPATH"] = f"{servers.ROOT / 'proxy'}:{servers.ROOT}"
    return servers.start_vllm(tiny_model.WINDOW, *flags, release="0.24", model=model, env=env)
