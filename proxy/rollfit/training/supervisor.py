"""Keep one gateway running as a child process, on the same port and store."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import httpx
import tenacity

from rollfit import environment, private
from rollfit.training import keys
from rollfit.training.errors import GatewayError

# The program that runs the gateway. The first line of its standard input has the supervisor's
# process id, and the flags for its keys, so that no other process sees those in its command line
# or its environment.
#
# The gateway ends with its supervisor, so that no orphan keeps the port and the store from the next
# one. Usually its input closes then. But workers that the trainer has forked keep that pipe open,
# so it also looks at whether it still has the same parent.
_BOOTSTRAP = """
import json, os, runpy, select, sys, threading

parent, key_flags = json.loads(sys.stdin.readline())
sys.argv += key_flags

def end_with_the_parent():
    while os.getppid() == parent:
        input_has_closed, _, _ = select.select([0], [], [], 0.2)
        if input_has_closed:
            break
    os._exit(1)

threading.Thread(target=end_with_the_parent, daemon=True).start()
runpy.run_module("rollfit", run_name="__main__")
"""
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # each with its loopback address
_PROBE_SECONDS = 5.0
_POLL_SECONDS = 0.5
# Seconds between processes that never answered. The last repeats.
_BACKOFF = tenacity.wait_chain(*map(tenacity.wait_fixed, [0.5, 1.5, 3.5, 7.5, 10]))


@dataclass(frozen=True)
class Launch:
    """How to start one gateway."""

    host: str
    port: int
    store: Path
    flags: Sequence[str]
    env: Mapping[str, str] = field(repr=False)  # the keys, by their variables
    start_seconds: float
    hang_seconds: float = 30.0
    wildcard: str | None = None  # such as 0.0.0.0, if it listens there and not only on `host`

    def listening_on(self, host: str | None) -> Self:
        """The same launch on another address. With a wildcard, its URL stays."""
        if host in _WILDCARDS:
            # A socket on :: takes no IPv4, and one on 0.0.0.0 no IPv6.
            is_reached = (":" in host) == (":" in self.host)
            return replace(self, wildcard=host, host=self.host if is_reached else _WILDCARDS[host])
        return replace(self, host=host or self.host)

    @property
    def listens_on(self) -> str:
        return self.wildcard or self.host

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def url(self) -> str:
        if self.is_ipv6:
            return f"http://[{self.host}]:{self.port}"
        return f"http://{self.host}:{self.port}"

    @property
    def log(self) -> Path:
        return self.store.with_suffix(".log")


class Supervisor:
    """Starts the gateway again when it exits or hangs. Its store has all that it must remember."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._http = httpx.Client(base_url=launch.url, timeout=_PROBE_SECONDS, trust_env=False)
        self._answered = False
        self._settled = threading.Event()  # the first process has answered, or ended
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()

    def wait_until_up(self) -> None:
        self._settled.wait()
        if not self._answered:
            log = self._launch.log
            tail = log.read_text(errors="replace")[-1000:].strip()
            raise GatewayError(f"The gateway at {self._launch.url} did not start. {log}:\n{tail}")

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._http.close()

    def _supervise(self) -> None:
        run_until_one_serves = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda served: not served),
            wait=_BACKOFF,
            sleep=tenacity.sleep_using_event(self._stopping),
            stop=tenacity.stop_when_event_set(self._stopping),
        )
        # A process that served is replaced at once, and the backoff starts again.
        with contextlib.suppress(tenacity.RetryError):
            while not self._stopping.is_set():
                run_until_one_serves(self._try_to_run)

    def _try_to_run(self) -> bool:
        if self._stopping.is_set():
            return False
        try:
            served = self._run_once()
        except OSError as error:  # a full disk, say, which may pass
            print(f"rollfit: cannot run {self._launch.url}: {error}", file=sys.stderr)
            served = False
        self._settled.set()
        return served

    def _run_once(self) -> bool:
        """Run one process to its end, and say whether it ever answered."""
        launch = self._launch
        command = [sys.executable, "-c", _BOOTSTRAP, "serve", *launch.flags]
        command += [
            f"--host={launch.listens_on}",
            f"--port={launch.port}",
            f"--store={launch.store}",
        ]
        # Ray may have put rollfit on this worker's path only, from a job's py_modules.
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **launch.env}
        key_flags = _take_keys(env)
        with (
            open(launch.log, "ab", opener=private.opener) as log,
            subprocess.Popen(
                command,
                bufsize=0,
                env=env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,  # so that it outlasts a Ctrl-C, and rollouts can be finished
            ) as child,
        ):
            assert child.stdin is not None
            with contextlib.suppress(BrokenPipeError):  # it has ended, and its log says why
                child.stdin.write(f"{json.dumps([os.getpid(), key_flags])}\n".encode())
            served = self._watch(child)
            if self._stopping.is_set():
                child.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(launch.hang_seconds)
            child.kill()
        if self._answered and not self._stopping.is_set():
            # Ray shows a worker's output in the driver's.
            problem = f"{launch.url} ended with status {child.returncode} (see {launch.log})"
            print(f"rollfit: the gateway at {problem}; starting it again", file=sys.stderr)
        return served

    def _watch(self, child: "subprocess.Popen[bytes]") -> bool:
        """Until it ends, or has failed its probes for too long.

        Only failed probes count, and no clock does: this thread stands still whenever the trainer
        holds the GIL or is suspended, which says nothing about the gateway.
        """
        served = False
        seconds_left = self._launch.start_seconds
        while not self._stopping.wait(_POLL_SECONDS):
            if child.poll() is not None or seconds_left <= 0:
                break
            try:
                self._http.get("/health").raise_for_status()
            except httpx.HTTPError as error:
                seconds_left -= _POLL_SECONDS
                if isinstance(error, httpx.TimeoutException):
                    seconds_left -= _PROBE_SECONDS
                continue
            served = True
            seconds_left = self._launch.hang_seconds
            self._answered = True
            self._settled.set()
        return served


def _take_keys(env: dict[str, str]) -> list[str]:
    """Remove the keys from an environment, and give them as flags of `rollfit serve`."""
    flags = []
    for variable in keys.VARIABLES:
        if key := environment.without_line_end(env.pop(variable, "")):
            name = variable.removeprefix("ROLLFIT_").lower().replace("_", "-")
            flags.append(f"--{name}={key}")
    return flags
