"""SkyRL's own entry point takes two steps with evaluation, and then resumes from the first."""

import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests.peers.skyrl.expected import check_batch, check_shown, groups_in, logprob_gaps
from tests.peers.skyrl.jobs import ADMIN_KEY, FAILURE_REWARD, PROMPT_CAP, SkyrlJob

MIXED = ["one_turn", "extends", "cut_history", "masked_last", "overflow", "late_overflow"]
MIXED += ["crash", "early_crash", "fault"]
SIZE = len(MIXED)
# The servers fail all but one rollout of this task in the first step, and all in the second.
UNLUCKY = ["one_turn"] + ["fault"] * (2 * SIZE - 1)
TRAIN = {"mixed": MIXED, "unlucky": UNLUCKY}
SETTINGS = {
    "trainer.epochs": 3,
    "trainer.max_training_steps": 2,
    "trainer.algorithm.grpo_norm_by_std": True,
    "rollfit.batch.max_drop_rate": 0.9,
}


@pytest.fixture(scope="module")
def job(tmp_path_factory, model, server, cluster):
    held_out = {"held_out": ["extends", "overflow", "crash", "fault"]}
    settings = SETTINGS | {"trainer.ckpt_interval": 1}
    job = SkyrlJob(tmp_path_factory.mktemp("stock"), model, server, TRAIN, held_out, **settings)
    done = job.run_as_a_user()
    assert done.returncode == 0, done.stdout[-8000:]
    job.output = done.stdout
    return job


def plays_of(job, step):
    played = [play for play in job.plays() if play["task"] in TRAIN]
    return [play for play in played if play["number"] // SIZE == step - 1]


def exported(job):
    (store,) = job.folder.glob("stores/*/*.db")
    command = [sys.executable, "-m", "rollfit", "export", "--store", store]
    return list(map(json.loads, subprocess.check_output(command, text=True).splitlines()))


@pytest.mark.parametrize("step", [1, 2])
def test_rows_masks_and_advantages_are_those_worked_out_here(job, step):
    assert len(plays_of(job, step)) == 2 * SIZE
    check_batch(job.batch(step), plays_of(job, step))


def test_the_step_has_each_hard_case(job):
    mixed = max(groups_in(job.batch(1)), key=len)
    assert len(mixed) >= SIZE
    assert any(0 in row.mask and 1 in row.mask for row in mixed)
    assert max(len(row.prompt) for row in mixed) <= PROMPT_CAP
    logged = job.logged()[1]
    assert logged["rollfit/prefix_breaks/cut"] >= 1
    assert logged["rollfit/dropped/prompt_too_long"] == 2
    assert logged["rollfit/failure_rewards"] == logged["rollfit/environment_faults"] == 1
    assert logged["rollfit/server_faults"] == SIZE


def test_each_step_samples_the_trainers_weights_at_its_temperature(job):
    before, after = (load_file(job.folder / f"exports/update-{n}/model.safetensors") for n in "01")
    assert max((after[name] - before[name]).abs().max() for name in before) > 0.01
    for step in (1, 2):
        assert logprob_gaps(job.batch(step)).max() < 1e-3
        logged = job.logged()[step]
        assert logged["rollfit/weight_version/min"] == step - 1
        assert logged["rollfit/weight_version/max"] == step - 1


@pytest.mark.parametrize("step", [1, 2])
def test_the_ledger_reaches_skyrls_tracker(job, step):
    def tokens(role=None):
        plays = [play for play in plays_of(job, step) if role in (None, play["role"])]
        return sum(len(reply) for play in plays for _, reply, _ in play["calls"])

    logged = job.logged()[step]
    assert logged["rollfit/rollouts"] == 2 * SIZE
    assert logged["rollfit/tokens/sampled"] == tokens()
    assert logged["rollfit/tokens/trained"] == job.batch(step)["loss_mask"].sum()
    assert logged["rollfit/tokens/untrained/server_fault"] == tokens("fault")
    untrained = [value for name, value in logged.items() if "/tokens/untrained/" in name]
    assert logged["rollfit/tokens/trained"] + sum(untrained) == tokens()


@pytest.mark.parametrize("step", [1, 2])
def test_the_viewer_has_skyrls_figures(job, step):
    (store,) = job.folder.glob("stores/*/*.db")
    check_shown(job, store, step)


@pytest.mark.parametrize("step", [0, 1, 2])
def test_evaluation_scores_a_crash_and_not_a_server_fault(job, step):
    logged = job.logged()[step]
    assert logged["eval/all/avg_score"] == pytest.approx((1.0 - 0.5 + FAILURE_REWARD) / 3)
    assert logged["rollfit/val/rollouts"] == 4
    assert logged["rollfit/val/unrewarded"] == 2
    assert logged["rollfit/val/failed"] == 0
    dump = job.folder / f"exports/dumped_evals/global_step_{step}_evals/unknown.jsonl"
    assert "Do held_out." in dump.read_text()


def test_evaluation_has_its_own_sampling(job):
    calls = [line for line in exported(job) if line["type"] == "call" and line["mode"] != "judge"]
    served = {(call["mode"], call["sampling"]["temperature"]) for call in calls if call["sampling"]}
    assert served == {("train", 0.8), ("val", 0.0)}


def test_the_shells_key_reaches_the_trainer_and_no_tool_or_log(job, cluster):
    assert {(play["trainer_has_key"], play["tools_have_key"]) for play in job.plays()} == {
        (True, False)
    }
    assert ADMIN_KEY not in job.output
    logs = [*cluster.glob("ray/session_latest/logs/*.*"), *job.folder.glob("stores/*/*.log")]
    assert not [log for log in logs if ADMIN_KEY.encode() in log.read_bytes()]


def test_a_resumed_job_plays_its_step_again_and_outlives_a_failed_evaluation(
    job, tmp_path, model, server
):
    shutil.copytree(job.folder / "stores", tmp_path / "stores")
    settings = SETTINGS | {
        "trainer.resume_mode": "from_path",
        "trainer.resume_path": job.folder / "checkpoints/global_step_1",
    }
    resumed = SkyrlJob(tmp_path, model, server, TRAIN, {"held_out": ["fault"]}, **settings)
    resumed.run_here()

    check_batch(resumed.batch(2), plays_of(resumed, 1))
    assert logprob_gaps(resumed.batch(2)).max() < 1e-3
    logged = resumed.logged()
    assert sorted(logged) == [1, 2]
    assert logged[2]["rollfit/weight_version/min"] == 1
    assert logged[2]["rollfit/val/failed"] == logged[2]["rollfit/val/rollouts"] == 1
    assert "eval/all/avg_score" not in logged[2]
    rollouts = [line for line in exported(resumed) if line["type"] == "rollout"]
    trained = [each for each in rollouts if each["mode"] == "train"]
    kept = [each["step"] for each in trained if not each.get("discarded_at")]
    assert sorted(kept) == [1] * 2 * SIZE + [2] * 2 * SIZE
    assert len(trained) == 6 * SIZE
