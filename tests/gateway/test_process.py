"""`rollfit serve` as a process: signals, retention and load."""

import asyncio
import contextlib
import gc
import resource
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from rollfit.gateway.stages import Asked
from rollfit.store.reader import Reader
from rollfit.store.tables import Tables
from tests.support import servers
from tests.support.clients import CHAT, Agent
from tests.support.servers import wait_for
from tests.support.words import user, w

pytestmark = pytest.mark.slow


def stored(path):
    with Reader(path) as reader:
        return [call for _, call in reader.calls()]


def used_bytes(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return Tables(db).used_bytes()


@pytest.mark.parametrize("flags", [(), ("--token-in", "--lean-replies")], ids=["plain", "fast"])
def test_an_answered_call_survives_sigkill_and_so_does_what_a_retry_needs(fake, tmp_path, flags):
    fake.configure(middleware=bool(flags))
    with servers.rollfit(fake.url, tmp_path / "s.db", *flags) as server, Agent(server.url) as agent:
        agent.post("/rollfit/resume", json={"weight_version": 3})
        answered = [agent.chat(rollout="r", stream=stream) for stream in (True, False)]
        server.stop(signal.SIGKILL)
        ids = [response.headers["x-request-id"] for response in answered]
        assert [call.id for call in stored(tmp_path / "s.db")] == ids
        assert all(call.choices[0].logprobs for call in stored(tmp_path / "s.db"))
        server.start()
        agent.chat(rollout="r", stream=False, headers={"x-stainless-retry-count": "1"})
        retry = agent.calls()[-1]
        assert (retry["retry_of"], retry["weight_version"]) == (ids[1], 3)
        for said in ("Budget: window from the server", "Trainer profile: auto", "not protected"):
            assert said in server.log


def test_sigterm_drains_and_ends_what_is_held_or_overdue(fake, tmp_path):
    server = servers.rollfit(fake.url, tmp_path / "s.db", "--drain-timeout", 6)
    with server, Agent(server.url) as agent:
        pool = ThreadPoolExecutor(3)
        quick, overdue = (pool.submit(agent.chat, fake={"delay": delay}) for delay in (3, 600))
        wait_for(lambda: fake.state["calls"] == 2)
        agent.post("/rollfit/pause", json={"timeout": 0})
        held = pool.submit(agent.chat)
        wait_for(lambda: agent.metric("rollfit_requests_in_flight") + quick.done() == 3)
        server.process.terminate()
        assert [call.result().status_code for call in (quick, held, overdue)] == [200, 503, 503]
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
    reasons = [str(call.drop_reason) for call in stored(tmp_path / "s.db")]
    assert sorted(reasons) == ["None", "aborted", "aborted"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_freed_without_the_collector(serve, fake, stream):
    """The collector seldom runs, so a cycle would keep thousands of whole requests."""

    def requests():
        return sum(type(each) is Asked for each in gc.get_objects())

    agent = serve(fake.url)
    gc.collect()
    gc.disable()
    try:
        before = requests()
        for _ in range(5):
            agent.chat(rollout="r", stream=stream).raise_for_status()
        wait_for(lambda: requests() <= before, timeout=10)
    finally:
        gc.enable()


def test_the_store_keeps_to_its_limit(serve, fake, monkeypatch):
    monkeypatch.setattr("rollfit.store.retention.READ_WITHIN", 0)
    fake.configure(max_model_len=100_000)
    agent = serve(max_store_bytes=1 << 20)
    for number in range(60):
        ids = [(number + 7919 * n * n) % 49_000 for n in range(12_000)]
        agent.post(f"/rollouts/r{number}/v1/completions", json={"prompt": ids}).raise_for_status()
        if number:
            agent.post(f"/rollfit/rollouts/r{number}/finish")
    wait_for(lambda: used_bytes(agent.gateway.settings.store) <= 1 << 20)
    kept = [call["rollout_id"] for call in agent.calls()]
    assert kept == ["r0", *(f"r{n}" for n in range(61 - len(kept), 60))]
    assert agent.metric("rollfit_store_removed_calls_total", state="finished") == 60 - len(kept) > 0


def test_2000_calls_at_once_twice_from_a_soft_limit_of_1024(fake, tmp_path):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    server = servers.rollfit(fake.url, tmp_path / "s.db")
    server.command = ["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh", *server.command]

    async def bursts():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def call():  # upstream answers none until it holds them all
                body = {"messages": [user("Hi.")], "fake": {"gather": 2000}}
                async with session.post(server.url + CHAT, json=body) as response:
                    return response.status, "choices" in await response.json()

            first = await asyncio.gather(*(call() for _ in range(2000)))
            await asyncio.sleep(6)  # longer than upstream keeps an idle connection
            return first + await asyncio.gather(*(call() for _ in range(2000)))

    with server:
        assert asyncio.run(bursts()) == [(200, True)] * 4000
    assert (fake.state["peak"], fake.state["calls"]) == (2000, 4000)
    assert [call.outcome for call in stored(tmp_path / "s.db")] == ["passed"] * 4000


def test_1000_streams_at_once(fake, tmp_path):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    script = {"gather": 1000, "tokens": 8, "chunk_delay": 0.02}
    body = {"messages": [user("Hi.")], "stream": True, "fake": script}

    async def streams(url):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def stream():
                async with session.post(url + CHAT, json=body) as response:
                    text = await response.text()
                return response.status, '"error"' in text, text.endswith("data: [DONE]\n\n")

            return await asyncio.gather(*(stream() for _ in range(1000)))

    with servers.rollfit(fake.url, tmp_path / "s.db") as server:
        assert asyncio.run(streams(server.url)) == [(200, False, True)] * 1000
    assert (fake.state["peak"], fake.state["calls"]) == (1000, 1000)
    calls = stored(tmp_path / "s.db")
    found = [(call.outcome, list(call.notes), len(call.choices[0].token_ids)) for call in calls]
    assert found == [("passed", [], 8)] * 1000


def test_a_million_token_prompt_is_served_whole_or_cut(serve, fake):
    fake.configure(max_model_len=1 << 20)
    for agent, outcome in ((serve(), "passed"), (serve(max_model_len=4096), "truncated")):
        usage = agent.chat([user(w(1_000_000))]).json()["usage"]
        call = agent.call()
        assert call["outcome"] == outcome
        if outcome == "passed":
            assert (call["prompt_tokens_original"], call["notes"]) == (1_000_030, [])
        else:
            assert 8 * 4096 < call["prompt_tokens_original"] < 1_000_030
            assert "count_is_lower_bound" in call["notes"]
        assert len(call["prompt_token_ids"]) == usage["prompt_tokens"]
