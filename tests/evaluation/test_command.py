"""`rollfit eval` as a user runs it: its figures, its flags, and when it stops."""

import re
import shlex
import statistics

import pytest

from rollfit.cli.eval import eval as command
from rollfit.cli.serve import serve
from rollfit.review.reading.steps import read_step
from rollfit.review.reading.stores import Stores
from rollfit.store.browser import StepKey
from rollfit.store.reader import Reader
from rollfit.training import BatchOptions, Client
from rollfit.training.plugin import PluginOptions
from tests.support import servers

pytestmark = pytest.mark.slow

TASKS = [
    {"id": "easy", "rewards": [1]},
    {"id": "hard", "rewards": [0, 0.5], "turns": 2},
    {"id": "luck", "rewards": [1, 0, 0, 0]},
]


@pytest.fixture
def key(upstream):
    servers.fetch(f"{upstream}/fake/config", {"api_key": "secret"})
    yield "secret"
    servers.fetch(f"{upstream}/fake/config", {"api_key": None})


def test_with_only_a_server_it_prints_the_figures_and_keeps_the_text(user, upstream, key):
    user.write(*TASKS)
    flags = ["-n", 4, "--upstream", upstream, "--max-response-tokens", 3]
    assert "Give its key in ROLLFIT_UPSTREAM_KEY" in user.run(*flags, status=1)
    output = user.run(*flags, ROLLFIT_UPSTREAM_KEY=key)
    assert "12/12" in user.errors, "the progress"
    for line in [
        rf"12 rollouts of 3 tasks by {servers.MODEL}, in run eval-",
        r"Reward +0\.5 ± 0\.25 ",
        r"Score turns +1\.333$",
        r"pass@1 +41\.7% ",
        r"pass@4 +66\.7%$",
        r"Always solved +1 of 3 tasks: easy$",
        r"Never solved +1 of 3 tasks: hard$",
        r"would carry loss +48 +100%$",
        r"Rows per rollout +1$",
        r"99% of replies fit +--max-response-tokens 3 or more, since 100% ran into a limit$",
    ]:
        assert re.search(f"^{line}", output, re.M), (line, output)

    *viewer, store = shlex.split(output.splitlines()[-1])
    assert viewer == ["rollfit", "view", "--store"]
    with Reader(store) as reader:
        rollouts = [rollout for _, rollout in reader.rollouts(0)]
    groups = {(each.group_id, each.task_id) for each in rollouts}
    assert sorted(name for _, name in groups) == ["easy", "hard", "luck"]
    calls = [call for rollout in rollouts for call in rollout.calls]
    assert {call.request["messages"][0]["content"] for call in calls} == {"Hello."}
    assert {call.sampling["temperature"] for call in calls} == {1.0}, "and not the agent's"
    assert f"--max-prompt-tokens {max(call.prompt_tokens for call in calls)}\n" in output


def test_the_metrics_are_a_batchs_and_the_viewers(user, gateway):
    """With a crash that gets the lowest reward, a replay, and a rollout that is never whole."""
    user.write(
        {"id": "a", "rewards": [2, -3], "turns": 3},
        {"id": "b", "rewards": ["raise", 1]},
        {"id": "c", "rewards": ["fault", 1, 1]},
        {"id": "d", "rewards": [1, "fault", "fault"]},
    )
    flags = ["--gateways", gateway.url, "--run", "same", "--retries", 1]
    metrics = user.metrics("-n", 2, *flags, "--sampling", '{"seed": 7}', play="agent:play")
    assert "The agent is loading." in user.errors and "The agent is playing." in user.errors

    assert metrics["reward/mean"] == pytest.approx(statistics.mean([2, -3, -3, 1, 1, 1, 1]))
    assert (metrics["agent_errors"], metrics["missing"], metrics["environment_faults"]) == (1, 1, 3)
    assert metrics["tokens/untrained/environment_fault"] == 3 * 4
    with Client(gateway.url, run="same") as client:
        pins = [rollout.sampling for rollout in client.rollouts(0)]
        with Stores([gateway.store]) as stores:
            viewed = read_step(stores, StepKey("same", 0)).figures().train
        batch = client.batch(0, BatchOptions(max_prompt_tokens=256, max_response_tokens=256))
    assert all(pin == {"temperature": 1.0, "seed": 7} for pin in pins)
    assert viewed.reward == pytest.approx(metrics["reward/mean"])
    assert viewed.ledger.trained == metrics["tokens/trained"]
    of_batch = {name.removeprefix("rollfit/"): value for name, value in batch.metrics.items()}
    assert {name: metrics[name] for name in of_batch} == pytest.approx(of_batch)


