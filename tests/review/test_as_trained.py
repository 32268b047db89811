"""`show`, `view` and `report` give the figures that the trainer had, under its own options."""

import dataclasses

import pytest

from rollfit.review.reading.steps import read_some, read_step
from rollfit.review.reading.stores import Stores
from rollfit.review.viewer.cache import StepCache
from rollfit.store.browser import StepKey
from rollfit.training import BatchOptions, Client, samples
from tests.gateway.test_trainer_client import ask, play
from tests.support import servers
from tests.support.words import user

pytestmark = pytest.mark.slow
OPTIONS = BatchOptions(max_prompt_tokens=128, max_response_tokens=128)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("trained") / "rollfit.db"


@pytest.fixture(scope="module")
def gateway(store):
    with servers.fake_vllm() as fake, servers.rollfit(fake.url, store) as server:
        yield server


@pytest.fixture
def client(gateway, request):
    with Client(gateway.url, run=request.node.name) as client:
        yield client


def read(store, client, step=7):
    key = StepKey(client.run, step)
    with Stores([store]) as stores:
        found = read_step(stores, key)
        for summary in found.summaries:  # as `show ROLLOUT` reads it
            group = stores.group_of(stores.find(summary.rollout_id)[0])
            assert read_some(stores, key, group).summary(summary.location) == summary
    return found


def with_a_title(client, reward, **opening):
    with client.rollout(step=7, **opening) as rollout:
        ask(rollout.base_url, [user("Fix the parser, please.")], fake={"tokens": 9})
        ask(rollout.base_url, [user("Title?")], max_tokens=2)
        rollout.reward = reward
    return rollout.id


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"failure_reward": -1, "normalize_std": False},
        {"failure_reward": None, "equal_rewards": "leave_out"},
        {"conversations": lambda it: it.kind == "main" or it.rollout.group_id == "a"},
        {"cut_replies": "penalize", "max_response_tokens": 8},
        {"penalty_limit": 4, "penalty_tokens": 4},
    ],
)
def test_a_step_has_the_figures_of_its_batch(client, store, changes):
    for group_id, rewards in {"a": [1, 1, None, None], "b": [-3, 2]}.items():
        for reward in rewards:
            with_a_title(client, reward, group_id=group_id)
    found = client.samples(7, dataclasses.replace(OPTIONS, **changes))
    step = read(store, client)
    figures = step.figures().train
    assert figures.reward == pytest.approx(found.metrics["rollfit/reward/mean"])
    assert figures.drop_rate == found.metrics["rollfit/drop_rate"]
    assert figures.ledger == found.ledger._replace(untrained=+found.ledger.untrained)
    summaries = {summary.rollout_id: summary for summary in step.summaries}
    for sample in found:
        summary = summaries[sample.rollout.rollout_id]
        assert (summary.reward, summary.advantage) == (sample.reward, sample.advantage)


def test_the_commands_say_so(client, store, command):
    names = [play(client, reward) for reward in (1, 1, None, None)]
    client.batch(7, dataclasses.replace(OPTIONS, failure_reward=-1))
    _, listing = command("show", "--store", store, "--run", client.run)
    assert (listing.count("-0.866"), listing.count("+0.866")) == (2, 2)
    assert "as trained   -1.0\n" in command("show", "--store", store, names[-1])[1]
    _, report = command("report", "--store", store)
    rewards_row = next(row for row in report.splitlines() if client.run in row)
    assert [float(cell) for cell in rewards_row.split()[4:7]] == [0, -1, 1]


def test_a_rollout_that_finished_after_its_batch_is_in_no_figure(client, store):
    play(client, 1)
    play(client, 0)
    late = client.open(group_id="task", step=7)
    client.batch(7, OPTIONS, at_least=2)
    client.finish(late, 100)
    step = read(store, client)
    assert (step.figures().train.rollouts, step.figures().train.reward) == (2, 0.5)
    assert [summary.reason for summary in step.summaries] == [None, None, "not_taken"]


def test_a_trainers_own_rows_advantages_and_step_are_kept(client, store):
    names = [with_a_title(client, reward, group_id="a") for reward in (1, 0)]
    found = samples(client.rollouts(7), OPTIONS)
    rows = [scored.rows[0] for scored in found.rollouts]
    client.record_step(9, found, rows, advantages={names[0]: 0.25})
    step = read(store, client, step=9)
    assert [summary.advantage for summary in step.summaries] == [0.25, None]
    assert step.figures().train.ledger.untrained == {"row_left_out": 4}


def test_a_running_viewer_follows_the_record_and_a_later_step_takes_its_options(client, store):
    def mean(step):
        cache.refresh()
        cache.step(StepKey(client.run, step), seconds=60)
        return cache.figures[client.run, step].train.reward

    for step in (7, 8):
        play(client, 1, step=step)
        play(client, None, step=step)
    with Stores([store]) as stores:
        cache = StepCache(stores)
        assert mean(7) == 0.5
        client.batch(7, dataclasses.replace(OPTIONS, failure_reward=-3))
        assert mean(7) == mean(8) == -1
