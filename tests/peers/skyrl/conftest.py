import os
import tempfile
from pathlib import Path

import pytest

from tests.peers.skyrl.relay import relay
from tests.support import servers, tiny_model

os.environ.update(servers.RAY_ENV, OMP_NUM_THREADS="1", RAY_AUTH_MODE="disabled")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model.build(folder, seed=0)
    return folder


@pytest.fixture(scope="session")
def server(model):
    """A vLLM of the suite's own, since SkyRL pauses it and changes its weights."""
    flags = ["--served-model-name", tiny_model.NAME, "--block-size", tiny_model.BLOCK]
    flags += ["--logprobs-mode", "processed_logprobs", "--enable-lora"]
    env = tiny_model.ENV | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    vllm = servers.start_vllm(tiny_model.WINDOW, *flags, model=model, env=env)
    with vllm, relay(vllm.url) as url:
        yield url


@pytest.fixture(scope="session")
def cluster():
    """One node, which SkyRL joins as it would a user's cluster."""
    import ray
    from ray.cluster_utils import Cluster

    from tests.peers.ray.conftest import add_node

    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "Ray and SkyRL may call out, so run `scripts/peers skyrl`."
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as env:
        env.setenv("RAY_TMPDIR", folder)
        nodes = Cluster()
        try:
            add_node(nodes)
            env.setenv("RAY_ADDRESS", nodes.address)
            yield Path(folder)
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("gateway") / "rollfit.db"


@pytest.fixture(scope="session")
def job_of(tmp_path_factory, store, model, server, cluster):
    """Makes jobs for a gateway that runs already, and that has never heard of SkyRL's servers."""
    from tests.peers.skyrl.jobs import PROMPT_CAP, SkyrlJob

    def make(train, **settings):
        folder = tmp_path_factory.mktemp("job")
        settings |= {"rollfit.gateways": gateway.url, "trainer.run_name": folder.name}
        return SkyrlJob(folder, model, server, train, **settings)

    nowhere = f"http://127.0.0.1:{servers.free_port()}"
    caps = "--max-prompt-tokens", PROMPT_CAP, "--max-response-tokens", 6
    with servers.rollfit(nowhere, store, *caps, ready="/health") as gateway:
        yield make
