"""The client and the commands, on what a running gateway recorded."""

import asyncio
import json
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from openai import OpenAI

from rollfit.cli import main
from rollfit.training import AsyncClient, BatchOptions, Call, Client, ConflictError
from tests.support import servers
from tests.support.servers import MODEL, fetch
from tests.training.pages import blocks, run_block
from tests.training.records import advantages, metric, rows

pytestmark = pytest.mark.slow
OPTIONS = BatchOptions(max_prompt_tokens=128, max_response_tokens=128)
WIDTHS = "--max-prompt-tokens 128 --max-response-tokens 128"
OVERFLOW = "word " * 300


def ask(base_url, system="Be brief.", **more):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello."}]
    with OpenAI(base_url=base_url, api_key="unused", max_retries=0) as model:
        return model.chat.completions.create(model=MODEL, messages=messages, **more)


@pytest.fixture(scope="module")
def client(gateway):
    with Client(gateway.url) as client:
        yield client


@pytest.fixture(scope="module")
def run(client):
    """Step 3: rewards 1, 1, 1 and an overflow. Step 4: only overflows. And some loose ends."""
    for step, systems in {3: ["a", "b", "c", OVERFLOW], 4: [OVERFLOW] * 2}.items():
        for index, system in enumerate(systems):
            ask(client.base_url(name := f"run-{step}-{index}"), system)
            client.finish(name, float(system != OVERFLOW), group_id="task", step=step)
    ask(client.base_url("validation"), extra_headers={"X-Rollout-Mode": "val"})
    client.finish("validation", 9.0, group_id="task", step=3)
    client.finish("no calls", -2.0, step=5)
    ask(client.base_url("unfinished"))
    ask(f"{client.urls[0]}/v1")


@pytest.fixture
def command(run, store, tmp_path, monkeypatch, capsys):
    """Runs `rollfit ...` in an empty folder. Returns its exit code or message, and its output."""
    monkeypatch.chdir(tmp_path)

    def command(line):
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(line.replace("rollfit.db", str(store)))[1:])
        return ended.value.code, capsys.readouterr()

    return command


def test_the_page_runs(upstream, tmp_path):
    def play(base_url, task):
        ask(base_url, task, **({"extra_body": {"fake": {"status": 500}}} if not task else {}))
        return 1.0

    def grade(judge_url, answer):
        return float(bool(ask(judge_url).choices))

    async def play_async(base_url, task):
        return await asyncio.to_thread(ask, base_url, task) and 1.0

    tasks = {"fine": "Be brief.", "broken": ""}
    names = {"play": play, "solve": play, "grade": grade, "play_async": play_async}
    names |= {"tasks": tasks, "task": "Add.", "task_id": "sum", "held_out": ["a", "b"]}
    names |= {"step": 1, "restored_step": 1, "send_weights_to_vllm": lambda: None}
    with servers.rollfit(upstream, tmp_path / "page.db", "--max-response-tokens", 8) as gateway:
        page = run_block("training.md", gateway_url=gateway.url, **names)
        assert page["batch"]["group_id"].tolist() == ["fine"] * 4
        assert metric(page["batch"], "dropped/upstream_error") == 4
        for index in range(1, len(blocks("training.md"))):
            page = run_block("training.md", index, **page | names)
        assert page["numbers"]["rollfit/val/rollouts"] == 2
        assert page["client"].status()[gateway.url]["weight_version"] == 1
        assert page["client"].rollouts(1) == [], "the last block discards them"


def test_an_overflow_leaves_its_group_whole(run, client):
    batch = client.batch(3, OPTIONS)
    assert advantages(batch) == pytest.approx([0.5, 0.5, 0.5, 0], abs=1e-5)
    assert batch["is_drop_mask"].tolist() == [False, False, False, True]


@pytest.mark.parametrize("name", ["a/b c?d#e%2F", "..", "ü😀", "x/attempts/y/v1", "n" * 256])
def test_any_id_reaches_the_gateway_as_it_is(client, name):
    ask(client.base_url(name, name))
    assert client.finish(name, np.float32(0.5), attempt_id=name, step=np.int64(10)) == 1
    last = client.rollouts(10)[-1]
    assert (last.rollout_id, last.attempt_id, last.reward) == (name, name, 0.5)
    assert client.calls(name) == last.calls


def test_attempts_stay_apart_and_a_finish_cannot_be_changed(client):
    ask(client.base_url("retried", "1"), "first")
    reply = ask(client.base_url("retried", "2"), "second", n=2)
    with pytest.raises(ConflictError):
        client.finish("retried", 1.0, step=11)
    assert [client.finish("retried", 1.0, step=11, attempt_id="2") for _ in range(2)] == [1, 1]
    with pytest.raises(ConflictError):
        client.finish("retried", 0.0, step=11, attempt_id="2")
    sampled = [(reply.prompt_token_ids, choice.token_ids) for choice in reply.choices]
    assert [row[:2] for row in rows(client.batch(11, OPTIONS))] == sampled


