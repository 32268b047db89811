import pytest

from tests.gateway.conftest import serve  # noqa: F401
from tests.support.tiny_vision import tiny_vision


@pytest.fixture(scope="session")
def vision():
    """A tiny Qwen3-VL on a real vLLM, which all tests of images share."""
    with tiny_vision() as model:
        yield model


def pytest_collection_modifyitems(items):
    for item in items:
        if "vision" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
