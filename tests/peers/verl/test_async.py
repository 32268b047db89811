"""verl's two asynchronous modes, with real aborts and real new weights on vLLM."""

import functools
import itertools
import json
import subprocess
import sys
from typing import NamedTuple

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaForCausalLM

from tests.peers.figures import shown_as_logged
from tests.peers.verl import launch
from tests.peers.verl.slow_agent import ROWS, SEATS
from tests.peers.verl.test_main_ppo import RUN, found_loss, untrained
from tests.peers.verl.versions import SHARE, weights_of

NEVER = 99


class Task(NamedTuple):
    ends_in: int  # a step
    fate: str = "two_turns"
    after: str = ""  # a task whose first turn it waits for


# In the order in which verl begins them.
TRAIN = {
    # Step 1, with the warm-up
    "long": Task(3, "linger"),
    "old": Task(4),  # its first turn is then too old for max_staleness
    "late": Task(5),  # which is too late for verl
    "a": Task(1),
    "b": Task(1),
    "c": Task(2),
    # Step 2
    "broken": Task(2, "server_fault"),
    "d": Task(2, after="e"),
    "e": Task(3, "before_checkpoint"),  # in place of "broken". It ends while step 2 trains.
    # Step 3
    "f": Task(4),
    "g": Task(5, after="spare-3"),
    # Steps 4 and 5, and one in place of "late"
    "h": Task(5),
    **{f"spare-{number}": Task(NEVER) for number in range(8)},
}
TAKEN = {1: ["a", "b"], 2: ["c", "d"], 3: ["long", "e"], 4: ["old", "f"], 5: ["g", "h"]}
JOB = f"""
    rollfit.play=tests.peers.verl.slow_agent:play rollfit.retries=1
    +rollfit.batch.max_staleness=2
    data.train_batch_size=2 actor_rollout_ref.rollout.n={SEATS}
    trainer.total_training_steps=5 trainer.v1.sampler.max_off_policy_threshold=4
    trainer.val_before_train=false trainer.test_freq=2 trainer.save_freq=2
""".split()
MODES = {
    "colocate_async": "",
    # The trainer's own GPU serves until a step has its first group, and in validation.
    "separate_async": """
        trainer.v1.separate_async.parameter_sync_step=2
        trainer.v1.separate_async.hybrid_rollout.enable_switch=true
        actor_rollout_ref.rollout.nnodes=1 actor_rollout_ref.rollout.n_gpus_per_node=1
        actor_rollout_ref.rollout.checkpoint_engine.backend=file
        actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=tests.peers.verl.workers
        ray_kwargs.ray_init.num_gpus=2 ray_kwargs.ray_init.num_cpus=16
    """,
}


def write_data(folder, train):
    for split, tasks in {"train": train, "val": {"v": Task(0)}}.items():
        rows = [
            {"prompt": [{"role": "user", "content": f"This is task {name}."}], "name": name}
            | {"data_source": "fates", **task._asdict()}
            for name, task in tasks.items()
        ]
        pd.DataFrame(rows).to_parquet(folder / f"{split}.parquet")
    return folder


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def main_ppo(mode, request, tmp_path_factory, model, server_url):
    if mode == "separate_async":
        server_url += "," + request.getfixturevalue("second_server_url")
    job = [*JOB, f"trainer.v1.trainer_mode={mode}", f"trainer.v1.{mode}.num_warmup_batches=2"]
    job += MODES[mode].split()

    def main_ppo(*more, tasks=TRAIN):
        data = write_data(tmp_path_factory.mktemp("data"), tasks)
        return launch.main_ppo(tmp_path_factory.mktemp(mode), model, data, server_url, *job, *more)

    return main_ppo


@pytest.fixture(scope="module")
def run(main_ppo):
    return main_ppo()


def seats(run, task):
    """Each rollout's turns. A rollout that was played again has a seat for each try."""
    tries = len(list(run.folder.glob(f"plays/{task}-?.jsonl")))
    return [run.turns(task, seat) for seat in range(tries)]


def sampled(run, *tasks):
    return sum(len(reply) for task in tasks for turns in seats(run, task) for _, reply in turns)


def rows_of(run, step, task):
    (first_prompt, _), *_ = run.turns(task, 0)
    return [row for row in run.rows(step) if row["prompts"] == first_prompt]


@functools.cache
def _model_with(model, weights):
    loaded = LlamaForCausalLM.from_pretrained(model, dtype=torch.float32)
    loaded.load_state_dict(load_file(weights / "model.safetensors"))
    return loaded


def versions_by_logprobs(run, model, row, step):
    """For each token with loss, the version whose own logprob vLLM gave it."""
    ids = torch.tensor(row["prompts"] + row["responses"])
    start = len(row["prompts"])
    gaps = []
    for version in range(step):
        with torch.no_grad():
            logits = _model_with(model, weights_of(run.folder, version))(ids[None]).logits[0]
        logprobs = (logits[start - 1 : -1] / launch.TEMPERATURE).log_softmax(-1)
        own = logprobs.gather(1, ids[start:, None])[:, 0]
        gaps.append((own - torch.tensor(row["rollout_log_probs"])).abs())
    smallest, versions = torch.stack(gaps)[:, torch.tensor(row["response_mask"]) > 0].min(0)
    assert smallest.max() < 1e-3
    return versions.tolist()


