"""Agent Lightning 0.3.0 trains a tiny Qwen2 on what real vLLM generated through rollfit."""

import math
import re

import agentlightning as agl
import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import Client, GatewayError, UntrainableError, agl0
from tests.peers.agl0.agent import FATES, GROUP
from tests.peers.agl0.cpu import TEMPERATURE
from tests.peers.agl0.fit import MAX_PROMPT, MAX_RESPONSE, fit, replay, verl_config
from tests.peers.agl0.manual import Manual
from tests.support import servers

# The failing rollout's rows in the loss, and how often its reward counts in its group.
ONCE_WITHOUT_LOSS, ONE_ROW = (0, 1), (1, 1)
EITHER_LEVEL = {
    "overflow on turn 1": ONCE_WITHOUT_LOSS,
    "overflow on turn 2": ONE_ROW,
    "five overflows": ONE_ROW,
    "dies on turn 1": ONCE_WITHOUT_LOSS,
    "dies on turn 2": ONE_ROW,
    "task cut": ONCE_WITHOUT_LOSS,
    "raw 400": ONCE_WITHOUT_LOSS,
    "raw 5xx": (0, 0),
    "dies of a 5xx": (0, 0),
}
THREE_TURNS = ["three turns", "truncated", "truncated to a wide prompt"]
NOT_OVERFLOWS = {"greedy": ONCE_WITHOUT_LOSS, "dies of its own": ONE_ROW}
EXPECTED = {
    "transition": EITHER_LEVEL | dict.fromkeys(THREE_TURNS, (3, 3)) | NOT_OVERFLOWS,
    "trajectory": EITHER_LEVEL
    | dict.fromkeys([*THREE_TURNS, "same call twice", "cut again and again"], ONE_ROW),
    # With no adapter each placeholder is a flagged row, whose reward counts.
    "stock": {"overflow on turn 1": (0, 1), "overflow on turn 2": (1, 2), "truncated": (3, 3)},
}


@pytest.fixture(scope="module")
def manual():
    caps = {"MAX_PROMPT": MAX_PROMPT, "MAX_RESPONSE": MAX_RESPONSE}
    return Manual([4000, 8100], MODEL=servers.MODEL, WINDOW=servers.WINDOW, **caps)


