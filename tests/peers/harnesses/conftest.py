import socket

import pytest

from tests.peers.harnesses.bench import Bench
from tests.support import servers


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex() if name != "lo"]:
        pytest.exit("A harness could reach the network from here. Run `scripts/peers harnesses`.")


@pytest.fixture(scope="session")
def upstream():
    port = servers.free_port()
    python = servers.environment("dev") / "bin/python"
    command = [python, "-m", "tests.peers.harnesses.upstream", "--port", port]
    with servers.Server(command, port) as server:
        yield server


def start(upstream, folders, *flags):
    folder = folders.mktemp("bench")
    with servers.rollfit(upstream.url, folder / "calls.db", *flags, ready="/health") as gateway:
        yield Bench(upstream.url, gateway.url, folder)


@pytest.fixture(scope="session")
def bench(upstream, tmp_path_factory):
    """Each prompt is rendered, so its rows show whether a harness sends its history back as is."""
    yield from start(upstream, tmp_path_factory, "--no-token-in")


@pytest.fixture(scope="session")
def extending(upstream, tmp_path_factory):
    """With the default flags, and so with token-in."""
    yield from start(upstream, tmp_path_factory)


@pytest.fixture(scope="session")
def compacting(upstream, tmp_path_factory):
    yield from start(upstream, tmp_path_factory, "--no-token-in", "--on-overflow", "compact")
