"""The released rollfit, to run beside this checkout."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support import servers

# Written by `git archive --format=tar.gz bded0ef proxy`, so that a shallow clone has it too.
ARCHIVE = servers.ROOT / "tests/data/release-bded0ef.tar.gz"


@functools.cache
def _unpacked():
    """The folder is removed when the process ends."""
    folder = tempfile.TemporaryDirectory(prefix="rollfit-released-")
    subprocess.run(["tar", "-xzf", ARCHIVE, "-C", folder.name], check=True)
    return folder


def source():
    """The folder that holds the released package, as proxy/ holds this checkout's."""
    return Path(_unpacked().name, "proxy")


def python(*arguments, package=None):
    """Run Python with the released rollfit, or the one in `package`. Returns its output's bytes.

    tests.support can be imported there too.
    """
    command = [servers.environment("dev") / "bin/python", *map(str, arguments)]
    env = {**os.environ, **servers.NO_TELEMETRY, **_path(package or source())}
    ended = subprocess.run(command, env=env, cwd=servers.ROOT, capture_output=True, timeout=600)
    assert ended.returncode == 0, ended.stderr.decode(errors="replace")
    return ended.stdout


def rollfit(upstream, store, *flags, env=None, **options):
    """The released `rollfit serve`, with the arguments of servers.rollfit."""
    return servers.rollfit(upstream, store, *flags, env=_path(source()) | (env or {}), **options)


def _path(package):
    return {"PYTHONPATH": f"{package}:{servers.ROOT}"}
