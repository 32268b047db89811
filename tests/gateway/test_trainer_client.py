"""From the trainer's client, through a gateway, to the values in the batch."""

import asyncio
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from rollfit.core.errors import ConfigError
from rollfit.training import AsyncClient, BatchOptions, Client, ConflictError, GatewayError
from tests.support.clients import padded
from tests.support.servers import MODEL, wait_for
from tests.support.words import assistant, user
from tests.training.records import advantages, metric, rewards, rows

OPTIONS = BatchOptions(max_prompt_tokens=128, max_response_tokens=128)
_http = httpx.Client(verify=False, timeout=60)


def ask(base_url, messages=None, headers=None, **fields):
    body = {"model": MODEL, "messages": messages or [user("Hi.")], **fields}
    return _http.post(f"{base_url}/chat/completions", json=body, headers=headers)


def play(client, reward=1.0, step=7, **opening):
    with client.rollout(group_id="task", step=step, **opening) as rollout:
        ask(rollout.base_url).raise_for_status()
        rollout.reward = reward
    return rollout.id


def sampled(response):
    return response.json()["choices"][0]["token_ids"]


def trained(batch):
    return batch["responses"][batch["response_mask"] == 1].tolist()


@pytest.fixture
def agent(serve):
    return serve()


@pytest.fixture
def client(agent):
    with Client(agent.url, run="exp") as client:
        yield client


@pytest.mark.parametrize("header", [{"X-Rollout-Mode": "val"}, {"X-Attempt-Id": "2"}])
def test_a_loser_cannot_leave_its_group(client, header):
    for _ in range(3):
        play(client)
    with client.rollout(group_id="task", step=7) as loser:
        assert ask(loser.base_url, headers=header).status_code == 400
        loser.reward = 0
    batch = client.batch(7, OPTIONS, expected=4)
    assert advantages(batch)[:3] == pytest.approx([0.5] * 3, abs=1e-5)
    assert (batch["rollout_id"][3], rewards(batch)) == (loser.id, [1, 1, 1, 0])


def test_a_reply_that_a_later_call_builds_on_is_never_superseded(client):
    with client.rollout(step=7) as rollout:
        first = ask(rollout.base_url, fake={"text": "One."})
        history = [user("Hi."), assistant("One."), user("Go on.")]
        second = ask(rollout.base_url, history, fake={"text": "Two."})
        ask(rollout.base_url, headers={"x-stainless-retry-count": "1"}, fake={"text": "One."})
        rollout.reward = 1
    _, response, mask = max(rows(client.batch(7, OPTIONS)), key=lambda row: len(row[1]))
    with_loss = [token for token, has_loss in zip(response, mask, strict=True) if has_loss]
    assert with_loss == sampled(first) + sampled(second)


def test_a_restarted_trainer_is_stopped_until_it_discards(client):
    kept = play(client, step=6)
    for _ in range(3 + 4):
        play(client, 0)
    with pytest.raises(GatewayError, match=r"7 training .* step 7, and 4 .*discard\(from_step"):
        client.batch(7, OPTIONS, expected=4)
    client.open(step=7)
    assert client.discard(from_step=7) == 8
    again = [play(client) for _ in range(4)]
    assert client.batch(7, OPTIONS, expected=4)["rollout_id"].tolist() == again
    assert client.batch(6, OPTIONS, expected=1)["rollout_id"].tolist() == [kept]


@pytest.mark.parametrize("finished", [False, True])
def test_an_id_is_free_again_only_after_a_discard(client, finished):
    ask(client.base_url(client.open("r", step=7)), fake={"text": "Dead and gone."})
    if finished:
        client.finish("r", 1.0)
    with pytest.raises(ConflictError, match="discard"), client.rollout("r", step=7):
        pytest.fail("the block must not run")
    assert len(client.rollouts()) == finished
    client.discard(from_step=7)
    with client.rollout(rollout_id="r", step=7) as rollout:
        new = ask(rollout.base_url, fake={"text": "New."})
        rollout.reward = 1.0
    assert trained(client.batch(7, OPTIONS, expected=1)) == sampled(new)


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("dies", [False, True])
def test_validation_counts_in_no_training_check(agent, client, opened, dies):
    names = [play(client, 0), "unopened"]
    for mode in ("val", "train"):
        ask(client.base_url("unopened", mode=mode))
    client.finish("unopened", 1, group_id="task", step=7)
    for name, reward in {"a": 0.0, "b": 0.5, "c": 1.0}.items():
        if opened:
            client.open(name, group_id="task", step=7, mode="val")
        if not dies:
            ask(client.base_url(name, mode="train" if opened else "val")).raise_for_status()
            ask(client.base_url(name, mode="judge")).raise_for_status()
        stated = "val" if dies and not opened else None
        client.finish(name, reward, group_id="task", step=7, mode=stated, scores={"f1": reward / 2})
    for read in (
        lambda n: client.batch(7, OPTIONS, expected=n),
        lambda n: client.rollouts(7, expected=n),
    ):
        with pytest.raises(GatewayError, match="2 of the 5"):
            read(5)
    batch = client.batch(7, OPTIONS, expected=2)
    assert (batch["rollout_id"].tolist(), metric(batch, "drop_rate")) == (names, 0)
    numbers = {name.removeprefix("rollfit/val/"): n for name, n in client.validation(7).items()}
    assert (numbers["rollouts"], numbers["dropped"], numbers["reward/mean"]) == (3, 3 * dies, 0.5)
    assert [value for name, value in numbers.items() if "f1" in name] == [0.25]
    assert [each["rollout_id"] for each in agent.rollouts(run="exp", mode="val")] == list("abc")
    assert client.validation(8)["rollfit/val/rollouts"] == 0