def assert_trained(run, step, tasks):
    expected = []
    for task in tasks:
        for turns, advantage in zip(seats(run, task), [-(0.5**0.5), 0.5**0.5], strict=True):
            for prompt, reply in turns[1:] if task == "old" else turns:
                expected += [(prompt + reply[: end + 1], advantage) for end in range(len(reply))]
    found = found_loss(run.rows(step))
    assert [ids for ids, _ in found] == [ids for ids, _ in sorted(expected)]
    assert [value for _, value in found] == pytest.approx([v for _, v in sorted(expected)], 1e-4)


@pytest.mark.parametrize("step", TAKEN)
def test_a_step_trains_on_all_that_its_groups_sampled(run, step):
    assert_trained(run, step, TAKEN[step])
    assert len(run.rows(step)) == ROWS  # one row for each rollout


def test_one_streamed_reply_outlives_two_updates_and_is_trained_whole(run, model):
    assert [len(turns[0][1]) for turns in seats(run, "long")] == [3 * SHARE] * SEATS
    rows = rows_of(run, 3, "long")
    assert len(rows) == SEATS
    for row in rows:
        versions = versions_by_logprobs(run, model, row, 3)[: 3 * SHARE]
        assert [version for version, _ in itertools.groupby(versions)] == [0, 1, 2]
        assert versions[SHARE - 1 :: SHARE] == [0, 1, 2]
    logged = run.logged(3)
    assert logged["rollfit/calls_continued"] >= SEATS
    assert logged["rollfit/calls_resent"] == 0
    assert logged["training/off_policy/trajectory_spans/max"] == 3


@pytest.mark.parametrize("step", TAKEN)
def test_each_row_has_the_versions_that_sampled_it(run, model, step):
    oldest = step
    for row in run.rows(step):
        versions = versions_by_logprobs(run, model, row, step)
        if row in rows_of(run, step, "old"):
            versions.append(0)  # of its masked turn
        fields = row["extra_fields"]
        recorded = fields["min_global_steps"], fields["max_global_steps"]
        if row in rows_of(run, step, "long"):
            assert recorded == (0, 2)
        # A call that reached vLLM just after an abort has the versions of both its ends.
        assert recorded[0] in (min(versions) - 1, min(versions))
        assert recorded[1] == max(versions)
        oldest = min(oldest, recorded[0])
    if step < 5:  # which also counts the group that it drops
        assert run.logged(step)["rollfit/staleness/max"] == step - 1 - oldest


def test_the_ledger_has_the_stale_turns_and_the_groups_that_verl_dropped(run):
    dropped = {2: ["broken"], 5: ["late"]}
    reasons = {
        2: {"server_fault": sampled(run, "broken")},
        4: {"stale_weights": sum(len(turns[0][1]) for turns in seats(run, "old"))},
        5: {"stale_weights": sampled(run, "late")},
    }
    for step, tasks in TAKEN.items():
        logged = run.logged(step)
        assert logged["rollfit/tokens/sampled"] == sampled(run, *tasks, *dropped.get(step, []))
        assert logged["rollfit/tokens/trained"] == len(found_loss(run.rows(step)))
        assert untrained(logged) == reasons.get(step, {})
    assert run.logged(2)["training/rollout_failure/evicted_samples"] == 1
    assert run.logged(5)["training/off_policy/evicted_samples"] == 1


@pytest.mark.parametrize("step", TAKEN)
def test_the_viewer_shows_each_group_in_the_step_that_took_it(run, step):
    (store,) = run.folder.glob("rollfit-*/*/*.db")
    lines = shown_as_logged(store, RUN, step, run.logged(step))
    trained = {line.group_id for line in lines if line.trained}
    assert trained == {row["uid"] for row in run.rows(step)}


def test_every_server_gets_calls_and_the_plays_left_over_are_cancelled(run, mode):
    (store,) = run.folder.glob("rollfit-*/*/*.db")
    export = subprocess.check_output([sys.executable, "-m", "rollfit", "export", "--store", store])
    records = [json.loads(line) for line in export.splitlines()]
    upstreams = {each["upstream"] for each in records if each["type"] == "call"}
    assert len(upstreams - {None}) == (2 if mode == "separate_async" else 1)
    cancelled = [each for each in records if each.get("ending") == "cancelled"]
    assert len(cancelled) == 4 * SEATS  # the spare groups that had begun


@pytest.mark.parametrize("step", [2, 4, 5])
def test_validation_goes_on_beside_the_plays_of_training(run, step):
    logged = run.logged(step)
    assert logged["rollfit/val/rollouts"] == 1
    assert logged["val-core/fates/reward/mean@1"] == [2, 4, 5].index(step) % SEATS  # its seat


@pytest.mark.variant
def test_a_resumed_job_plays_the_checkpoints_groups_again(run, main_ppo):
    resumed = main_ppo(
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={run.folder}/checkpoints/{RUN}/global_step_2",
        "trainer.total_training_steps=3",
        "trainer.val_before_train=true",
    )
    assert_trained(resumed, 3, TAKEN[3])
    logged = resumed.logged(3)
    assert logged["rollfit/tokens/sampled"] == sampled(resumed, *TAKEN[3])
    assert logged["rollfit/weight_version/min"] == logged["rollfit/weight_version/max"] == 2


@pytest.mark.variant
@pytest.mark.parametrize("mode", ["colocate_async"], indirect=True)
@pytest.mark.parametrize(
    ("fate", "error"),
    [("crash", "No play of this step returned a reward"), ("exit", "ActorDiedError")],
)
def test_a_job_that_can_never_fill_a_step_ends(main_ppo, fate, error):
    """The filter drops each group of crashes, and verl alone would replace them for ever."""
    with pytest.raises(AssertionError, match=error):
        main_ppo("algorithm.filter_groups.enable=true", tasks=dict.fromkeys("abcd", Task(1, fate)))
