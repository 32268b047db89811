import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support import servers


@pytest.fixture(scope="session")
def upstream():
    with servers.fake_vllm("--max-model-len", 256, "--version", "0.32.0") as server:
        yield server.url


@pytest.fixture(scope="session")
def gateway(upstream, tmp_path_factory):
    """For `--gateways`, which spares most tests the start of one."""
    store = tmp_path_factory.mktemp("gateway") / "rollfit.db"
    with servers.rollfit(upstream, store, "--require-open", "--token-in") as server:
        server.store = store
        yield server


class User:
    """Runs `rollfit eval agent.py:play tasks.jsonl` in a folder of their own."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "PYTHONPATH": str(servers.ROOT / "proxy"), "TMPDIR": str(folder)}
        shutil.copy(Path(__file__).with_name("agent.py"), folder)

    def write(self, *tasks):
        (self.folder / "tasks.jsonl").write_text("".join(f"{json.dumps(it)}\n" for it in tasks))

    def start(self, *flags, play="agent.py:play", **env):
        # With -P, as under the installed command, Python adds no folder to its path.
        command = [sys.executable, "-P", "-m", "rollfit", "eval", play, "tasks.jsonl", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            # A shell's background job ignores Ctrl-C, and would pass that on.
            ["env", "--default-signal=INT", *map(str, command)],
            cwd=self.folder,
            env=self.env | env,
            start_new_session=True,
            **pipes,
        )

    def run(self, *flags, status=0, **options):
        """Returns standard output, or after a failure standard error."""
        with self.start(*flags, **options) as process:
            output, self.errors = process.communicate()
        assert process.returncode == status, self.errors
        return self.errors if status else output

    def metrics(self, *flags, **options):
        metrics = json.loads(self.run(*flags, "--json", **options))
        return {name.removeprefix("rollfit/"): value for name, value in metrics.items()}

    def plays(self, *, forget=True):
        """The plays since this was last asked, by their task's id."""
        file = self.folder / "plays"
        file.touch()
        found = Counter(file.read_text().split())
        if forget:
            file.unlink()
        return found


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)
