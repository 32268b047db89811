"""verl's own main_ppo trains a tiny model on real vLLM, and then resumes from a checkpoint."""

import math
import statistics
from collections import Counter

import pandas as pd
import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import Client
from rollfit.training.plugin import Job
from rollfit.training.verl.refusals import check_windows
from tests.peers.figures import shown_as_logged
from tests.peers.verl import launch
from tests.support import servers

FAILURE_REWARD = -1  # the page's
RUN = "verl_examples/gsm8k"  # verl's default project and experiment
# Of each fate's turns: those that were sampled, and those that must carry loss.
TURNS = {
    "one_turn": ([0], [0]),
    "with_tools": ([0], [0]),
    "three_turns": ([0, 1, 2], [0, 1, 2]),
    "truncated": ([0, 1, 2], [0, 1, 2]),
    "sub_agents": ([0, 1, 2, 3], [0, 1, 2, 3]),
    "masked_last_row": ([0, 1], [0]),
    "overflow_on_turn_1": ([], []),
    "overflow_on_turn_2": ([0], [0]),
    "crash_at_once": ([], []),
    "crash_after_a_turn": ([0], [0]),
    "server_fault": ([0], []),
}
# Each task's seats, as (fate, what play would return). No two rewards in a group are the same.
TRAIN = {
    "a": [("three_turns", 1), ("overflow_on_turn_1", -3), ("truncated", 2), ("crash_at_once", 9)],
    "b": [("one_turn", 0), ("overflow_on_turn_2", -2), ("masked_last_row", 3), ("sub_agents", -4)],
    "c": [("with_tools", 1), ("one_turn", 4), ("server_fault", 9), ("crash_after_a_turn", 9)],
    # Step 2
    "lone": [("one_turn", 5), *[("server_fault", 9)] * 3],
    "d": [("sub_agents", 6), ("overflow_on_turn_1", 0), ("truncated", 1), ("crash_at_once", 9)],
    "equal": [("one_turn", 1)] * 4,
    # What the filter takes in its place
    "e": [("one_turn", 1), ("one_turn", 2), ("one_turn", 3), ("sub_agents", 5)],
    "f": [("one_turn", reward) for reward in (2, 4, 5, 9)],
    "spare": [("one_turn", 0)] * 4,
}
STEPS = {1: ["a", "b", "c"], 2: ["lone", "d", "equal"]}
VAL = {
    "v1": [("three_turns", 2)],
    "v2": [("overflow_on_turn_1", -4)],
    "v3": [("crash_after_a_turn", 9)],
    "v4": [("server_fault", 9)],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for split, tasks in {"train": TRAIN, "val": VAL}.items():
        rows = [
            {
                "prompt": [{"role": "user", "content": f"This is task {name}."}],
                "data_source": "fates",
                "name": name,
                "fates": [fate for fate, _ in seats],
                "rewards": [reward for _, reward in seats],
            }
            for name, seats in tasks.items()
        ]
        pd.DataFrame(rows).to_parquet(folder / f"{split}.parquet")
    return folder


@pytest.fixture(scope="module")
def first(tmp_path_factory, model, data, server_url):
    folder = tmp_path_factory.mktemp("first")
    more = ["trainer.save_freq=1", "trainer.test_freq=2", "trainer.val_before_train=false"]
    more.append(f"trainer.validation_data_dir={folder}/generations")
    return launch.main_ppo(folder, model, data, server_url, *more)


@pytest.fixture(scope="module")
def store(first):
    (store,) = first.folder.glob("rollfit-*/*/*.db")
    return store


@pytest.fixture(scope="module")
def gateway(store):
    """On the first job's store, and with no server until the trainer names one."""
    caps = ["--max-model-len", launch.PROMPT_LENGTH + launch.RESPONSE_LENGTH]
    caps += ["--max-response-tokens", launch.RESPONSE_LENGTH]
    nowhere = f"http://127.0.0.1:{servers.free_port()}"
    with (
        servers.rollfit(nowhere, store, *caps, ready="/health") as server,
        Client(server.url, run=RUN) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def resumed(first, gateway, tmp_path_factory, model, data, server_url):
    """Step 2 again, as after a crash, with DAPO's filter and a mean within each sequence."""
    more = [
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={first.folder}/checkpoints/{RUN}/global_step_1",
        f"+rollfit.gateways={gateway.urls[0]}",
        "algorithm.filter_groups.enable=true",
        "algorithm.filter_groups.max_inflight_gen_batches=2",  # both replacements start at once
        "actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean",
    ]
    return launch.main_ppo(tmp_path_factory.mktemp("resumed"), model, data, server_url, *more)


def advantages(task):
    """By seat: GRPO with one vote for each rollout that no fault of another's ended."""
    rewards = {
        seat: FAILURE_REWARD if fate.startswith("crash") else reward
        for seat, (fate, reward) in enumerate(TRAIN[task])
        if fate not in ("server_fault", "crash_at_once")
    }
    if len(rewards) == 1:
        return dict.fromkeys(rewards, 0)
    mean, spread = statistics.mean(rewards.values()), statistics.stdev(rewards.values())
    return {seat: (reward - mean) / (spread + 1e-6) for seat, reward in rewards.items()}


def expected_loss(run, task, *, by_sequence=False):
    """Each token that must carry loss, as all ids up to it, with its advantage."""
    tokens = []
    for seat, advantage in advantages(task).items():
        turns = [run.turns(task, seat)[turn] for turn in TURNS[TRAIN[task][seat][0]][1]]
        if by_sequence and turns:
            advantage /= sum(len(reply) for _, reply in turns)  # the whole rollout is one
        for prompt, reply in turns:
            tokens += [(prompt + reply[: end + 1], advantage) for end in range(len(reply))]
    return sorted(tokens)


def found_loss(rows, *, by_sequence=False):
    def weight(row, at):
        return row["advantages"][at] / (sum(row["response_mask"]) if by_sequence else 1)

    return sorted(
        (row["prompts"] + row["responses"][: at + 1], weight(row, at))
        for row in rows
        for at, mask in enumerate(row["response_mask"])
        if mask
    )


def assert_trained(run, step, tasks, **mean):
    expected = sorted(token for task in tasks for token in expected_loss(run, task, **mean))
    found = found_loss(run.rows(step), **mean)
    assert [ids for ids, _ in found] == [ids for ids, _ in expected]
    assert [value for _, value in found] == pytest.approx([v for _, v in expected], abs=1e-4)


def sampled(run, task, fates=TURNS):
    return sum(
        len(run.turns(task, seat)[turn][1])
        for seat, (fate, _) in enumerate(TRAIN[task])
        if fate in fates
        for turn in TURNS[fate][0]
    )


def untrained(logged):
    prefix = "rollfit/tokens/untrained/"
    return {k.removeprefix(prefix): v for k, v in logged.items() if k.startswith(prefix) and v}


@pytest.mark.parametrize("step", STEPS)
def test_each_row_has_the_mask_and_the_advantage_worked_out_here(first, step):
    assert_trained(first, step, STEPS[step])


def test_the_turns_of_a_plain_conversation_are_one_row(first):
    """vLLM 0.24 takes ids only through the middleware, and rendered prompts would not merge."""
    turns = first.turns("a", 0)
    last_prompt, last_reply = turns[-1]
    (row,) = [r for r in first.rows(1) if r["prompts"] + r["responses"] == last_prompt + last_reply]
    assert sum(row["response_mask"]) == sum(len(reply) for _, reply in turns)


@pytest.mark.parametrize("step", STEPS)
def test_each_step_has_a_gradient(first, step):
    assert math.isfinite(first.logged(step)["actor/pg_loss"])
    assert first.logged(step)["actor/grad_norm"] > 0


@pytest.mark.parametrize(("run", "step"), [("first", 1), ("first", 2), ("resumed", 2)])
def test_tokens_were_sampled_from_the_trainers_weights_at_its_temperature(run, step, request):
    gaps = [
        abs(row["old_log_probs"][at] - row["rollout_log_probs"][at])
        for row in request.getfixturevalue(run).rows(step)
        for at, mask in enumerate(row["response_mask"])
        if mask
    ]
    assert max(gaps) < 1e-3


def test_the_viewer_has_verls_figures(first, store):
    lines = shown_as_logged(store, RUN, 1, first.logged(1))
    shown = {(line.group_id, round(line.advantage, 3)) for line in lines if line.trained}
    assert shown == {
        (row["uid"], round(advantage, 3))
        for row in first.rows(1)
        for advantage, mask in zip(row["advantages"], row["response_mask"], strict=True)
        if mask
    }


def test_verl_logs_the_ledger(first):
    logged = first.logged(1)
    assert logged["rollfit/tokens/sampled"] == sum(sampled(first, task) for task in STEPS[1])
    assert logged["rollfit/tokens/trained"] == len(found_loss(first.rows(1)))
    assert untrained(logged) == {
        "task_cut": len(first.turns("b", 2)[1][1]),
        "server_fault": sampled(first, "c", ["server_fault"]),
    }
    counts = {
        "rollouts": 12,
        "dropped/prompt_too_long": 2,
        "calls_truncated": 2,  # a history and a task
        "failure_rewards": 1,
        "environment_faults": 1,
        "server_faults": 1,
        # Those with no loss: an overflow on turn 1, and a masked last turn.
        "rows": sum(any(row["response_mask"]) for row in first.rows(1)) + 2,
    }
    assert {name: logged[f"rollfit/{name}"] for name in counts} == counts


@pytest.mark.parametrize("step", STEPS)
def test_a_step_samples_the_weights_of_the_step_before(first, step):
    logged = first.logged(step)
    assert logged["rollfit/weight_version/min"] == logged["rollfit/weight_version/max"] == step - 1
    assert logged["training/off_policy/trajectory_staleness/max"] == 0


@pytest.mark.parametrize(("run", "step"), [("first", 2), ("resumed", 1)])
def test_validation_scores_an_overflow_and_a_crash_and_no_server_fault(run, step, request):
    logged = request.getfixturevalue(run).logged(step)
    mean = statistics.mean([2, -4, FAILURE_REWARD])
    assert logged["val-core/fates/reward/mean@1"] == pytest.approx(mean)
    counts = {"rollouts": 4, "dropped": 2, "unrewarded": 2}
    assert {name: logged[f"rollfit/val/{name}"] for name in counts} == counts


def test_verl_shows_what_validation_generated(first):
    shown = pd.read_json(first.folder / "generations/2.jsonl", lines=True)
    (last_prompt,) = shown[shown.score == 2].input
    assert "task v1" in last_prompt and last_prompt.count("word word word word") >= 2


def test_validation_has_its_own_mode_sampling_and_weights(resumed, gateway):
    def kind(rollout):
        versions = {str(call.weight_version) for call in rollout.calls if not call.is_drop}
        return rollout.mode, rollout.sampling["temperature"], *versions

    assert Counter(map(kind, gateway.rollouts(step=1))) == {
        ("train", launch.TEMPERATURE, "0"): 10,
        ("train", launch.TEMPERATURE): 2,  # an overflow on turn 1, and a crash before any call
        ("val", 0, "1"): 3,
        ("val", 0): 1,
    }


def test_a_resumed_job_discards_the_step_that_it_plays_again(resumed, gateway):
    assert not resumed.rows(1)
    assert resumed.logged(2)["rollfit/weight_version/min"] == 1
    kept = [rollout for rollout in gateway.rollouts(step=2) if rollout.discarded_at is None]
    assert len(kept) == resumed.logged(2)["rollfit/rollouts"] == 20
    assert {row["uid"] for row in resumed.rows(2)} <= {rollout.group_id for rollout in kept}


def test_a_gateway_with_a_wider_window_than_verls_rows_is_refused(resumed, gateway, model):
    width = launch.PROMPT_LENGTH + launch.RESPONSE_LENGTH - 1
    job = Job(run=RUN, model=str(model), upstreams=(), prompt_width=width, response_width=1)
    with pytest.raises(ConfigError, match=f"--max-model-len {width} or less"):
        check_windows(gateway.status(), job)


def test_the_ledger_counts_what_verls_filter_leaves_out(resumed, store):
    """It replaces the equal group with two, and then has one too many, which may be any."""
    candidates = ["lone", "d", "e", "f"]
    prompts = [row["prompts"] for row in resumed.rows(2)]
    (surplus,) = [task for task in candidates if resumed.turns(task, 0)[0][0] not in prompts]
    assert_trained(resumed, 2, set(candidates) - {surplus}, by_sequence=True)
    logged = resumed.logged(2)
    assert logged["rollfit/tokens/trained"] == len(found_loss(resumed.rows(2)))
    assert untrained(logged) == {
        "equal_rewards": sampled(resumed, "equal"),
        "row_left_out": len(expected_loss(resumed, surplus)),
        "server_fault": sampled(resumed, "lone", ["server_fault"]),
    }
    lines = shown_as_logged(store, RUN, 2, logged)
    with_advantage = {line.group_id for line in lines if line.advantage is not None}
    assert with_advantage == {row["uid"] for row in resumed.rows(2)}