def test_a_block_that_outlives_its_discard_reaches_no_batch(client):
    with pytest.raises(ConflictError, match="discarded"), client.rollout(step=7) as rollout:
        client.discard(from_step=7)
        rollout.reward = 1
    assert client.rollouts() == []


def test_a_judge_is_neither_cut_nor_trained_on(serve):
    client = Client(serve(max_prompt_tokens=144, max_model_len=224).url)
    with client.rollout(step=7) as rollout:
        reply = ask(rollout.base_url, fake={"text": "The answer."})
        verdict = ask(rollout.judge_url, padded(212), fake={"text": "Good."})
        assert verdict.json()["usage"]["prompt_tokens"] == 212
        assert ask(rollout.judge_url, padded(300)).status_code == 400
        rollout.reward = 1
    batch = client.batch(7, OPTIONS, expected=1)
    assert (trained(batch), metric(batch, "drop_rate")) == (sampled(reply), 0)
    assert [call.mode for call in client.calls(rollout.id)] == ["train", "judge", "judge"]


def test_a_reward_that_no_batch_can_hold_can_be_corrected(agent, client):
    ask(client.base_url(client.open("r", step=7)))
    assert agent.finish("r", reward=1e39).status_code == 400
    client.finish("r", 2.0)
    assert rewards(client.batch(7, OPTIONS)) == [2]


def test_sampling_is_pinned_if_asked_and_always_recorded(client, fake):
    for pin in (None, {"temperature": np.float32(0.5)}):
        with client.rollout(step=7, sampling=pin) as rollout:
            ask(rollout.base_url, temperature=0)
            ask(rollout.base_url)
    recorded = [call.sampling for rollout in client.rollouts(7) for call in rollout.calls]
    for sampling in (recorded, fake.bodies):
        assert [each.get("temperature") for each in sampling] == [0, None, 0.5, 0.5]


def test_all_gateways_have_one_salt_and_new_weights_a_new_one(serve, fake):
    urls = [serve().url, serve().url]
    client = Client(urls)

    def salt():
        for url in urls:
            ask(f"{url}/v1")
        (shared,) = {body["cache_salt"] for body in fake.bodies[-2:]}
        return shared

    client.resume(1)
    salts = [salt()]
    client.resume(1)
    assert salt() == salts[0], "a repeat keeps the cache"
    # In the last two, one gateway sees a change and the other sees none.
    for before in (client.pause, Client(urls[0]).pause, lambda: Client(urls[1]).resume(2)):
        before()
        client.resume(1)
        salts.append(salt())
    client.discard(from_step=0)
    assert len({*salts, salt()}) == 5
    assert [status["weight_version"] for status in client.status().values()] == [1, 1]


def test_a_call_that_outlives_an_update_has_both_versions(client, fake):
    client.resume(1)
    with client.rollout(step=7) as rollout, ThreadPoolExecutor(1) as pool:
        pool.submit(ask, rollout.base_url, fake={"gather": 2})
        wait_for(lambda: fake.state["running"])
        client.resume(2)
        ask(f"{client.urls[0]}/v1", fake={"gather": 2})
        rollout.reward = 1
    (call,) = client.calls(rollout.id, ids=False)
    assert (call.weight_version, call.weight_version_at_end) == (1, 2)
    assert (call.notes, call.prompt_token_ids) == (["spans_update"], None)


def test_runs_share_gateways_without_meeting(serve):
    urls = [serve(require_open=True).url for _ in range(2)]
    clients = [pickle.loads(pickle.dumps(Client(urls, run=run))) for run in ("a", "b&c", None)]
    played = [[play(client) for _ in range(4)] for client in clients]
    assert clients[0].discard(from_step=0) == 4
    assert clients[0].rollouts() == []
    for client, names in zip(clients[1:], played[1:], strict=True):
        assert client.batch(7, OPTIONS, expected=4)["rollout_id"].tolist() == names


