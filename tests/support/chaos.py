"""Agents under every fault at once, then an audit of the store against what they received.

scripts/python -m tests.support.chaos [--calls 20000] [--agents 500] [--seed 0]
"""

import argparse
import asyncio
import json
import random
import resource
import signal
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp

from rollfit.store.reader import Reader
from tests.support import servers
from tests.support.clients import CHAT
from tests.support.words import assistant, user, w

STUCK_SECONDS = 240
TURNS = 8
FAULTS = [{"break_after": 0}, {"break_after": 2}, {"status": 500}, {"finish_reason": "abort"}]


class Chaos:
    def __init__(self, gateway, replicas, session):
        self.gateway, self.replicas, self.session = gateway, replicas, session
        self.answered = {}  # by call id: the prompt ids and reply ids that the agent got
        self.failed = set()  # ids of calls that were answered with an error
        self.tally = Counter()
        self.gateway_up = asyncio.Event()
        self.gateway_up.set()

    async def agent(self, rng, name, calls):
        for number in range(calls):
            if number % TURNS == 0:
                rollout, messages = f"{name}-{number}", [user(f"Task {rng.randrange(9)}")]
            ids = [rng.randrange(100, 9000) for _ in range(rng.randint(3, 9))]
            script = {"token_ids": ids, "delay": rng.random() / 4, "chunk_delay": 0.005}
            script |= rng.choice(FAULTS) if rng.random() < 0.06 else {}
            body = {"messages": messages, "stream": rng.random() < 0.5, "fake": script}
            patience = rng.random() / 4 if rng.random() < 0.03 else None
            async with asyncio.timeout(STUCK_SECONDS):
                await self.call(rollout, body, patience)
            self.tally["calls"] += 1
            messages = [*messages, assistant(w(5)), user(w(rng.choice([10, 30, 60])))]

    async def call(self, rollout, body, patience):
        """As an SDK does it: two retries, each marked."""
        for retry in range(3):
            await self.gateway_up.wait()
            try:
                async with asyncio.timeout(patience):
                    if await self.send(rollout, body, retry):
                        return
            except TimeoutError:
                self.tally["clients left"] += 1
                return
            except aiohttp.ClientError:
                self.tally["connections lost"] += 1

    async def send(self, rollout, body, retry):
        url = f"{self.gateway.url}/rollouts/{rollout}{CHAT}"
        headers = {"x-stainless-retry-count": str(retry)}
        async with self.session.post(url, json=body, headers=headers) as response:
            call, text = response.headers["x-request-id"], await response.text()
        chunks = [text]
        if response.content_type == "text/event-stream":
            *chunks, done = [line[6:] for line in text.split("\n") if line]
            assert done == "[DONE]"
        chunks = [json.loads(chunk) for chunk in chunks]
        if "error" in chunks[-1]:
            assert response.status in (200, 500, 502, 503), text
            self.failed.add(call)
            return False
        ids = [i for chunk in chunks for i in chunk["choices"][0].get("token_ids", ())]
        assert ids == body["fake"]["token_ids"]
        self.answered[call] = (chunks[0]["prompt_token_ids"], ids)
        return True

    async def havoc(self, rng, calls, rounds):
        acts = [self.kill_replica, self.update_weights, self.kill_gateway] * rounds
        rng.shuffle(acts)
        for number, act in enumerate(acts, 1):
            while self.tally["calls"] < 0.8 * calls * number / len(acts):
                await asyncio.sleep(0.02)
            await act(rng)
            self.tally[act.__name__.replace("_", " ")] += 1

    async def kill_replica(self, rng):
        replica = rng.choice(self.replicas)
        await asyncio.to_thread(replica.stop, signal.SIGKILL)
        # Hold the agents while it starts, or a short run would end before the next fault.
        await asyncio.sleep(0.5)
        self.gateway_up.clear()
        await asyncio.to_thread(replica.start)
        self.gateway_up.set()

    async def kill_gateway(self, _):
        self.gateway_up.clear()
        await asyncio.to_thread(self.gateway.stop, signal.SIGKILL)
        await asyncio.to_thread(self.gateway.start)
        self.gateway_up.set()

    async def update_weights(self, _):
        async def post(url, **body):
            return await asyncio.to_thread(servers.fetch, url, body)

        await post(f"{self.gateway.url}/rollfit/pause", timeout=0)
        for replica in self.replicas:
            await post(f"{replica.url}/pause")
        assert (await post(f"{self.gateway.url}/rollfit/pause", timeout=50))["drained"]
        for replica in self.replicas:
            await post(f"{replica.url}/resume")
        await post(f"{self.gateway.url}/rollfit/resume", weight_version=self.tally["calls"])

    def audit(self, store):
        with Reader(store) as reader:
            calls = [call for _, call in reader.calls()]
        records = {call.id: call for call in calls}
        assert len(records) == len(calls), "a call has two records"
        for call, (prompt, reply) in self.answered.items():
            record = records[call]
            assert not record.is_drop
            assert (record.prompt_token_ids, record.choices[0].token_ids) == (prompt, reply)
        assert all(records[call].is_drop for call in self.failed)
        superseded = {call.retry_of for call in calls}
        assert not superseded & self.answered.keys(), "an answered call was superseded"
        unseen = {c.id for c in calls if not c.is_drop} - self.answered.keys() - superseded
        assert len(unseen) <= self.tally["clients left"], "a lost reply was kept beside its retry"
        self.tally.update(call.drop_reason or call.outcome for call in calls)
        self.tally.update(answered=len(self.answered), records=len(calls))


async def _run(gateway, replicas, calls, agents, seed, rounds):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        chaos = Chaos(gateway, replicas, session)
        async with asyncio.TaskGroup() as group:
            group.create_task(chaos.havoc(random.Random(seed), calls, rounds))
            for name in range(agents):
                group.create_task(
                    chaos.agent(random.Random(f"{seed} {name}"), name, calls // agents)
                )
    return chaos


def run(folder, calls, agents, seed, rounds):
    """Raises if a promise is broken; otherwise gives the counts of what happened."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with servers.fake_vllm() as one, servers.fake_vllm() as two:
        with servers.rollfit(one.url, folder / "s.db", "--upstream", two.url) as gateway:
            chaos = asyncio.run(_run(gateway, [one, two], calls, agents, seed, rounds))
            metrics = f"{gateway.url}/metrics"
            servers.wait_for(lambda: "\nrollfit_requests_in_flight 0.0" in servers.fetch(metrics))
        assert "Traceback" not in gateway.log, gateway.log
    chaos.audit(folder / "s.db")
    return chaos.tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for option, default in {"calls": 20_000, "agents": 500, "seed": 0, "rounds": 4}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(run(Path(scratch), **vars(parser.parse_args())), indent=1, sort_keys=True))
