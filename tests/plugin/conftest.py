import pytest

from tests.support import servers


@pytest.fixture(scope="session")
def upstream():
    with servers.fake_vllm("--max-model-len", 256) as server:
        yield server.url
