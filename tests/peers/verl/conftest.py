from pathlib import Path

import pytest

from tests.peers.verl.launch import documented_vllm_flags
from tests.support import servers, tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model.build(folder, seed=0)
    return folder


@pytest.fixture(scope="session")
def server_url(model):
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "Ray listens on every interface, so run `scripts/peers verl`."
    flags = [*documented_vllm_flags(), "--logprobs-mode", "processed_logprobs"]  # verl's default
    flags += ["--block-size", tiny_model.BLOCK]
    flags += ["--middleware", "tests.peers.verl.faults.FailOnRequest"]
    env = {"OMP_NUM_THREADS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    with servers.start_vllm(tiny_model.WINDOW, *flags, model=model, env=env) as server:
        yield server.url
