import contextlib
import functools
import itertools
import threading

import httpx
import pytest

from rollfit.engines.vllm import rendering
from rollfit.server.process import Server, listen
from rollfit.settings import Settings
from tests.support import servers
from tests.support.clients import Agent, Fake

_load_once = functools.cache(rendering.load_counter)


@pytest.fixture(scope="session")
def _fakes():
    """Started on demand, and shared: `_fakes(0)`, `_fakes(1)`."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda _: Fake(stack.enter_context(servers.fake_vllm())))


@pytest.fixture
def fake(_fakes):
    return _fakes(0).reset()


@pytest.fixture
def other_fake(_fakes):
    return _fakes(1).reset()


@pytest.fixture
def three_fakes(_fakes):
    return [_fakes(number).reset() for number in range(3)]


@pytest.fixture
def serve(request, tmp_path, monkeypatch):
    """Start the server of `rollfit serve` on a thread, by default in front of the fake."""
    monkeypatch.setattr(rendering, "load_counter", _load_once)
    numbers = itertools.count()

    def start(upstream=None, *, transport=None, ready=True, **flags):
        upstream = upstream or request.getfixturevalue("fake").url
        flags.setdefault("store", tmp_path / f"{next(numbers)}.db")
        port = flags.setdefault("port", servers.free_port())
        flags.setdefault("drain_timeout", 1)
        settings = Settings.load(upstream=upstream, **flags)
        listener = stack.enter_context(listen(settings))
        server = Server(settings, transport)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()

        def stop():
            server.should_exit = True
            thread.join()

        stack.callback(stop)
        agent = stack.enter_context(Agent(f"http://127.0.0.1:{port}"))
        agent.gateway, agent.stop_gateway = server.gateway, stop

        def is_up():
            with contextlib.suppress(httpx.TransportError):
                return agent.get("/ready" if ready else "/health").is_success

        servers.wait_for(is_up, 120)
        agent.loop = server.servers[0].get_loop()
        return agent

    def restart(agent, **flags):
        agent.stop_gateway()
        return start(store=agent.gateway.settings.store, **flags)

    start.restart = restart
    with contextlib.ExitStack() as stack:
        yield start
