"""What `scripts/gpu` runs, with the suite's stand-ins for a GPU and a tiny model."""

import os
import re
import statistics
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from examples.gpu import __main__ as script
from examples.gpu import sums
from tests.peers import findings
from tests.peers.verl import launch
from tests.peers.verl.versions import weights_of
from tests.support import servers

# A random model solves no sum, and equal rewards would leave its weights as they are.
REWARD = "def compute_score(solution_str, **_):\n    return len(solution_str) % 7 / 6\n"
SMALL = """
    actor_rollout_ref.model.external_lib=tests.peers.verl.own_loop
    data.train_batch_size=2 actor_rollout_ref.actor.ppo_mini_batch_size=2
    data.max_response_length=12 data.dataloader_num_workers=0
    actor_rollout_ref.actor.optim.lr=0.01 actor_rollout_ref.rollout.agent.num_workers=1
    reward.num_workers=1
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def ran(tmp_path_factory, model, server_url):
    """The folder of the logs, and the table that was printed."""
    command = [sys.executable, "-m", "examples.gpu", "--steps", "2", "--model", str(model)]
    command += ["--out", "the logs", *SMALL, "reward.custom_reward_function.path=../../reward.py"]
    command += [each for each in launch._ON_THE_CPU if not re.search("attn_|external_lib", each)]
    for _ in range(5):  # Ray gives a node a fixed time to start, which a busy machine can miss
        folder = tmp_path_factory.mktemp("gpu")
        (folder / "reward.py").write_text(REWARD)
        status = launch._run(command, folder, server_url)
        output = (folder / "output").read_text()
        if "timed out during startup" not in output:
            break
    assert status == 0, output
    rows = re.findall(r"^(\S.*?)  +(\S+) +(\S+)$", output, re.M)
    return folder / "the logs", {name: tuple(map(float, pair)) for name, *pair in rows}


def test_rollfit_accepts_its_job(tmp_path):
    options = script.parse([])
    settings = script.command("with rollfit", options, tmp_path / "tasks.parquet")[3:]
    status, printed, errors = findings.check("verl", *settings)
    assert (status, errors) == (0, ""), printed


@pytest.mark.variant
@pytest.mark.parametrize(("column", "job"), [(0, "without-rollfit"), (1, "with-rollfit")])
def test_each_column_has_the_figures_of_its_job(ran, column, job):
    folder, table = ran
    figures = {name: pair[column] for name, pair in table.items()}
    logged = [step["data"] for step in launch._lines(folder / job / "log.jsonl")]
    assert ("rollfit/reward/mean" in logged[0]) == (job == "with-rollfit")

    rows = launch.Run(folder / job).rows(step=2)
    assert len(rows) == 16
    gaps = [
        abs(statistics.fmean(row["old_log_probs"]) - statistics.fmean(row["rollout_log_probs"]))
        for row in rows
    ]
    assert max(gaps) < 0.001
    assert 0 <= figures["Logprob gap of a reply, mean"] < 0.001
    assert figures["Reward, last quarter"] == pytest.approx(logged[1]["critic/score/mean"], 0.01)
    seconds = logged[1]["timing_s/gen"]
    assert figures["Generation of a step, median seconds"] == pytest.approx(seconds, 0.01)

    before, after = (load_file(weights_of(folder / job, n) / "model.safetensors") for n in (0, 1))
    assert any((before[name] - after[name]).abs().max() > 0.001 for name in before)


@pytest.mark.parametrize(
    ("ending", "reward"),
    [("so {:,}.", 1), ("\\boxed{{{}}}", 1), ("{} or 7", 0), ("1{}", 0), ("no idea", 0)],
)
def test_the_last_number_decides_the_reward(ending, reward):
    task = next(sums.tasks(1, seed=0))
    a, b, c = map(int, re.findall(r"\d+", task["prompt"][0]["content"]))
    reply = ending.format(a * b + c)
    assert sums.compute_score(reply, task["reward_model"]["ground_truth"]) == reward


def test_with_no_gpu_it_installs_nothing_and_says_so(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho No devices were found\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "ROLLFIT_CACHE": str(tmp_path / "cache")}
    ended = subprocess.run([servers.ROOT / "scripts/gpu"], env=env, capture_output=True, text=True)
    assert (ended.returncode, (tmp_path / "cache").exists()) == (1, False)
    assert "lists no GPU" in ended.stderr