def test_masked_turns_never_stop_it(user, gateway):
    user.write({"id": "a", "body": {"fake": {"no_ids": True, "tokens": 5}}})
    output = user.run("-n", 2, "--gateways", gateway.url)
    assert re.search(r"^Reward +1 ± 0 ", output, re.M)
    assert re.search(r"^no loss: ids_missing +10 +100%$", output, re.M)


def test_a_fault_of_the_server_lowers_no_reward(user, gateway):
    user.write({"id": "a"}, {"id": "b", "body": {"fake": {"finish_reason": "abort"}}})
    metrics = user.metrics("-n", 1, "--gateways", gateway.url, "--retries", 0)
    assert (metrics["server_faults"], metrics["missing"], metrics["agent_errors"]) == (1, 1, 0)
    assert metrics["reward/mean"] == metrics["pass@1"] == 1


def test_a_broken_environment_stops_it_early_and_it_goes_on_once_mended(user, gateway):
    names = [f"t{index}" for index in range(64)]
    user.write(*({"id": name} for name in names))
    for name in names[4:]:
        (user.folder / f"broken-{name}").touch()
    flags = ["-n", 1, "--gateways", gateway.url, "--retries", 0, "--concurrency", 1]
    error = user.run(*flags, status=1)
    assert "17 of 32 tries at 32 tasks ended in a fault" in error
    assert "EnvironmentFault: no sandbox" in error.partition("The latest")[2]
    assert list(user.plays()) == names[:21]

    for file in user.folder.glob("broken-*"):
        file.unlink()
    assert user.metrics(*flags)["missing"] == 0
    assert list(user.plays()) == names[4:]


def test_an_agent_that_always_raises_is_an_error_and_leaves_nothing_to_go_on_with(user, gateway):
    user.write({"id": "a", "rewards": ["raise"]})
    flags = ["-n", 2, "--gateways", gateway.url]
    error = user.run(*flags, status=1)
    assert "a bug of the agent's" in error.partition("No play has returned a reward")[2]
    assert user.plays() == {"a": 2}

    metrics = user.metrics(*flags, "--max-drop-rate", 1, "--failure-reward", "none")
    assert user.plays() == {"a": 2}
    assert metrics["agent_errors"] == 2 and "reward/mean" not in metrics


def test_a_bad_line_is_an_error_before_anything_is_played(user, gateway):
    (user.folder / "tasks.jsonl").write_text('{"id": "a"}\n{"id": \n')
    assert "line 2: it is not JSON" in user.run("--gateways", gateway.url, status=1)
    assert not user.plays()


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--upstream", "CLOSED"], 1, "No server answers at http://127.0.0.1:"),
        (["--upstream", "UPSTREAM", "--model", "other"], 1, f"server's: '{servers.MODEL}'"),
        (["--upstream", "UPSTREAM", "--max-prompt-tokens", "0"], 1, "--max-prompt-tokens should"),
        (["--gateways", "CLOSED", "--token-in"], 2, "--token-in has no effect on --gateways"),
        (["--sampling", '{"temperature": 9}'], 2, "--sampling: Expected `float` <= 2"),
    ],
)
def test_a_mistake_is_named(user, upstream, flags, status, message):
    user.write({"id": "a"})
    urls = {"UPSTREAM": upstream, "CLOSED": f"http://127.0.0.1:{servers.free_port()}"}
    error = user.run(*(urls.get(flag, flag) for flag in flags), status=status)
    assert message in error and "Traceback" not in error


def test_every_option_and_every_flag_of_serve_is_one_flag():
    names = [param.name for param in command.params]
    assert len(names) == len(set(names))
    assert set(names) >= {*PluginOptions.__struct_fields__, *(each.name for each in serve.params)}
