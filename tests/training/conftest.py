import pytest

from tests.support import servers

CAPS = "--max-prompt-tokens", 128, "--max-response-tokens", 8


@pytest.fixture(scope="module")
def upstream():
    with servers.fake_vllm("--max-model-len", 256) as server:
        yield server.url


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("training") / "rollfit.db"


@pytest.fixture(scope="module")
def gateway(upstream, store):
    with servers.rollfit(upstream, store, *CAPS) as server:
        yield server
