import os
import sys
import uuid

import pytest

from tests.support import servers

# Set before the frameworks are imported, and inherited by the examples.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_API_KEY": "unused",
    "ANTHROPIC_API_KEY": "unused",
    "MODEL": servers.MODEL,
}
sys.path.insert(0, str(servers.ROOT / "examples"))


@pytest.fixture(scope="session")
def fake():
    with servers.fake_vllm("--max-model-len", 512, "--version", "0.32.0") as server:
        yield server


@pytest.fixture
def script(fake):
    """Queue the model's replies."""
    yield lambda replies: servers.fetch(f"{fake.url}/fake/script", replies)
    servers.fetch(f"{fake.url}/fake/reset", {})


def start(upstream, folders, *flags):
    with servers.rollfit(upstream, folders.mktemp("store") / "calls.db", *flags) as server:
        yield server


@pytest.fixture(scope="session")
def scripted(fake, tmp_path_factory):
    yield from start(fake.url, tmp_path_factory)


@pytest.fixture(scope="session")
def uncut(fake, tmp_path_factory):
    yield from start(fake.url, tmp_path_factory, "--truncate", "off")


@pytest.fixture(scope="session")
def strict(fake, tmp_path_factory):
    yield from start(fake.url, tmp_path_factory, "--truncate", "off", "--on-overflow", "error")


@pytest.fixture(scope="session")
def real(vllm_url, tmp_path_factory):
    flags = ("--max-model-len", 256, "--min-response-tokens", 64)
    yield from start(vllm_url, tmp_path_factory, *flags)


@pytest.fixture
def through(monkeypatch):
    """Point the base URLs at a new rollout on a gateway. Gives a reader of its calls."""

    def point(gateway):
        rollout = uuid.uuid4().hex
        monkeypatch.setenv("OPENAI_BASE_URL", f"{gateway.url}/rollouts/{rollout}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{gateway.url}/rollouts/{rollout}")
        return lambda: servers.fetch(f"{gateway.url}/rollfit/calls?rollout_id={rollout}")["calls"]

    return point
