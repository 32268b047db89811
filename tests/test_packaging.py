"""Both ways to install work outside the checkout, with only the declared dependencies."""

import os
import subprocess
import sys

import pytest

from tests.support.servers import MODEL, ROOT, Server, fake_vllm, fetch, free_port

pytestmark = pytest.mark.slow


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=cwd, env=env, text=True)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder


def wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("rollfit-*-py3-none-any.whl"))


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_an_install_serves_and_reports(source, venv, tmp_path):
    pip, rollfit = venv / "bin/pip", venv / "bin/rollfit"
    target = wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(pip, "uninstall", "-qqy", "rollfit", cwd=tmp_path)
    pins = ROOT / "requirements/runtime.txt"
    run(pip, "install", "-q", "--no-compile", "--constraint", pins, target, cwd=tmp_path)

    names = {line.split("==")[0] for line in run(pip, "freeze", cwd=tmp_path).lower().split()}
    assert "transformers" in names
    assert not names & {"torch", "vllm", "ray", "opentelemetry-sdk"}
    assert list(venv.glob("lib/*/site-packages/rollfit/py.typed"))
    for command in ["batch", "export"]:
        assert "--store" in run(rollfit, command, "--help", cwd=tmp_path)

    port = free_port()
    with fake_vllm("--max-model-len", 512) as upstream:
        serve = [rollfit, "serve", "--upstream", upstream.url, "--port", port]
        with Server(serve, port, ready="/ready", env={"PYTHONPATH": ""}, cwd=tmp_path) as server:
            body = {"model": MODEL, "messages": [{"role": "user", "content": "word " * 600}]}
            fetch(f"{server.url}/rollouts/installed/v1/chat/completions", body)
            assert " 0 failed" in run(rollfit, "doctor", "--url", server.url, cwd=tmp_path)
    assert "1 truncated" in run(rollfit, "report", "--html", "out.html", cwd=tmp_path)
    assert "<svg" in (tmp_path / "out.html").read_text()


TRAINER_WITH_HUNG_PLAYS = """
import asyncio, sys, threading
import httpx
from rollfit.training.plugin import Job, Player, PluginOptions, check_servers, connect

model, upstream = sys.argv[1:]

def play(base_url, hangs):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi."}]}
    httpx.post(f"{base_url}/chat/completions", json=body, timeout=None).raise_for_status()
    if hangs:
        threading.Event().wait()
    return 1

async def main(player):
    tasks = [True] * 2 + [False] * 4
    played = await asyncio.gather(*(player.play(task, group_id="g", step=0) for task in tasks))
    print([sample.reward for sample in await player.samples(played)])

given = {"failure_reward": -1, "timeout": 8, "concurrency": 2, "store_dir": "stores"}
options = PluginOptions.load({"play": play, **given})
job = Job(run="r", model=model, upstreams=(upstream,), prompt_width=64, response_width=64)
with connect(options, job) as client:
    check_servers(client, options, job)
    asyncio.run(main(Player(client, options, job)))
"""


def test_a_step_is_played_on_the_newest_dependencies(venv, tmp_path):
    """A fresh install gets these, and not the pins on which all other tests run."""
    newest = ["--upgrade", "--upgrade-strategy", "eager"]
    run(venv / "bin/pip", "install", "-q", "--no-compile", *newest, wheel(tmp_path), cwd=tmp_path)
    with fake_vllm() as upstream:
        trainer = [venv / "bin/python", "-c", TRAINER_WITH_HUNG_PLAYS, MODEL, upstream.url]
        assert run(*trainer, cwd=tmp_path) == f"{[-1.0] * 2 + [1.0] * 4}\n"
