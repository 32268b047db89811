"""Two real servers: SmolLM2 with both parsers, and a tiny model with none and a small cache.

Set TEST_SGLANG_URL and TEST_BARE_SGLANG_URL to reuse two that were started like these.
"""

import collections
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.peers.sglang import real
from tests.support import servers, tiny_model
from tests.support.clients import Agent

TALLY = collections.Counter()


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model.build(folder, seed=0)
    return folder


@pytest.fixture(scope="session")
def _urls(tiny_weights):
    if "TEST_SGLANG_URL" in os.environ:
        yield os.environ["TEST_SGLANG_URL"], os.environ["TEST_BARE_SGLANG_URL"]
        return
    parsers = ["--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"]
    small_cache = ["--max-total-tokens", real.BARE_CACHE]
    both = [
        real.sglang(servers.MODEL, *parsers, "--max-total-tokens", 4096),
        real.sglang(tiny_weights, *small_cache, "--served-model-name", tiny_model.NAME),
    ]
    with contextlib.ExitStack() as stack:
        for server in both:
            stack.callback(server.stop)
        with ThreadPoolExecutor() as pool:
            list(pool.map(servers.Server.start, both))
        yield [server.url for server in both]


@pytest.fixture(scope="session")
def sglang_url(_urls):
    return _urls[0]


@pytest.fixture(scope="session")
def bare_url(_urls):
    return _urls[1]


@pytest.fixture(scope="session")
def gateway(sglang_url, tmp_path_factory):
    with gateway_for(sglang_url, tmp_path_factory) as agent:
        yield agent


@pytest.fixture(scope="session")
def bare(bare_url, tmp_path_factory):
    with gateway_for(bare_url, tmp_path_factory, "--token-in") as agent:
        yield agent


@contextlib.contextmanager
def gateway_for(upstream, tmp_path_factory, *flags, counts=True):
    store = tmp_path_factory.mktemp("store") / "rollfit.db"
    with servers.rollfit(upstream, store, "--max-drop-rate", 1, *flags) as server:
        agent = Agent(server.url)
        agent.server = server
        servers.wait_for(lambda: not counts or "Counting with" in server.log, 300)
        yield agent


@pytest.fixture
def tally():
    """Printed at the end: the figures of docs/measurements.md."""
    return TALLY


def pytest_terminal_summary(terminalreporter):
    for name, count in TALLY.items():
        terminalreporter.write_line(f"{name}: {count}")
