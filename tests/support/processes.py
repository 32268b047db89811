"""Read /proc, whose processes and threads may end at any moment.

Even `Path.glob` raises for one that ends under it.
"""

import contextlib
from pathlib import Path


def command_lines():
    """Of all processes, by id. A zero byte follows each argument."""
    return _read_each(Path("/proc"), "cmdline")


def of_own_threads(file):
    """The text of this file, such as `comm`, for each thread of this process."""
    return list(_read_each(Path("/proc/self/task"), file).values())


def working_in(folder):
    """The command lines of the processes whose working folder is this one, or is inside it."""
    found = []
    for pid, line in command_lines().items():
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if Path(f"/proc/{pid}/cwd").readlink().is_relative_to(folder):
                found.append(line.split("\0")[:-1])
    return found


def _read_each(folder, file):
    texts = {}
    for entry in folder.iterdir():
        if entry.name.isdigit():
            with contextlib.suppress(OSError):
                texts[int(entry.name)] = (entry / file).read_bytes().decode(errors="replace")
    return texts
