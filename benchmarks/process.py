"""CPU time and memory of a server's process tree, from Linux's own accounts."""

import contextlib
import os
import re
import time
from pathlib import Path

from tests.support.servers import Server


def _tree(server: Server) -> list[int]:
    """A server leads a session, which all that it starts inherits."""
    members = []
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 (pathlib is far slower)
        with contextlib.suppress(OSError):
            if os.getsid(int(name)) == server.process.pid:
                members.append(int(name))
    return members


def cpu_seconds(server: Server) -> float:
    """User and system time of all threads. This is clock_getcpuclockid: /proc ticks in 10 ms."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in _tree(server))


def settled_cpu_seconds(server: Server) -> float:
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
