"""A trainer's program that was written for the release runs unchanged."""

from pathlib import Path

import pytest

from tests.support import released, servers

pytestmark = pytest.mark.slow
PROGRAM = Path(__file__).with_name("program.py")
FLAGS = "--max-prompt-tokens", 64, "--max-response-tokens", 16, "--admin-key", "admin-key"


@pytest.fixture(scope="module")
def gateways(upstream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    with (
        servers.rollfit(upstream, folder / "first.db", *FLAGS) as first,
        servers.rollfit(upstream, folder / "second.db", *FLAGS) as second,
    ):
        yield first.url, second.url


def test_on_this_checkout(gateways, upstream):
    output = released.python(PROGRAM, 100, upstream, *gateways, package=servers.ROOT / "proxy")
    assert output == b"Trained.\n"


def test_with_the_released_client_and_this_checkouts_gateways(gateways, upstream):
    assert released.python(PROGRAM, 200, upstream, *gateways) == b"Trained.\n"
