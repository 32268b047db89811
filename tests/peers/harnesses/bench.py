"""Run a harness once, as one rollout, and collect what each side saw."""

import dataclasses
import itertools
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from rollfit.training import BatchOptions, Client, RollfitError
from tests.peers.harnesses import qwen
from tests.support.servers import NO_TELEMETRY, fetch, wait_for

WIDE = 32768
OPTIONS = BatchOptions(max_prompt_tokens=WIDE, max_response_tokens=WIDE)
MAIN_ONLY = dataclasses.replace(OPTIONS, conversations="main")
PIN = {"temperature": 1.0}
PROGRAMS = ("bash", "cat", "env", "sh")  # all that is on a harness's PATH


class Run(NamedTuple):
    output: str
    served: list  # by upstream: each prompt's text and ids, and the reply's ids
    calls: list  # the gateway's records
    batch: object
    main_batch: object  # without side conversations


def file_names(count):
    return [f"page-{number}.txt" for number in range(count)]


def last_line(file):
    return f"Here ends {file}, signed by the mate."


class Bench:
    # Shared, since every gateway reads the one upstream, and must not know a run's model already.
    steps = itertools.count()

    def __init__(self, upstream, gateway, folder):
        self.upstream, self.gateway, self.folder = upstream, gateway, folder
        (folder / "bin").mkdir()
        for program in PROGRAMS:
            (folder / "bin" / program).symlink_to(shutil.which(program))

    def run(self, harness, script, files=(), window=WIDE, agents_model=None, asides=None):
        step = next(self.steps)
        model = f"policy-{step:02}"
        self._serve(model, harness.template, window, script, asides or {})
        home = self.folder / f"home-{step:02}"
        (home / "work").mkdir(parents=True)
        for file in files:
            hours = [
                f"At hour {hour} the sea was calm and the crew was well." for hour in range(40)
            ]
            (home / "work" / file).write_text("\n".join([*hours, last_line(file), ""]))

        with Client(self.gateway) as client:
            opening = {"step": step, "group_id": "log", "model": model, "sampling": PIN}
            with client.rollout(f"r{step}", **opening) as rollout:
                command, env = harness.launch(rollout.base_url, agents_model or model, home)
                output = self._execute(rollout, command, env, home)
                rollout.reward = 1.0
            served = fetch(f"{self.upstream}/served")
            batches = [client.batch(step, options) for options in (OPTIONS, MAIN_ONLY)]
            return Run(output, served, client.calls(f"r{step}"), *batches)

    def _serve(self, model, template, window, script, asides):
        root = qwen.model_folder(self.folder, template)
        card = {"id": model, "root": str(root), "max_model_len": window}
        fetch(f"{self.upstream}/fake/reset", {})
        config = {"models": [card], "max_model_len": window, "asides": asides}
        fetch(f"{self.upstream}/fake/config", config)
        fetch(f"{self.upstream}/fake/script", script)
        wait_for(lambda: model in str(fetch(f"{self.gateway}/rollfit/status")))

    def interrupt(self, harness, script, is_time):
        """End a rollout while its harness runs, once `is_time(its folder)`. Gives that folder."""
        step = next(self.steps)
        model, home = f"policy-{step:02}", self.folder / f"home-{step:02}"
        self._serve(model, harness.template, WIDE, script, {})
        (home / "work").mkdir(parents=True)
        with Client(self.gateway) as client, ThreadPoolExecutor(1) as pool:
            with client.rollout(step=step, model=model) as rollout:
                command, env = harness.launch(rollout.base_url, model, home)
                running = pool.submit(self._execute, rollout, command, env, home)
                wait_for(lambda: running.done() or is_time(home), 300)
            assert isinstance(running.exception(), RollfitError), running.result()
        return home

    def _execute(self, rollout, command, env, home):
        (home / "tmp").mkdir()
        places = {"HOME": home, "TMPDIR": home / "tmp", "PATH": self.folder / "bin"}
        ended = rollout.run(
            command,
            env={**places, **NO_TELEMETRY, **env},
            cwd=home / "work",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert ended.returncode == 0, ended.stdout[-4000:]
        return ended.stdout
