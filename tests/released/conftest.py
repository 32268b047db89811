import pytest

from tests.support import servers


@pytest.fixture(scope="session")
def upstream():
    with servers.fake_vllm("--max-model-len", 256) as server:
        yield server.url


@pytest.fixture(scope="session")
def gateway(upstream, tmp_path_factory):
    """This checkout's. It takes one call at a time, so that a second is refused."""
    store = tmp_path_factory.mktemp("released") / "rollfit.db"
    with servers.rollfit(upstream, store, "--max-in-flight", 1) as server:
        yield server.url
