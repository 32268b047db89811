"""mini-swe-agent in a network namespace of its own, through `rollout.run`, on real vLLM."""

import asyncio
import os
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from rollfit.training.plugin import Job, Player, PluginOptions, connect
from tests.peers import programs
from tests.peers.harnesses.harnesses import MiniSweAgent
from tests.support import servers
from tests.support.processes import working_in
from tests.support.servers import MODEL, NO_TELEMETRY, wait_for

HOST = "127.0.0.2"
PUBLIC_HOST = "127.0.0.9"  # which leads to the gateway only inside a sandbox
TASK = "Count the files in this folder."
# The namespace has only loopback. Its one way out is a relay to the gateway, through a socket file.
SANDBOX = """
ip link set lo up
socat "TCP-LISTEN:$PORT,bind=$PUBLIC_HOST,fork" "UNIX-CONNECT:$DOOR" &
exec "$@" "$OPENAI_BASE_URL" policy "$TASK"
"""


@pytest.fixture(scope="module")
def play(vllm_url, tmp_path_factory):
    """Plays the task once, and gives what was played, its scored rollout and its folder."""
    folder = tmp_path_factory.mktemp("sandbox")
    tools = [programs.installed("ip", "iproute2"), programs.installed("socat", "socat")]
    (python, program, *_), harness_env = MiniSweAgent().launch(None, None, None)
    widths = {"prompt_width": 4096, "response_width": 4096}
    job = Job(run="sandbox", model=MODEL, upstreams=(vllm_url,), max_response_tokens=12, **widths)
    door = folder / "door"

    def agent(base_url, task, rollout):
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        command = ["unshare", *as_root, "--net", "sh", "-c", SANDBOX, "sh", python, program]
        env = {"HOME": task["folder"], "PATH": ":".join([*map(os.path.dirname, tools), os.defpath])}
        env |= {"PORT": str(urlsplit(base_url).port), "PUBLIC_HOST": PUBLIC_HOST, "DOOR": door}
        env |= {"TASK": TASK, **NO_TELEMETRY, **harness_env}
        rollout.run(command, env=env, cwd=task["folder"], timeout=task["timeout"], check=True)
        return 1

    def options(**given):
        given |= {"play": agent, "failure_reward": -1, "retries": 0, "store_dir": folder}
        return PluginOptions.load(given | {"host": HOST, "public_url": f"{PUBLIC_HOST}:{{port}}"})

    async def once(timeout, **given):
        task = {"folder": tmp_path_factory.mktemp("home"), "timeout": timeout}
        player = Player(client, options(**given), job)
        played = await player.play(task, group_id="g", step=0, sampling={})
        (scored,) = (await player.samples([played])).rollouts
        await player.aclose()
        return played, scored, task["folder"]

    with connect(options(), job) as client:
        gateway = urlsplit(client.urls[0])
        with pytest.raises(OSError):
            servers.fetch(f"http://{PUBLIC_HOST}:{gateway.port}/health")
        relay = subprocess.Popen([tools[1], f"UNIX-LISTEN:{door},fork", f"TCP:{gateway.netloc}"])
        try:
            wait_for(Path(door).exists)
            yield lambda timeout, **given: asyncio.run(once(timeout, **given))
        finally:
            relay.terminate()
            relay.wait()


def test_a_harness_reaches_the_gateway_from_its_sandbox_and_leaves_no_process(play):
    # The model writes no tool call, and the harness gives up after three such replies.
    began = time.monotonic()
    played, scored, folder = play(timeout=600)
    whole_play = time.monotonic() - began
    assert (played.error, scored.reward) == (None, 1), played.traceback
    assert [call.drop_reason for call in scored.calls] == [None] * 3
    assert sum(row.loss_tokens for row in scored.rows) == scored.sampled > 0
    assert wait_for(lambda: not working_in(folder))

    # Past its limit, this harness asks again for minutes, so only the timeout ends it.
    played, scored, folder = play(timeout=whole_play + 5, max_calls=1)
    assert (played.error, scored.reward, scored.reason) == ("TimeoutExpired", -1, "over_limit")
    assert sum(row.loss_tokens for row in scored.rows) == scored.calls[0].reply_tokens > 0
    assert wait_for(lambda: not working_in(folder))