@pytest.fixture(scope="module")
def client(manual, tmp_path_factory):
    """The manual's gateway, and a second whose upstream is down."""
    folder, nowhere = tmp_path_factory.mktemp("stores"), f"http://127.0.0.1:{servers.free_port()}"
    flags = ["--trainer", "agl-0", "--tokenizer", servers.MODEL, "--max-model-len", servers.WINDOW]
    with (
        manual.rollfit("--trainer agl-0", folder / "working.db", "--truncate", "all") as working,
        servers.rollfit(nowhere, folder / "broken.db", *flags, ready="/health") as broken,
        Client([working.url, broken.url]) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def train(manual, client, vllm_url, tmp_path_factory):
    def train(level, fates, *, adapter=True, rollfit=True, then_all_drop=False, val_tasks=None):
        lines = manual.block("agl.Trainer(").replace(f'"{client.urls[0]}"', repr(client.urls))
        lines = lines if adapter else lines.replace(", adapter=adapter", "")
        client_lines = manual.block("openai.OpenAI(") if rollfit else ""
        tasks = [{"fate": fate, "healthy": 3} for fate in fates]
        config = verl_config(level, len(tasks))
        if then_all_drop:
            tasks += [{"fate": "overflow on turn 1", "healthy": 0}] * len(tasks)
        folder = tmp_path_factory.mktemp("fit")
        return fit(folder, lines, client_lines, client.urls[1], config, tasks, vllm_url, val_tasks)

    return train


@pytest.fixture(scope="module")
def transition(train):
    return train("transition", EXPECTED["transition"], then_all_drop=True)


@pytest.fixture(scope="module")
def trajectory(train):
    validation = [{"fate": "validation overflows", "healthy": 0}]
    return train("trajectory", EXPECTED["trajectory"], val_tasks=validation)


@pytest.fixture(scope="module")
def stock(train):
    return train("transition", EXPECTED["stock"], adapter=False, then_all_drop=True)


def samples_of(client, rollout_id):
    calls = [call for call in client.calls(rollout_id) if not call.is_drop]
    return [(call.prompt_token_ids, call.choices[0].token_ids) for call in calls]


def in_loss(rows):
    return [sample for row in rows for sample in row.samples]


def adapter_for(client, level, **options):
    config = agl.VERL(verl_config(level, tasks_per_step=1)).config
    return agl0.Adapter(config, client, **{"overflow_reward": -1.0, **options})


def one_step(adapter, spans):
    for _ in range(GROUP):
        adapter.adapt(spans)


def test_without_rollfit_one_overflow_crashes_the_step(train):
    crashed = train("transition", ["raw 400"], adapter=False, rollfit=False)
    assert not crashed.steps
    assert "cannot reshape tensor of 0 elements" in str(crashed.error)
    assert "modeling_qwen2.py" in crashed.trace


@pytest.mark.parametrize("run", EXPECTED)
def test_the_step_completes_with_only_sampled_tokens_in_the_loss(run, client, request):
    result = request.getfixturevalue(run)
    assert len(result.steps) == 1, result.trace
    assert all(map(math.isfinite, result.grad_norms)) and max(result.grad_norms) > 0
    for row in result.steps[0]:
        sampled = samples_of(client, row.rollout_id)
        assert row.samples and all(sample in sampled for sample in row.samples)


@pytest.mark.parametrize(("run", "fate"), [(r, fate) for r in EXPECTED for fate in EXPECTED[r]])
def test_the_reward_counts_in_its_group(run, fate, request):
    result, (rows, times) = request.getfixturevalue(run), EXPECTED[run][fate]
    baseline = (3 - times) / (3 + times)  # three rewards of 1, and `times` rewards of -1
    assert result.baseline(fate) == pytest.approx(baseline, abs=0.01)  # scores are bfloat16
    advantages = [row.advantage for row in result.rows(result.victim(fate))]
    assert advantages == pytest.approx([-1 - baseline] * rows, abs=0.01)


@pytest.mark.parametrize(
    ("fate", "last_call"),
    [
        ("overflow on turn 1", ("dropped", "prompt_too_long", False)),
        ("overflow on turn 2", ("dropped", "prompt_too_long", False)),
        ("five overflows", ("dropped", "prompt_too_long", False)),
        ("truncated", ("truncated", None, False)),
        ("truncated to a wide prompt", ("truncated", None, False)),
        ("task cut", ("truncated", None, True)),
        ("raw 5xx", ("dropped", "upstream_error", False)),
    ],
)
def test_each_fate_was_met_at_the_gateway(fate, last_call, trajectory, client):
    calls = client.calls(trajectory.victim(fate))
    assert len(calls) == len(FATES[fate])
    assert (calls[-1].outcome, calls[-1].drop_reason, calls[-1].task_cut) == last_call
    assert all(call.status != 400 for call in calls)


def test_too_many_drops_raise_our_error_before_the_trainers(transition, stock):
    assert re.search(r"cannot reshape .* \[0, -1\]", str(stock.error))
    assert isinstance(transition.error, UntrainableError)
    assert "prompt_too_long" in str(transition.error)
    assert "raise --max-prompt-tokens" in str(transition.error)


def test_a_step_with_too_few_rows_raises_even_with_the_rate_check_off(trajectory, client):
    adapter = adapter_for(client, "transition", max_drop_rate=1)
    spans = trajectory.spans[trajectory.victim("overflow on turn 1")]
    for _ in range(3):
        adapter.adapt(spans)
    with pytest.raises(UntrainableError, match=r"0 rows .* ppo_mini_batch_size=1"):
        adapter.adapt(spans)


def test_validation_keeps_its_reward_and_never_stops_the_run(trajectory, client):
    assert trajectory.error is None, trajectory.trace
    adapter = adapter_for(client, "transition")
    spans = trajectory.spans[trajectory.victim("validation overflows")]
    assert [adapter.adapt(spans)[-1].reward for _ in range(8)] == [-1.0] * 8


@pytest.mark.parametrize(
    "fate", ["five overflows", "truncated to a wide prompt", "same call twice"]
)
def test_trajectory_level_needs_the_adapter(fate, trajectory, client):
    rollout_id = trajectory.victim(fate)
    rows, _ = replay(None, trajectory.spans[rollout_id], "trajectory")
    assert any(sample not in samples_of(client, rollout_id) for sample in in_loss(rows))


def test_a_cut_keeps_the_longer_piece_of_a_trajectory_unless_asked_to_split(trajectory, client):
    rollout_id = trajectory.victim("truncated")
    sampled = samples_of(client, rollout_id)
    assert in_loss(trajectory.rows(rollout_id)) == sampled[:2]
    adapter = adapter_for(client, "trajectory", split_at_cuts=True)
    rows, _ = replay(adapter, trajectory.spans[rollout_id], "trajectory")
    assert [row.samples for row in rows] == [sampled[:2], sampled[2:]]


def test_splitting_still_leaves_out_a_prompt_too_wide_to_start_a_row(trajectory, client):
    rollout_id = trajectory.victim("truncated to a wide prompt")
    adapter = adapter_for(client, "trajectory", split_at_cuts=True)
    rows, _ = replay(adapter, trajectory.spans[rollout_id], "trajectory")
    assert in_loss(rows) == samples_of(client, rollout_id)[:2]


@pytest.mark.parametrize(("fate", "reward"), [("dies on turn 2", -3), ("overflow on turn 2", -1)])
def test_the_overflow_reward_never_replaces_the_agents_own(fate, reward, trajectory, client):
    adapter = adapter_for(client, "transition", overflow_reward=-3.0)
    assert replay(adapter, trajectory.spans[trajectory.victim(fate)], "transition")[1] == reward


def test_a_cut_task_can_be_kept(trajectory, client):
    rollout_id = trajectory.victim("task cut")
    adapter = adapter_for(client, "transition", cut_tasks="keep")
    rows, _ = replay(adapter, trajectory.spans[rollout_id], "transition")
    assert in_loss(rows) == samples_of(client, rollout_id) != []


def test_a_rollout_that_a_server_fault_ended_can_be_kept(trajectory, client):
    rollout_id = trajectory.victim("raw 5xx")
    adapter = adapter_for(client, "transition", server_faults="keep")
    rows, reward = replay(adapter, trajectory.spans[rollout_id], "transition")
    assert (in_loss(rows), reward) == (samples_of(client, rollout_id), -1)


def test_the_verdicts_apply_to_each_turn(trajectory, client):
    rollout_id = trajectory.victim("same call twice")
    adapter = adapter_for(client, "transition", conversations="main")
    rows, _ = replay(adapter, trajectory.spans[rollout_id], "transition")
    assert in_loss(rows) == samples_of(client, rollout_id)[1:]


def test_the_trainers_temperature_is_trained_with_no_option(transition, client):
    calls = [call for row in transition.steps[0] for call in client.calls(row.rollout_id)]
    assert {call.sampling["temperature"] for call in calls if not call.is_drop} == {TEMPERATURE}


def test_a_step_at_another_temperature_raises_until_the_option_is_stated(transition, client):
    rollout_id = transition.victim("greedy")
    spans = transition.spans[rollout_id]
    with pytest.raises(UntrainableError, match='other_sampling="keep"'):
        one_step(adapter_for(client, "transition"), spans)
    adapter = adapter_for(client, "transition", other_sampling="keep")
    assert in_loss(replay(adapter, spans, "transition")[0]) == samples_of(client, rollout_id)


def test_with_no_failure_reward_a_dead_agent_leaves_its_group(transition, client):
    adapter = adapter_for(client, "transition", failure_reward=None)
    assert adapter.adapt(transition.spans[transition.victim("dies of its own")]) == []


def test_losing_most_of_a_step_to_cuts_raises_until_the_choice_is_made(trajectory, client):
    spans = trajectory.spans[trajectory.victim("cut again and again")]
    with pytest.raises(UntrainableError, match="split_at_cuts=False"):
        one_step(adapter_for(client, "trajectory"), spans)
    one_step(adapter_for(client, "trajectory", split_at_cuts=False), spans)


def test_the_failure_reward_is_not_for_a_server_fault(trajectory, client):
    adapter = adapter_for(client, "transition", failure_reward=-2.0)
    assert adapter.adapt(trajectory.spans[trajectory.victim("dies of a 5xx")]) == []


@pytest.mark.parametrize(("fate", "rows"), [("overflow on turn 1", 0), ("overflow on turn 2", 1)])
def test_the_llm_proxys_own_spans_can_be_the_source(fate, rows, trajectory, client):
    rollout_id = trajectory.victim(fate)
    adapter = adapter_for(client, "transition", inner=agl.LlmProxyTraceToTriplet())
    built, reward = replay(adapter, trajectory.spans[rollout_id], "transition")
    assert (len(built), reward) == (rows, -1)
    assert in_loss(built) == samples_of(client, rollout_id)


def test_a_placeholder_from_an_unlisted_gateway_is_still_removed(trajectory, client):
    rollout_id = trajectory.victim("five overflows")
    with Client(client.urls[1]) as other:
        adapter = adapter_for(other, "trajectory")
        rows, _ = replay(adapter, trajectory.spans[rollout_id], "trajectory")
    assert in_loss(rows) == samples_of(client, rollout_id)


def test_a_gateway_that_is_down_is_an_error(trajectory):
    with Client(f"http://127.0.0.1:{servers.free_port()}", retry_seconds=0) as gone:
        adapter = adapter_for(gone, "transition")
        with pytest.raises(GatewayError):
            adapter.adapt(trajectory.spans[trajectory.victim("task cut")])


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"config": verl_config("transition", 1)}, r"VERL\(config\).config"),
        ({"client": "http://127.0.0.1:8100"}, r"Client\("),
        ({"overflow_reward": math.nan}, "finite"),
        ({"max_drop_rate": 50}, "from 0 to 1"),
        ({"cut_tasks": "drop"}, "mask"),
        ({"ranks": 2}, "It takes: failure_reward"),
    ],
)
def test_a_wrong_argument_names_its_remedy(options, remedy, client):
    config = agl.VERL(verl_config("transition", 1)).config
    with pytest.raises(ConfigError, match=remedy):
        agl0.Adapter(**{"config": config, "client": client, "overflow_reward": 0, **options})
