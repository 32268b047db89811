"""A reader of the manual, whose commands run where only vLLM can be reached.

verifiers' defaults name hosted services, so each command has a network namespace with only
loopback, and an empty home. A relay brings the common vLLM to the page's port in there.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests.peers import programs
from tests.peers.deploy.build import cached
from tests.support import hub, servers
from tests.training.pages import blocks

PINS = servers.ROOT / "requirements/environments.txt"
# verifiers installs these with uv, for the program of its harness.
HARNESS_NEEDS = ["openai", "mcp", "httpx", "httpx2", "tenacity", "certifi"]
INSIDE = """set -e
"$IP" link set lo up
"$SOCAT" TCP-LISTEN:8000,bind=127.0.0.1,fork,backlog=128 "UNIX-CONNECT:$RELAY" &
rollfit() { python -m rollfit "$@"; }
pip() { true; }  # the suite's environment has it all
"""


def harness_wheels():
    def build(folder):
        download = [programs.uv().with_name("pip"), "download", "-qq", "--dest", folder]
        subprocess.run([*download, "--constraint", PINS, *HARNESS_NEEDS], check=True)

    return cached("harness-wheels", f"{PINS.read_text()} {HARNESS_NEEDS}", build)


@pytest.fixture(scope="session")
def relay(vllm_url):
    """The variables with which a namespace reaches vLLM."""
    socat = programs.installed("socat", "socat")
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "vllm")
        ends = [f"UNIX-LISTEN:{socket},fork,backlog=128", f"TCP:{urlsplit(vllm_url).netloc}"]
        with subprocess.Popen([socat, *ends]) as process:
            servers.wait_for(socket.exists)
            yield {"IP": programs.installed("ip", "iproute2"), "SOCAT": socat, "RELAY": str(socket)}
            process.terminate()


@pytest.fixture(scope="session")
def follow(relay, tmp_path_factory):
    """Saves a file of a page in an empty folder, and runs the commands that follow it."""
    hub.download(*hub.TOKENIZER)
    home = tmp_path_factory.mktemp("home")
    paths = [servers.ROOT / "proxy", Path(__file__).parent]
    env = {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PATH": f"{Path(sys.executable).parent}:{programs.uv().parent}:/usr/bin:/bin",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "HF_HUB_OFFLINE": "1",
        "UV_FIND_LINKS": str(harness_wheels()),
        "UV_DEFAULT_INDEX": str(tmp_path_factory.mktemp("empty-index")),
        **servers.NO_TELEMETRY,
        **relay,
    }
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    # Whatever the commands leave running ends with their namespace of processes.
    unshare = ["unshare", *as_root, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]

    def follow(page, name):
        folder = tmp_path_factory.mktemp(name)
        (code,) = [block for block in blocks(page) if block.startswith(f"# {name}.py\n")]
        (commands,) = [block for block in blocks(page, "sh") if f" {name}.py" in block]
        (folder / f"{name}.py").write_text(code)
        ended = subprocess.run(
            [*unshare, "bash", "-c", INSIDE + commands],
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
        )
        print(ended.stderr, ended.stdout)
        assert ended.returncode == 0
        return folder, ended.stdout

    return follow