def test_all_that_a_block_sets_is_finished_even_by_an_exception(client):
    opening = {"group_id": 3, "step": np.int64(7), "model": MODEL, "metadata": {"task": 1}}
    with pytest.raises(KeyboardInterrupt), client.rollout(**opening) as rollout:
        for text in ("Hi.", "Hello."):
            ask(rollout.base_url, [user(text)])
        rollout.reward = np.float32(0.5)
        rollout.scores["format"] = np.float64(1)
        rollout.turn_rewards = np.array([0.25, 0])
        rollout.metadata["seen"] = np.arange(2)
        raise KeyboardInterrupt
    (found,) = client.rollouts(7)
    assert (found.rollout_id, found.group_id, found.model) == (rollout.id, "3", MODEL)
    assert (found.reward, found.scores, found.turn_rewards) == (0.5, {"format": 1}, [0.25, 0])
    assert (found.metadata, opening["metadata"]) == ({"task": 1, "seen": [0, 1]}, {"task": 1})


def test_a_bad_value_is_an_error_and_its_rollout_is_finished_all_the_same(client):
    for field, value, error, reward in [
        ("reward", math.nan, ConfigError, None),
        ("reward", "high", ConfigError, None),
        ("scores", {"format": math.inf}, ConfigError, -1),
        ("scores", {"n" * 65: 1}, GatewayError, -1),
        ("turn_rewards", {0: 1.0}, ConfigError, -1),
        ("metadata", {"file": object()}, ConfigError, -1),
        ("metadata", {"log": "x" * 70_000}, GatewayError, -1),
    ]:
        message = f"{field.removesuffix('s')}.* was finished with"
        with pytest.raises(error, match=message), client.rollout() as rollout:
            rollout.reward = -1
            setattr(rollout, field, value)
        last = client.rollouts()[-1]
        assert (last.rollout_id, last.reward) == (rollout.id, reward)


def test_a_finish_that_fails_does_not_hide_the_agents_exception(agent, caplog):
    client = Client(agent.url, retry_seconds=0)
    with pytest.raises(ZeroDivisionError) as raised, client.rollout("r"):
        agent.stop_gateway()
        raise ZeroDivisionError
    assert "did not answer" in raised.value.__notes__[0]
    assert "While finishing rollout 'r'" in caplog.text


def test_an_async_block_finishes_however_it_is_left(agent):
    async def episode(client, name, end):
        async with client.rollout(name, step=7) as rollout:
            rollout.reward = 1
            await end(rollout)

    async def crash(_):
        raise ZeroDivisionError

    async def spoil(rollout):
        rollout.reward = math.nan

    async def be_cancelled(_):
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    async def main():
        async with AsyncClient(agent.url, run="exp") as client:
            await episode(client, "fine", lambda each: asyncio.to_thread(ask, each.base_url))
            ends = {
                crash: ZeroDivisionError,
                spoil: ConfigError,
                be_cancelled: asyncio.CancelledError,
            }
            for end, error in ends.items():
                with pytest.raises(error):
                    await asyncio.create_task(episode(client, end.__name__, end))
            with pytest.raises(ConflictError):
                await episode(client, "fine", crash)
            return await client.rollouts(7, expected=4)

    found = {each.rollout_id: (each.run, each.reward) for each in asyncio.run(main())}
    expected = {"fine": 1, "crash": 1, "spoil": None, "be_cancelled": 1}
    assert found == {name: ("exp", reward) for name, reward in expected.items()}


@pytest.mark.parametrize("during", ["open", "finish"])
@pytest.mark.parametrize("cancellations", [1, 5])
def test_no_cancellation_leaves_a_rollout_unfinished(agent, monkeypatch, during, cancellations):
    began, may_go_on = threading.Event(), threading.Event()
    method = getattr(Client, during)

    def held(*arguments, **keywords):
        began.set()
        may_go_on.wait()
        return method(*arguments, **keywords)

    async def episode(client):
        async with client.rollout("r"):
            pass

    async def main():
        async with AsyncClient(agent.url) as client:
            task = asyncio.create_task(episode(client))
            await asyncio.to_thread(began.wait)
            for _ in range(cancellations):
                task.cancel()
                await asyncio.sleep(0.001)
            threading.Timer(0.05, may_go_on.set).start()
            await asyncio.wait([task])
            assert task.cancelled()
            assert cancellations > 1 or agent.rollouts(), "one cancellation waits for the finish"

    monkeypatch.setattr(Client, during, held)
    asyncio.run(main())
    assert [rollout["rollout_id"] for rollout in agent.rollouts()] == ["r"]