def test_the_async_client_reads_each_rollout_once_by_cursor(gateway):
    async def read_all():
        async with AsyncClient(gateway.url) as client:
            _, cursor = await client.read()
            for names in ([f"many-{index}" for index in range(250)], [], ["last"]):
                await asyncio.gather(*(client.finish(name, 1.0, step=12) for name in names))
                found, cursor = await client.read(json.loads(json.dumps(cursor)))
                assert sorted(rollout.rollout_id for rollout in found) == sorted(names)

    asyncio.run(read_all())


def test_a_finish_rides_out_a_kill(gateway, client):
    ask(client.base_url("survivor"))
    gateway.stop(signal.SIGKILL)
    with ThreadPoolExecutor(1) as pool:
        finished = pool.submit(client.finish, "survivor", 1.0, step=13)
        gateway.start()
    assert finished.result() == 1


def test_the_pages_batch_command_writes_what_the_client_builds(command, client):
    code, output = command(blocks("training.md", "sh")[0].splitlines()[0])
    expected = client.batch(3, OPTIONS)
    assert code == 0
    assert json.loads(output.out).items() > expected.metrics.items()
    assert "have calls but no finish" in output.err
    with np.load("batch.npz", allow_pickle=False) as arrays:
        np.testing.assert_equal(dict(arrays), expected.arrays)


def test_batch_takes_its_options_and_a_store_named_twice_counts_once(command):
    flags = "--no-normalize-std --no-logprobs --ranks 3 --overflow-reward -1 --store rollfit.db"
    assert command(f"rollfit batch --store rollfit.db {WIDTHS} --step 3 --out b {flags}")[0] == 0
    with np.load("b") as arrays:
        assert arrays["advantages"].max(axis=1).tolist() == [0.25, 0] * 3
        assert "rollout_log_probs" not in arrays


def test_batch_takes_one_run_and_names_the_others(command, client):
    for run, reward in [("a", 1.0), ("b", 2.0), (None, 3.0)]:
        with Client(client.urls, run=run) as own, own.rollout(step=20) as rollout:
            ask(rollout.base_url)
            rollout.reward = reward
    line = f"rollfit batch --store rollfit.db {WIDTHS} --step 20 --out b.npz"
    for flag, reward in [("--run a", 1), ("", 3), ("--run typo", None)]:
        code, output = command(f"{line} {flag}")
        assert ("--run takes one of: 'a', 'b'" in output.err) == (flag != "--run a")
        if reward:
            metrics = json.loads(output.out)
            assert (metrics["rollfit/rollouts"], metrics["rollfit/reward/mean"]) == (1, reward)
        else:
            assert "No training rollout" in code


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step 4 --out b.npz", "prompt_too_long: 2 (raise --max-prompt-tokens"),
        ("--step 99 --out b.npz", "No training rollout has finished in step 99"),
        ("--step 3 --out b.npz --max-drop-rate 0.2", "1 of 4 rollouts were dropped"),
        ("--step 3 --out b.npz --max-prompt-tokens 2", "too_wide: 3"),
        ("--step 3 --out b.npz --max-prompt-tokens 0", "max_prompt_tokens must be"),
        ("--step 3 --out b.npz --store missing.db", "no store at missing.db"),
        ("--step 3 --out nowhere/b.npz", "Cannot write nowhere/b.npz"),
        ("--step 3 --out .", "Cannot write ."),
        ("--step 3 --out rollfit.db", "names the store"),
        ("--step 3 --out rollfit.db-wal", "names the store"),
    ],
)
def test_a_failed_batch_says_why_and_writes_nothing(command, tmp_path, flags, message):
    assert message in command(f"rollfit batch --store rollfit.db {WIDTHS} {flags}")[0]
    assert not list(tmp_path.iterdir())


def test_the_pages_export_command_loses_nothing(command, client, tmp_path):
    assert command(blocks("training.md", "sh")[0].splitlines()[1])[0] == 0
    lines = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    calls = [msgspec.convert(line, Call) for line in lines if line["type"] == "call"]
    recorded = fetch(f"{client.urls[0]}/rollfit/calls?limit=1000")["calls"]
    assert sorted(calls, key=repr) == sorted(msgspec.convert(recorded, list[Call]), key=repr)
    assert {None, "unfinished", "validation"} < {call.rollout_id for call in calls}
    assert [line for line in lines if line["type"] == "rollout" and not line["run"]] == [
        {**msgspec.to_builtins(each), "type": "rollout", "calls": [call.id for call in each.calls]}
        | {"lost_calls": 0}
        for each in client.rollouts()
    ]


def test_export_prints_one_step(command):
    _, output = command("rollfit export --store rollfit.db --step 4")
    lines = [json.loads(line) for line in output.out.splitlines()]
    assert [line["type"] for line in lines] == ["call", "rollout"] * 2
    assert "nothing to write" in command("rollfit export --store rollfit.db --step 99")[1].err
