import importlib.util
import sys

import pytest

from tests.support import by_heart
from tests.support.servers import VLLM_RELEASES, real_vllm
from tests.support.tiny_model import tiny_model

if importlib.util.find_spec("hypothesis"):  # the peers' environments do without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def vllm_url():
    with real_vllm() as url:
        yield url


@pytest.fixture(scope="session")
def tiny():
    """A tiny model on a real vLLM of its own. Each test loads the weights that it needs."""
    with tiny_model() as model:
        yield model


@pytest.fixture(scope="session")
def reciters():
    with by_heart.reciters() as by_release:
        yield by_release


@pytest.fixture(params=VLLM_RELEASES)
def reciter(request, reciters):
    """A model that knows one reply by heart, on each release of vLLM, with the middleware."""
    return reciters[request.param]


@pytest.fixture(scope="module", autouse=True)
def _forget_hidden_keys():
    """A plug-in keeps an exported key for the life of its process, which here has many jobs."""
    yield
    if keys := sys.modules.get("rollfit.training.keys"):
        keys._hidden.clear()


def pytest_collection_modifyitems(items):
    for item in items:
        if {"vllm_url", "tiny", "reciters"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    # The reciters' two servers take 5 GB until the end, so they start after the demo's has ended.
    items.sort(key=lambda item: "reciters" in item.fixturenames)
