"""When the supervisor starts its next process. tests/peers/ray kills and hangs real ones."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import httpx
import pytest

from rollfit.training.supervisor import Launch, Supervisor
from tests.support.servers import ROOT, free_port, wait_for


def test_it_backs_off_until_a_process_serves_and_a_stop_ends_the_wait(tmp_path, monkeypatch):
    fates = [False, OSError("disk full"), False, False, False, False, True, False, False]
    waits = []

    def run_once(self):
        fate = fates.pop(0)
        if isinstance(fate, OSError):
            raise fate
        return fate

    class Hurried(threading.Event):
        def wait(self, timeout=None):
            if timeout is None:
                return super().wait()
            waits.append(timeout)
            return bool(fates) or super().wait(60)

    monkeypatch.setattr(Supervisor, "_run_once", run_once)
    monkeypatch.setattr(threading, "Event", Hurried)
    env = {"ROLLFIT_ADMIN_KEY": "key"}
    supervisor = Supervisor(Launch("127.0.0.1", free_port(), tmp_path / "a.db", [], env, 300))
    try:
        wait_for(lambda: len(waits) == 8)
    finally:
        supervisor.stop()
    assert waits == [0.5, 1.5, 3.5, 7.5, 10, 10, 0.5, 1.5]


@pytest.mark.slow
def test_a_grader_that_holds_the_gil_costs_a_healthy_gateway_nothing(tmp_path):
    env = {"ROLLFIT_ADMIN_KEY": "key"}
    flags = [f"--upstream=http://127.0.0.1:{free_port()}"]
    launch = Launch("127.0.0.1", free_port(), tmp_path / "a.db", flags, env, 300, hang_seconds=1)
    supervisor = Supervisor(launch)
    try:
        supervisor.wait_until_up()
        with httpx.Client(base_url=launch.url, trust_env=False) as http:
            ctypes.PyDLL(None).sleep(2)  # PyDLL keeps the GIL
            for _ in range(15):  # over several of the supervisor's probes
                http.get("/health").raise_for_status()
                time.sleep(0.1)
    finally:
        supervisor.stop()
    assert launch.log.read_text().count("recording to") == 1


TRAINER_THAT_FORKS = """
import os, pathlib, sys, time
from rollfit.training.supervisor import Launch, Supervisor

port, store, upstream = sys.argv[1:]
launch = Launch("127.0.0.1", int(port), pathlib.Path(store), ["--upstream", upstream], {}, 300)
Supervisor(launch).wait_until_up()
if os.fork():
    print("forked", flush=True)
time.sleep(600)
"""


@pytest.mark.slow
def test_the_gateway_ends_with_a_killed_trainer_whose_forked_worker_lives_on(tmp_path):
    port, upstream = free_port(), f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-c", TRAINER_THAT_FORKS, str(port), tmp_path / "a.db", upstream]
    options = {"cwd": ROOT / "proxy", "stdout": subprocess.PIPE, "start_new_session": True}

    def has_ended():
        try:
            httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
        except httpx.TransportError as error:
            return isinstance(error, httpx.ConnectError)

    with subprocess.Popen(command, **options) as trainer:
        try:
            assert trainer.stdout.readline() == b"forked\n"
            assert not has_ended()
            trainer.kill()
            wait_for(has_ended)
        finally:
            os.killpg(trainer.pid, signal.SIGKILL)
