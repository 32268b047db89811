"""`rollfit eval`, run again."""

import os
import signal

import pytest

from rollfit.training import BatchOptions, Client
from tests.support import servers

pytestmark = pytest.mark.slow

# With one play at a time, the task that waits is played last.
TASKS = [{"id": "a", "rewards": [1, 0]}, {"id": "b"}, {"id": "slow", "waits": True}]


def interrupt(user, how, *flags):
    """Signal the whole process group, as a terminal does, once only `slow` is left to play."""
    with user.start(*flags, "--concurrency", 1, HOLD="1") as process:
        try:
            servers.wait_for(lambda: user.plays(forget=False)["slow"], timeout=120)
        finally:
            os.killpg(process.pid, how)
        try:
            errors = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    user.plays()
    return process.returncode, errors


def test_after_ctrl_c_and_a_kill_it_plays_only_what_is_missing(user, upstream):
    user.write(*TASKS)
    flags = ["-n", 2, "--upstream", upstream, "--store", "kept/eval.db"]
    status, errors = interrupt(user, signal.SIGINT, *flags)
    assert status == 130
    assert errors.endswith("The same command plays what is missing.\n")
    assert "Traceback" not in errors and "starting it again" not in errors
    interrupt(user, signal.SIGKILL, *flags)

    metrics = user.metrics(*flags)
    assert user.plays() == {"slow": 2}
    assert (metrics["rollouts"], metrics["cancelled"], metrics["tokens/sampled"]) == (6, 0, 6 * 4)
    assert metrics["reward/mean"] == pytest.approx(5 / 6)
    assert (user.folder / "kept/eval.db").exists()


def test_it_goes_on_with_other_tasks_and_another_n(user, gateway):
    user.write({"id": "removed", "rewards": [9]}, *TASKS)
    status, _ = interrupt(user, signal.SIGTERM, "-n", 2, "--gateways", gateway.url)
    assert status == 130
    user.write({"id": "new"}, {"id": "b", "rewards": [0]}, TASKS[0], TASKS[2])

    metrics = user.metrics("-n", 3, "--gateways", gateway.url, "--solved", 0.5)
    assert user.plays() == {"new": 3, "b": 3, "a": 1, "slow": 3}
    assert (metrics["rollouts"], metrics["groups"]) == (12, 4)
    assert metrics["reward/mean"] == pytest.approx((3 + 0 + 2 + 3) / 12)


def test_rollouts_of_another_agent_or_sampling_are_never_counted(user, gateway):
    user.write(*TASKS)
    (user.folder / "wrapper.py").write_text("from agent import play\n")
    flags = ["-n", 1, "--gateways", gateway.url]
    everything = {"a": 1, "b": 1, "slow": 1}
    with user.start(*flags, "--concurrency", 1, play="wrapper.py:play", HOLD="1") as first:
        try:
            servers.wait_for(lambda: user.plays(forget=False)["slow"], timeout=120)
            error = user.run(*flags, play="wrapper.py:play", status=1)
        finally:
            first.kill()
    assert "Another `rollfit eval` is playing" in error
    assert user.plays() == everything

    user.run(*flags, "--sampling", '{"temperature": 0.5}', play="wrapper.py:play")
    assert user.plays() == everything
    with open(user.folder / "agent.py", "a") as imported:
        imported.write("# edited\n")
    user.run(*flags, play="wrapper.py:play")
    assert user.plays() == everything


def test_an_eval_that_has_ended_starts_anew_unless_its_run_is_named(user, gateway):
    user.write(*TASKS[:2])
    flags = ["--gateways", gateway.url]
    user.run("-n", 2, *flags)
    run = user.run("-n", 2, *flags).partition("in run ")[2].split()[0]
    assert user.plays() == {"a": 4, "b": 4}

    assert user.metrics("-n", 1, *flags, "--run", run)["rollouts"] == 2
    assert not user.plays()
    error = user.run("-n", 2, *flags, "--run", run, "--max-calls", 5, status=1)
    assert "has rollouts of another agent, model, sampling or limits" in error


def test_a_kill_leaves_no_open_rollout_and_other_runs_keep_theirs(user, gateway):
    user.write(*TASKS)
    flags = ["-n", 1, "--gateways", gateway.url, "--run", "killed"]
    interrupt(user, signal.SIGKILL, *flags)
    with Client(gateway.url, run="training") as trainer, trainer.rollout(step=0) as rollout:
        user.run(*flags)
        rollout.reward = 1.0  # its finish would be refused if it had been discarded
    with Client(gateway.url, run="killed") as client:
        batch = client.batch(0, BatchOptions(max_prompt_tokens=64, max_response_tokens=8))
    assert batch.metrics["rollfit/rollouts"] == 3
