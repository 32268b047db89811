import os
import tempfile
from pathlib import Path

import pytest

from tests.support import servers

os.environ.update(servers.NO_TELEMETRY | servers.RAY_ENV)


def add_node(nodes, tries=3):
    """Ray gives a node a fixed time to start, which a busy machine can miss."""
    try:
        nodes.add_node(node_ip_address="127.0.0.1", include_dashboard=False)
    except Exception as error:
        if tries == 1 or "timed out during startup" not in str(error):
            raise
        add_node(nodes, tries - 1)


@pytest.fixture(scope="session")
def cluster():
    """Two nodes on loopback. Yields the folder that holds all of Ray's logs."""
    import ray
    from ray.cluster_utils import Cluster

    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as env:
        env.setenv("RAY_TMPDIR", folder)
        # Even with usage statistics off, Ray asks the clouds' metadata services where it runs,
        # unless its home has this file.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        nodes = Cluster(enable_token_auth=False)
        try:
            with pytest.MonkeyPatch.context() as home:
                caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
                home.setenv("XDG_CACHE_HOME", str(caches))  # where the tokenizer is
                home.setenv("HOME", folder)
                home.setenv("TMPDIR", folder)
                for _ in range(2):
                    add_node(nodes)
            ray.init(address=nodes.address)
            yield Path(folder)
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture(scope="session")
def upstream():
    with servers.fake_vllm("--max-model-len", 256) as server:
        yield server.url
