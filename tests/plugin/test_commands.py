"""`rollout.run`, and gateways that sandboxes can reach."""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest

from rollfit.core.errors import ConfigError, RollfitError
from rollfit.training.plugin import Player, connect
from rollfit.training.plugin.sandboxes import check_gateways, public_root
from rollfit.training.supervisor import Launch
from tests.plugin.playing import ask, options
from tests.support import servers
from tests.support.servers import wait_for

slow = pytest.mark.slow

# It ignores SIGTERM, as do its two tools. One of them is in a session of its own.
STUBBORN = """
trap '' TERM
sleep 600 & first=$!
setsid sleep 600 &
echo $$ $first $! > "$0.part" && mv "$0.part" "$0"
wait
"""


def stubborn(pids):
    return ["sh", "-c", STUBBORN, pids]


def are_gone(pids):
    def is_gone(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
        except OSError:
            return True

    return wait_for(lambda: all(map(is_gone, pids.read_text().split())))


@slow
def test_a_command_gets_the_base_url_and_no_key(client, monkeypatch):
    secrets = "ROLLFIT_ADMIN_KEY", "ROLLFIT_API_KEY", "ROLLFIT_UPSTREAM_KEY"
    for name in (*secrets, "OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, "sk-secret")

    def environment(rollout, **keywords):
        printed = rollout.run(["env"], capture_output=True, text=True, **keywords).stdout
        return dict(line.split("=", 1) for line in printed.splitlines() if "=" in line)

    with client.rollout(mode="val") as rollout:
        inherited = environment(rollout)
        given = environment(rollout, env={"ROLLFIT_ADMIN_KEY": "k", "OPENAI_API_KEY": "mine"})
        assert client.admin_key.encode() not in pickle.dumps(rollout)
    assert "sk-secret" not in inherited.values()
    assert inherited["HOME"] == os.environ["HOME"]
    assert given == {
        "OPENAI_BASE_URL": rollout.base_url,
        "OPENAI_API_BASE": rollout.base_url,
        "ANTHROPIC_BASE_URL": rollout.base_url.removesuffix("/v1"),
        "OPENAI_API_KEY": "mine",
        "ANTHROPIC_API_KEY": "none",
    }
    with pytest.raises(RollfitError, match="has ended"):
        rollout.run(["true"])


@slow
def test_a_command_is_run_as_subprocess_runs_it(client, tmp_path):
    with client.rollout(mode="val") as rollout:
        ended = rollout.run(
            "cat; pwd >&2; exit 3", shell=True, input=b"in", capture_output=True, cwd=tmp_path
        )
        assert (ended.returncode, ended.stdout, ended.stderr) == (
            3,
            b"in",
            f"{tmp_path}\n".encode(),
        )
        assert rollout.run(["cat"], timeout=60).returncode == 0
        with pytest.raises(subprocess.CalledProcessError):
            rollout.run(["false"], check=True)
        rollout.run(["sh", "-c", 'sleep 600 & echo $! > "$0"', tmp_path / "left"])
        assert are_gone(tmp_path / "left")
        leaves = rollout.run("sleep 600 & echo done", shell=True, capture_output=True, timeout=20)
        assert leaves.stdout == b"done\n"


@slow
def test_no_process_outlasts_a_timeout_of_the_command_or_of_its_play(play, tmp_path):
    def agent(base_url, timeout, rollout):
        ask(base_url)
        rollout.run(stubborn(tmp_path / str(timeout)), timeout=timeout, capture_output=True)

    played, step = play([2, None], play=agent, timeout=10)
    assert [each.error for each in played] == ["TimeoutExpired", "TimeoutError"]
    assert [sample.reward for sample in step] == [-1, -1]
    assert are_gone(tmp_path / "2") and are_gone(tmp_path / "None")


@slow
def test_no_process_outlasts_a_play_that_the_trainer_cancels(client, job, tmp_path):
    pids = tmp_path / "pids"

    async def agent(base_url, task, rollout):
        await asyncio.to_thread(rollout.run, stubborn(pids))

    async def main():
        player = Player(client, options(agent), job)
        playing = asyncio.create_task(player.play({}, group_id="g", step=0))
        await asyncio.to_thread(wait_for, pids.exists)
        playing.cancel()
        await asyncio.wait([playing])
        await player.aclose()

    asyncio.run(main())
    assert are_gone(pids)


EXITS = """
import os, pickle, sys, threading, time
client, command = pickle.load(sys.stdin.buffer)
def play():
    with client.rollout(mode="val") as rollout:
        rollout.run(command)
threading.Thread(target=play, daemon=True).start()
while not os.path.exists(command[-1]):
    time.sleep(0.05)
"""


@slow
def test_no_process_outlasts_the_trainer(client, tmp_path):
    given = pickle.dumps((client, stubborn(tmp_path / "pids")))
    subprocess.run([sys.executable, "-c", EXITS], input=given, check=True, timeout=120)
    assert are_gone(tmp_path / "pids")


@slow
def test_a_pause_does_not_count_toward_a_commands_timeout(client):
    with client.rollout(mode="val") as rollout:
        client.pause()
        resuming = threading.Timer(3, client.resume)
        resuming.start()
        try:
            assert rollout.run("sleep 2; cat", shell=True, input=b"a", timeout=1).returncode == 0
        finally:
            resuming.join()


@slow
def test_an_agent_is_given_the_public_url_and_its_judge_the_gateways_own(job, tmp_path):
    port = servers.free_port()
    given = options(store_dir=tmp_path, host="127.0.0.2", public_url=f"http://sandbox.test:{port}/")
    urls = []

    async def main(client):
        def agent(base_url, task, rollout):
            command = ["printenv", "OPENAI_BASE_URL"]
            in_command = rollout.run(command, capture_output=True, text=True).stdout.strip()
            urls.extend([base_url, in_command, rollout.judge_url])
            return 0

        player = Player(client, options(agent, public_url=given.public_url, retries=0), job)
        await player.play({}, group_id="g", step=0)
        await player.aclose()

    with connect(given, job) as client:
        asyncio.run(main(client))
        with pytest.raises(openai.PermissionDeniedError):
            ask(f"{client.urls[0]}/v1")
    hosts = [urlsplit(url).netloc for url in urls]
    assert hosts == [f"sandbox.test:{port}"] * 2 + [f"127.0.0.2:{port}"]


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ({"host": "127.0.0.2", "serve": {"require_open": False}}, "only opened rollouts"),
        ({"public_url": "http://a:1", "serve": {"allow-anyone": True}}, "only opened rollouts"),
        ({"public_url": "https://tunnel.test"}, "serve.port"),
        ({"public_url": "http://{node}:{port}"}, "only {host} and {port}"),
        ({"public_url": "ftp://a"}, "must be a URL"),
        ({"host": "127.0.0.2", "gateways": "http://a"}, "host has no effect"),
        ({"serve": {"host": "127.0.0.2"}}, "own option host"),
        ({"retries": -1}, "retries"),
        ({"max_calls": 0}, "max_calls"),
    ],
)
def test_a_set_up_that_could_not_work_or_would_be_open_is_refused(job, given, remedy):
    with pytest.raises(ConfigError, match=remedy):
        connect(options(**given), job)


@pytest.mark.parametrize(
    ("own", "host", "url"),
    [
        ("10.0.0.7", "0.0.0.0", "http://10.0.0.7:1"),
        ("127.0.0.1", "::", "http://[::1]:1"),
        ("10.0.0.7", "172.17.0.1", "http://172.17.0.1:1"),
    ],
)
def test_the_trainer_reaches_a_gateway_wherever_it_listens(own, host, url):
    launch = Launch(own, 1, Path("a.db"), [], {}, 1).listening_on(host)
    assert (launch.listens_on, launch.url) == (host, url)


def test_each_gateway_needs_a_public_url_of_its_own_and_opened_rollouts():
    closed = {"require_open": True}
    statuses = {"http://a:1": closed, "http://[::1]:1": closed}
    check_gateways("http://proxy/{host}/{port}", statuses)
    assert public_root("{host}:{port}/v1", "https://[::1]") == "http://[::1]:443"
    with pytest.raises(ConfigError, match="2 gateways one address"):
        check_gateways("http://proxy:{port}", statuses)
    with pytest.raises(ConfigError, match="--require-open"):
        check_gateways("http://proxy", {"http://a:1": {"require_open": False}})
