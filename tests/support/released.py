"""The released rollfit, taken from this repository's history, to run beside this checkout."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support import servers

COMMIT = "bded0ef"


@functools.cache
def _unpacked():
    """The folder is removed when the process ends."""
    archive = subprocess.run(
        ["git", "archive", COMMIT, "proxy"], cwd=servers.ROOT, capture_output=True
    )
    if archive.returncode:
        raise RuntimeError(
            f"The released commit {COMMIT} cannot be read from {servers.ROOT}, so nothing can be "
            "checked against it. Use a clone with its whole history (`git fetch --unshallow`). "
            f"git said: {archive.stderr.decode().strip()}"
        )
    folder = tempfile.TemporaryDirectory(prefix="rollfit-released-")
    subprocess.run(["tar", "-x", "-C", folder.name], input=archive.stdout, check=True)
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
