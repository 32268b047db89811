"""What belongs to a run is kept by run, and a step is whole or its batch raises."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import Client, ConflictError, GatewayError
from tests.gateway.test_trainer_client import OPTIONS, ask, play
from tests.operations.conftest import command  # noqa: F401
from tests.support.servers import wait_for
from tests.support.words import assistant, user
from tests.training.records import rewards


@pytest.fixture
def agent(serve):
    return serve()


@pytest.fixture
def first(agent):
    with Client(agent.url, run="first") as client:
        yield client


@pytest.fixture
def second(agent):
    with Client(agent.url, run="second") as client:
        yield client


def last_call(client, **opening):
    return client.calls(play(client, **opening))[-1]


def test_each_run_keeps_its_version_and_its_pause(agent, first, second):
    first.resume(40)
    second.resume(1)
    first.pause()
    second.pause()
    second.resume(2)
    held = ThreadPoolExecutor(1).submit(last_call, first)
    wait_for(lambda: first.status()[agent.url]["held"] == 1)
    assert last_call(second).weight_version == 2
    assert not held.done()
    first.resume(41)
    assert held.result().weight_version == 41
    assert last_call(second).weight_version == 2


def test_a_run_that_never_resumes_follows_the_trainer_and_no_run_steers_all(agent, first, second):
    first.resume(3)
    second.discard(from_step=0)
    first.pause()
    held = ThreadPoolExecutor(1).submit(last_call, second)
    wait_for(lambda: second.status()[agent.url]["held"] == 1)
    Client(agent.url).resume(4)
    assert held.result().weight_version == last_call(first).weight_version == 4


@pytest.mark.parametrize("use", [lambda it, url: it.set_upstreams(url), lambda it, _: play(it)])
def test_a_second_job_cannot_take_over_servers_that_are_in_use(
    agent, serve, first, second, fake, other_fake, use
):
    use(first, fake.url)
    with pytest.raises(ConflictError, match="in use by run 'first'"):
        second.set_upstreams(other_fake.url)
    assert last_call(first).upstream == fake.url
    with pytest.raises(ConflictError):
        Client(serve.restart(agent).url, run="second").set_upstreams(other_fake.url)


def test_once_its_servers_are_gone_a_run_is_displaced_and_never_served_by_anothers(
    first, second, fake, other_fake
):
    first.set_upstreams(fake.url)
    name = first.open(step=1)
    fake.configure(down=True)
    second.set_upstreams(other_fake.url)
    assert ask(first.base_url(name)).status_code == 502
    for act in (first.open, first.resume):
        with pytest.raises(ConflictError, match="Another job has replaced the servers"):
            act()
    assert other_fake.state["calls"] == 0
    assert last_call(second).upstream == other_fake.url


def test_named_servers_outlive_a_restart_with_the_same_flags(agent, serve, first, three_fakes):
    _, named, flagged = three_fakes
    first.set_upstreams(named.url)
    agent = serve.restart(agent)
    assert last_call(Client(agent.url, run="first")).upstream == named.url
    agent = serve.restart(agent, upstream=flagged.url)
    assert last_call(Client(agent.url, run="first")).upstream == flagged.url


def test_until_the_first_resume_each_step_has_a_salt_of_its_own(agent, serve, first):
    def salt(client, **opening):
        return last_call(client, **opening).cache_salt

    salts = [salt(first, step=1), salt(first, step=1, mode="val"), salt(first, step=2)]
    assert len(set(salts) - {None}) == 3
    assert salt(Client(serve().url, run="first"), step=1) == salts[0], "as on other gateways"
    first.resume(2)
    assert salt(first, step=3) == salt(first, step=4) not in salts


def test_rollouts_that_are_not_opened_get_a_new_salt_after_each_batch(agent):
    for step in range(3):
        agent.chat(rollout=f"r{step}")
        agent.finish(f"r{step}", reward=1, step=step)
        Client(agent.url).batch(step, OPTIONS)
    assert len({call["cache_salt"] for call in agent.calls()}) == 3


def test_each_rollout_has_its_own_seed_which_follows_from_the_one_given(serve, first, fake):
    def seed(client, name, given):
        play(client, rollout_id=name, sampling={"seed": given})
        return fake.bodies[-1]["seed"]

    seeds = [seed(first, name, 7) for name in "abc"]
    assert len(set(seeds)) == 3
    assert seed(Client(serve().url), "a", 7) == seeds[0] != seed(Client(serve().url), "a", 8)


def test_a_seed_gives_real_rollouts_of_a_group_different_replies(vllm_url, serve):
    client = Client(serve(vllm_url).url)
    replies = set()
    for name in "abc":
        with client.rollout(name, sampling={"temperature": 1.5, "seed": 7}) as rollout:
            reply = ask(rollout.base_url, [user("Name some things.")], max_tokens=8)
        replies.add(tuple(reply.json()["choices"][0]["token_ids"]))
    assert len(replies) == 3


def test_an_unfinished_rollout_is_an_error_unless_the_number_is_stated_and_met(first):
    for _ in range(3):
        play(first)
    first.open(step=7)
    first.open(step=8)
    first.open(step=7, mode="val")
    for step in (7, None):
        with pytest.raises(GatewayError, match=r"^1 training rollouts.* have not finished"):
            first.batch(step, OPTIONS)
    for stated in ({"expected": 3}, {"at_least": 2}):
        assert len(first.batch(7, OPTIONS, **stated)) == 3
    for stated in ({"expected": 4}, {"at_least": 4}):
        with pytest.raises(GatewayError, match="3 of the 4"):
            first.batch(7, OPTIONS, **stated)
    with pytest.raises(GatewayError, match=r"3 training.* 2 were expected.*discard.*at_least"):
        first.batch(7, OPTIONS, expected=2)


def test_a_step_from_before_and_after_the_version_went_back_names_discard(first, second):
    first.resume(7)
    play(first, step=6)
    play(first, reward=5)
    play(second)
    first.resume(5)  # the trainer has restarted from a checkpoint
    first.resume(7)
    play(first)
    play(second)
    with pytest.raises(GatewayError, match=r"weight version went back.*discard"):
        first.batch(7, OPTIONS, at_least=1)
    assert (len(first.batch(6, OPTIONS)), len(second.batch(7, OPTIONS))) == (1, 2)
    first.discard(from_step=7)
    play(first)
    assert rewards(first.batch(7, OPTIONS)) == [1]


def test_the_command_holds_a_step_to_the_same_rules(agent, first, tmp_path, command):  # noqa: F811
    play(first)
    play(first, reward=None)
    first.open(step=7)
    widths = ["--max-prompt-tokens", 128, "--max-response-tokens", 128]
    line = ["batch", "--store", agent.gateway.settings.store, "--run", "first", "--step", 7]
    line += [*widths, "--out", tmp_path / "batch.npz"]
    assert "have not finished" in command(*line)[0]
    for reward, mean in {"lowest": 0.5, "none": 1.0, "-1": 0.0}.items():
        _, printed = command(*line, "--expected", 2, f"--failure-reward={reward}")
        assert f'"rollfit/reward/mean": {mean},' in printed


def two_turns(rollout):
    ask(rollout.base_url)
    ask(rollout.base_url, [user("Hi."), assistant("Yes."), user("Go on.")])


@pytest.mark.parametrize("turn_rewards", [[4], [4, 4, 4]])
def test_turn_rewards_of_the_wrong_length_fail_the_finish_which_keeps_its_reward(
    first, turn_rewards
):
    with (
        pytest.raises(ConfigError, match=f"{len(turn_rewards)} entries.* 2 calls"),
        first.rollout(step=1) as rollout,
    ):
        two_turns(rollout)
        rollout.reward, rollout.turn_rewards, rollout.scores = 1, turn_rewards, {"style": 2}
    (stored,) = first.rollouts(1)
    assert (stored.reward, stored.turn_rewards, stored.scores) == (1, [], {"style": 2})


def test_an_agent_that_died_keeps_the_rewards_of_its_first_turns(first):
    with first.rollout(step=1) as rollout:
        two_turns(rollout)
        rollout.turn_rewards.append(-4)
    batch = first.batch(1, dataclasses.replace(OPTIONS, failure_reward=-1))
    assert batch["token_level_scores"][0].sum() == -5
