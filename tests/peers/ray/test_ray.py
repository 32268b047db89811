import dataclasses
import itertools
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
from openai import OpenAI, PermissionDeniedError

from rollfit.core.errors import ConfigError
from rollfit.training import BatchOptions, GatewayError, UntrainableError
from rollfit.training.ray import start_gateways
from rollfit.training.supervisor import Launch, Supervisor
from tests.support.processes import command_lines
from tests.support.servers import MODEL, fetch, free_port, wait_for
from tests.training.pages import run_block

pytestmark = pytest.mark.usefixtures("cluster")
KEY = "canary-8c1f0e"
CAPS = {"max_prompt_tokens": 128, "max_response_tokens": 4}
OPTIONS = BatchOptions(max_prompt_tokens=128, max_response_tokens=128)


def ask(base_url, *questions, system="Be brief."):
    """A conversation. Yields each reply."""
    messages = [{"role": "system", "content": system}]
    with OpenAI(base_url=base_url, api_key="unused", max_retries=30) as model:
        for question in questions:
            messages.append({"role": "user", "content": question})
            reply = model.chat.completions.create(model=MODEL, messages=messages)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            yield reply


def names_by_gateway(gateways, prefix, count):
    """For each gateway, `count` rollout ids that map to it."""
    names = [f"{prefix}-{index}" for index in range(200)]
    return [[n for n in names if gateways.gateway(n) == url][:count] for url in gateways.urls]


def pids(store):
    """Of the gateway on this test's own store."""
    return [pid for pid, line in command_lines().items() if f"\0--store={store}\0" in line]


def supervisor_pid(store):
    (pid,) = pids(store)
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.fixture(scope="module")
def gateways(cluster, upstream, tmp_path_factory):
    # Started with no vLLM, as when the trainer brings it up later.
    nowhere = f"http://127.0.0.1:{free_port()}"
    folder = tmp_path_factory.mktemp("stores")
    with start_gateways(nowhere, folder, admin_key=KEY, **CAPS) as gateways:
        gateways.set_upstreams(upstream)
        yield gateways
    assert not any(map(pids, gateways.stores.values()))


def test_the_page_runs(upstream, tmp_path):
    batches = []
    page = run_block(
        "deploy.md",
        upstream_url=upstream,
        store_dir=tmp_path,
        tasks=["Name a fruit.", "Name a colour."],
        play=lambda base_url, task: float(len(list(ask(base_url, task)))),
        train=batches.append,
    )
    assert [len(batch) for batch in batches] == [8, 8]
    assert len(page["gateways"].urls) == len(list(tmp_path.glob("*.db"))) == 2


@pytest.mark.parametrize(("step", "victim"), [(1, "gateway"), (2, "supervisor")])
def test_after_a_kill_mid_run_the_batch_holds_every_answered_call_once(gateways, step, victim):
    url, store = next(iter(gateways.stores.items()))
    pairs = zip(*names_by_gateway(gateways, victim, 16), strict=True)
    names = [name for pair in pairs for name in pair]
    answered, answered_there = [], itertools.count(1)

    def run_rollout(name):
        for reply in ask(gateways.base_url(name), f"I am {name}.", "Go on.", "And then?"):
            answered.append((name, reply))
            if gateways.gateway(name) == url and next(answered_there) == 20:  # of its 48
                os.kill(doomed, signal.SIGKILL)
                wait_for(lambda: before not in pids(store))  # or the run might end before it does
        gateways.finish(name, 1.0, group_id="all", step=step)

    (before,) = pids(store)
    doomed = before if victim == "gateway" else supervisor_pid(store)
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(run_rollout, names))
    (after,) = pids(store)
    assert after != before

    # A rollout whose last call came just before the kill looks like one that the outage ended.
    options = dataclasses.replace(OPTIONS, server_faults="keep")
    batch = gateways.batch(step, options, expected=len(names))
    trained = Counter()
    for name, ids, seen, mask in zip(
        *(batch[key] for key in ("rollout_id", "input_ids", "attention_mask", "response_mask")),
        strict=True,
    ):
        ends = [128 + index + 1 for index in mask.nonzero()[0]]
        trained.update((name, *ids[seen.argmax() : end]) for end in ends)
    sampled = Counter(
        (name, *reply.prompt_token_ids, *reply.choices[0].token_ids[: index + 1])
        for name, reply in answered
        for index in range(len(reply.choices[0].token_ids))
    )
    assert len(answered) == 3 * len(names)
    assert trained == sampled


