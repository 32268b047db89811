"""The middleware's start, and what it needs to be installed."""

import subprocess

import pytest

from rollfit.core import middleware
from tests.support import servers

_APP = """
from starlette.applications import Starlette
from rollfit.middleware import Middleware
app = Starlette()
app.add_middleware(Middleware)
"""


def test_a_server_that_it_does_not_fit_exits_and_says_why(tmp_path):
    """uvicorn serves here as it does in vLLM, but this environment has none of vLLM's parts."""
    (tmp_path / "other.py").write_text(_APP)
    port = servers.free_port()
    command = [servers.environment("dev") / "bin/python", "-m", "uvicorn", "other:app"]
    command += ["--app-dir", tmp_path, "--host", "127.0.0.1", "--port", str(port)]

    ended = subprocess.run(command, env=servers.VLLM_ENV, capture_output=True, timeout=120)

    assert ended.returncode != 0
    assert "No module named 'vllm'" in ended.stderr.decode()
    assert f"leave out {middleware.FLAG}" in ended.stderr.decode()


@pytest.mark.parametrize(
    "answer",
    [b"", b"<html>", b"[]", b"{}", b'{"fields": 3}', b'{"fields": ["prompt_ids"]}', b"\xff"],
)
def test_no_other_answer_passes_for_its_announcement(answer):
    assert not middleware.is_announced(answer)
