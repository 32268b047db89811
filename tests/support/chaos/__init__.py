"""Agents under every fault at once, then an audit of the store against what they received."""

import asyncio
import random
import resource

import aiohttp

from tests.support import servers
from tests.support.chaos import audit, havoc
from tests.support.chaos.agents import World
from tests.support.chaos.trainers import Trainer

FLAGS = ["--token-in", "--timeout", 8, "--stall-timeout", 4]
READINGS = 10


def run(folder, calls, agents, seed, rounds):
    """Raises if a promise is broken; otherwise gives the counts of what happened."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    store = folder / "s.db"
    one, two = (servers.fake_vllm("--version", "0.32.0") for _ in range(2))
    with one, two, servers.rollfit(one.url, store, "--upstream", two.url, *FLAGS) as gateway:
        world, trainers = asyncio.run(_run(gateway, [one, two], calls, agents, seed, rounds))
        metrics = f"{gateway.url}/metrics"
        servers.wait_for(lambda: "\nrollfit_requests_in_flight 0.0" in servers.fetch(metrics))
        for trainer in trainers:
            audit.batches(world, trainer)
    assert "Traceback" not in gateway.log, gateway.log
    audit.records(world, store)
    return world.tally


async def _run(gateway, replicas, calls, agents, seed, rounds):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        world = World(gateway, replicas, session, calls)
        steady = Trainer(world, f"steady-{seed}", agents - agents // 4, restarts=False)
        restarted = Trainer(world, f"restarted-{seed}", agents // 4, restarts=True)
        async with asyncio.TaskGroup() as group:
            group.create_task(steady.train())
            group.create_task(restarted.train())
            group.create_task(_read_memory(world))
            await havoc.wreak(world, restarted, random.Random(seed), rounds)
    return world, [steady, restarted]


async def _read_memory(world):
    for reading in range(1, READINGS + 1):
        await world.reach(reading / READINGS)
        await world.is_running.wait()
        megabytes = servers.megabytes(world.gateway, "VmRSS")
        world.tally[f"MB at {100 * reading // READINGS:3}%"] = round(megabytes)
