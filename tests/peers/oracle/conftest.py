import collections
import functools

import pytest

from rollfit.engines.vllm import rendering
from rollfit.prompts import local
from tests.peers.oracle import marked_tokenizer
from tests.peers.oracle.compare import VERSION
from tests.peers.oracle.official import Renderer

TALLIES = collections.defaultdict(collections.Counter)


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    return marked_tokenizer.write(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def marked_server(marked):
    with Renderer("0.36", marked) as server:
        assert server.version == VERSION
        yield server


@pytest.fixture(scope="session", autouse=True)
def load_each_tokenizer_once():
    with pytest.MonkeyPatch.context() as patch:
        for module, name in [(rendering, "load_tokenizer"), (local, "choose_library")]:
            patch.setattr(module, name, functools.cache(getattr(module, name)))
        yield


@pytest.fixture
def tallies():
    """Counts by heading, printed at the end: the figures of docs/measurements.md."""
    return TALLIES


def pytest_terminal_summary(terminalreporter):
    for heading, tally in TALLIES.items():
        figures = ", ".join(f"{name} {count}" for name, count in tally.items())
        terminalreporter.write_line(f"{heading}: {figures}")
