"""Run a rollout's commands, such as a harness, and end them with everything that they started."""

import atexit
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from rollfit.core.errors import RollfitError
from rollfit.training import keys

_Process = subprocess.Popen[Any]

_PROVIDERS_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
# The SDKs do not start without a key.
_DUMMY_KEYS = {"OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
_GRACE_SECONDS = 3.0  # after SIGTERM, which a container's client passes on to its container
_LEAST_WAIT_SECONDS = 0.5  # between questions to a gateway that is still paused

_everyones: WeakSet[_Process] = WeakSet()  # the commands of all rollouts


class Commands:
    """The commands of one rollout. Any thread may run one, and any other may end them all."""

    def __init__(self, paused_seconds: Callable[[], float] = lambda: 0.0) -> None:
        self._paused_seconds = paused_seconds
        self._running: set[_Process] = set()
        self._has_ended = False
        self.has_run = False

    def run(
        self,
        args: Any,
        base_url: str,
        *,
        input: str | bytes | None = None,
        capture_output: bool = False,
        timeout: float | None = None,
        check: bool = False,
        env: Mapping[str, str] | None = None,
        **popen: Any,
    ) -> subprocess.CompletedProcess[Any]:
        if capture_output:
            popen |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # Many harnesses wait for the end of their input, which the trainer's terminal never gives.
        popen.setdefault("stdin", subprocess.DEVNULL if input is None else subprocess.PIPE)
        popen["start_new_session"] = True
        self._check_not_ended()
        self.has_run = True
        with subprocess.Popen(args, env=_environment(base_url, env), **popen) as process:
            self._running.add(process)
            _everyones.add(process)
            threading.Thread(target=_end_once_exited, args=[process], daemon=True).start()
            try:
                self._check_not_ended()  # `end` may have come too early to see this process
                stdout, stderr = self._communicate(process, input, timeout)
            finally:
                _end(process)
                self._running.discard(process)
                _everyones.discard(process)
        self._check_not_ended()
        completed = subprocess.CompletedProcess(args, process.returncode, stdout, stderr)
        if check:
            completed.check_returncode()
        return completed

    def end(self) -> None:
        self._has_ended = True
        with ThreadPoolExecutor() as together:
            list(together.map(_end, self._running.copy()))

    def _check_not_ended(self) -> None:
        if self._has_ended:
            raise RollfitError("This rollout has ended, and its commands have with it.")

    def _communicate(
        self, process: _Process, input: str | bytes | None, timeout: float | None
    ) -> tuple[Any, Any]:
        """Time during which a pause held the rollout does not count toward the timeout."""
        if timeout is None:
            return process.communicate(input)
        deadline = time.monotonic() + timeout - self._paused_seconds()
        wait = timeout
        while True:
            try:
                return process.communicate(input, wait)
            except subprocess.TimeoutExpired as expired:
                left = deadline + self._paused_seconds() - time.monotonic()
                if left <= 0:
                    expired.timeout = timeout
                    raise
            wait = max(left, _LEAST_WAIT_SECONDS)
            input = None  # Popen remembers it

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process has no client, so that the admin key stays here."""
        return Commands, ()


def _environment(base_url: str, given: Mapping[str, str] | None) -> dict[str, str]:
    """The policy's tools can read all of it. So a provider's key is there only if it was given."""
    if given is None:
        given = {name: text for name, text in os.environ.items() if name not in _PROVIDERS_KEYS}
    allowed = {name: text for name, text in given.items() if name not in keys.VARIABLES}
    urls = {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,  # LiteLLM's and LangChain's name for it
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
    }
    return _DUMMY_KEYS | allowed | urls


def _end(process: _Process) -> None:
    """End the command's process group, and those that its tools have made for themselves."""
    groups = {process.pid}
    if process.poll() is None:
        groups |= _groups_below(process.pid)
        _signal(groups, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    _signal(groups, signal.SIGKILL)


def _end_once_exited(process: _Process) -> None:
    """What it leaves running may hold its pipes, so that reading them would never end."""
    process.wait()
    _end(process)


def _groups_below(pid: int) -> set[int]:
    """The process groups of a process and of its descendants, as Linux lists those."""
    groups = set()
    with suppress(OSError):  # it has just ended
        groups.add(os.getpgid(pid))
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                for child in (thread / "children").read_text().split():
                    groups |= _groups_below(int(child))
    return groups


def _signal(groups: set[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):  # it is gone, or has become root's
            os.killpg(group, number)


@atexit.register
def _end_everyones() -> None:
    """Each is in a session of its own, so Ctrl-C does not reach it."""
    for process in list(_everyones):
        _end(process)


os.register_at_fork(after_in_child=_everyones.clear)  # a worker's exit must not end them
