import pytest

from tests.gateway.conftest import _fakes, fake, serve  # noqa: F401
from tests.support.tiny_experts import tiny_experts


@pytest.fixture(scope="module", params=["0.32", pytest.param("0.24", marks=pytest.mark.variant)])
def moe(request):
    with tiny_experts(request.param) as model:
        yield model
