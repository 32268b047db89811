import pytest

from tests.peers.verl.launch import start_vllm
from tests.support import tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model.build(folder, seed=0)
    return folder


@pytest.fixture(scope="session")
def server_url(model):
    with start_vllm(model) as server:
        yield server.url


@pytest.fixture(scope="session")
def second_server_url(model):
    with start_vllm(model) as server:
        yield server.url
