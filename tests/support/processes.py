"""Find what a command has left running."""

import contextlib
from pathlib import Path


def working_in(folder):
    """The command lines of the processes whose working folder is this one, or is inside it."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if (process / "cwd").readlink().is_relative_to(folder):
                found.append((process / "cmdline").read_bytes().decode().split("\0")[:-1])
    return found
