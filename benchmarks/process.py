"""CPU time and memory of a server's process tree, from Linux's own accounts, and its profile."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.support.servers import Server, environment


def _matching(holds: Callable[[int], bool]) -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 (pathlib is far slower)
        with contextlib.suppress(OSError):
            if holds(int(name)):
                found.append(int(name))
    return found


def _tree(server: Server) -> list[int]:
    """A server leads a session, which all that it starts inherits."""
    return _matching(lambda pid: os.getsid(pid) == server.process.pid)


def started_with(argument: str) -> int:
    """The id of the one process that has this argument."""
    (pid,) = _matching(lambda pid: argument.encode() in Path(f"/proc/{pid}/cmdline").read_bytes())
    return pid


def cpu_seconds(server: Server | int) -> float:
    """User and system time of all threads, of a server's tree or of the one process with this id.

    This is clock_getcpuclockid: /proc ticks in 10 ms.
    """
    pids = [server] if isinstance(server, int) else _tree(server)
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def settled_cpu_seconds(server: Server | int) -> float:
    """The same once the server is idle, since some gateways write a record after they reply."""
    used = cpu_seconds(server)
    for _ in range(200):
        time.sleep(0.03)
        before, used = used, cpu_seconds(server)
        if used - before < 0.001:
            break
    return used


def _megabytes(server: Server, field: str) -> float:
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in _tree(server))
    return sum(map(int, re.findall(rf"^{field}:\s+(\d+) kB", statuses, re.M))) * 1024 / 1e6


def rss_megabytes(server: Server) -> float:
    return _megabytes(server, "VmRSS")


def peak_rss_megabytes(server: Server) -> float:
    return _megabytes(server, "VmHWM")


@contextlib.contextmanager
def profiled(folder: Path | None, pids: dict[str, int]) -> Iterator[None]:
    """Save py-spy's stacks of these processes under these titles, if there is a folder."""
    with contextlib.ExitStack() as stack:
        for title, pid in pids.items() if folder else ():
            folder.mkdir(parents=True, exist_ok=True)
            command = [environment("bench") / "bin/py-spy", "record", "--format", "raw"]
            command += ["--function", "--nonblocking", "--gil", "--rate", "250", "--pid", str(pid)]
            command += ["--output", folder / f"{title.replace(' ', '-')}.txt"]
            spy = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(spy.send_signal, signal.SIGINT)
        yield