def test_a_gateway_that_hangs_is_replaced(upstream, tmp_path):
    store, env = tmp_path / "hung.db", {"ROLLFIT_ADMIN_KEY": KEY}
    flags = [f"--upstream={upstream}"]
    launch = Launch("127.0.0.1", free_port(), store, flags, env, start_seconds=300, hang_seconds=5)
    supervisor = Supervisor(launch)
    try:
        supervisor.wait_until_up()
        (hung,) = pids(store)
        os.kill(hung, signal.SIGSTOP)
        wait_for(lambda: set(pids(store)) - {hung}, 120)
        assert hung not in pids(store)
    finally:
        supervisor.stop()


def test_all_are_paused_and_resumed(gateways):
    assert gateways.pause()
    assert [each["paused"] for each in gateways.status().values()] == [True, True]
    gateways.resume(weight_version=5)
    states = [(each["paused"], each["weight_version"]) for each in gateways.status().values()]
    assert states == [(False, 5), (False, 5)]


def test_the_drop_rate_and_the_timings_are_of_the_sum(gateways):
    bad, good = names_by_gateway(gateways, "sum", 3)

    def run_rollout(name):
        list(ask(gateways.base_url(name), "Hello.", system="word " * (300 if name in bad else 1)))
        gateways.finish(name, 0.0, group_id="all", step=3)

    for name in bad[:2] + good[:2]:
        run_rollout(name)
    metrics = gateways.batch(3, OPTIONS).metrics  # though one gateway dropped all of its own
    totals = [rollout.calls[0].timing.total for rollout in gateways.rollouts(3)]
    assert metrics["rollfit/drop_rate"] == 0.5
    assert metrics["rollfit/timing/total/mean"] == pytest.approx(sum(totals) / 4)
    run_rollout(bad[2])
    with pytest.raises(UntrainableError, match="3 of 5"):
        gateways.batch(3, OPTIONS)


def test_the_admin_key_guards_the_gateways_and_is_in_no_command_line_or_file(gateways, cluster):
    with pytest.raises(OSError, match=r"40[13]"):
        fetch(f"{gateways.urls[0]}/rollfit/status")
    stores = list(gateways.stores.values())
    lines = command_lines()
    for pid in (pid for store in stores for pid in (*pids(store), supervisor_pid(store))):
        assert KEY not in lines[pid] + Path(f"/proc/{pid}/environ").read_text(errors="replace")
    files = [path for root in (cluster, stores[0].parent) for path in root.rglob("*")]
    assert any(path.name.startswith("raylet") for path in files)
    assert not [path for path in files if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_node_off_loopback_serves_only_opened_rollouts_from_its_own_folder(
    upstream, cluster, monkeypatch
):
    monkeypatch.setattr("rollfit.training.ray.is_loopback", lambda host: False)
    with start_gateways(upstream, run="exp", nodes=[ray.nodes()[0]["NodeID"]]) as gateways:
        with pytest.raises(PermissionDeniedError):
            list(ask(gateways.base_url("stranger"), "Hello."))
        with gateways.rollout() as rollout:
            assert list(ask(rollout.base_url, "Hello."))
        (store,) = gateways.stores.values()
    assert store.parents[1] == cluster / f"rollfit-{os.getuid()}"  # by the node's own TMPDIR


def test_a_gateway_that_cannot_start_says_why_and_leaves_nothing_running(upstream, tmp_path):
    with pytest.raises(GatewayError, match="No such option '--max-promt-tokens'"):
        start_gateways(upstream, tmp_path, max_promt_tokens=5)
    logs = list(tmp_path.glob("*.log"))
    assert logs
    assert not any(pids(log.with_suffix(".db")) for log in logs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"nodes": ["lost"]}, "live nodes"), ({"store": "a.db"}, "Leave out store")],
)
def test_bad_arguments_are_refused(upstream, tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        start_gateways(upstream, tmp_path, **arguments)


def test_the_gateways_listen_on_the_host_that_is_given(upstream, tmp_path):
    with start_gateways(upstream, tmp_path, host="127.0.0.2") as gateways:
        assert [url.rpartition(":")[0] for url in gateways.status()] == ["http://127.0.0.2"] * 2


def test_the_cluster_is_two_nodes_on_loopback():
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
