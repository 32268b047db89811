"""Agents under every fault at once, then an audit of the store and the samples."""

import asyncio
import random
import resource

from tests.support import servers
from tests.support.chaos import audit, havoc
from tests.support.chaos.agents import World
from tests.support.chaos.trainers import Trainer

READINGS = 10


def run(folder, calls, agents, seed, rounds, timeout):
    """Raises if a promise is broken; otherwise gives the counts of what happened.

    `timeout` is a play's. The gateway's own are so short that a call's three tries fit into it.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    store = folder / "s.db"
    flags = ["--token-in", "--lean-replies"]
    flags += ["--timeout", timeout / 6, "--stall-timeout", timeout / 12]
    one, two = (servers.fake_vllm("--version", "0.32.0", "--middleware") for _ in range(2))
    with one, two, servers.rollfit(one.url, store, "--upstream", two.url, *flags) as gateway:
        world = World(gateway, [one, two], calls, timeout)
        asyncio.run(_run(world, agents, seed, rounds))
        metrics = f"{gateway.url}/metrics"
        servers.wait_for(lambda: "\nrollfit_requests_in_flight 0.0" in servers.fetch(metrics))
        audit.blame(world)
        for trainer in world.trainers:
            audit.steps(world, trainer)
    assert "Traceback" not in gateway.log, gateway.log
    audit.records(world, store)
    return world.tally


async def _run(world, agents, seed, rounds):
    world.trainers += [
        Trainer(world, f"steady-{seed}", agents - agents // 4, restarts=False),
        Trainer(world, f"restarted-{seed}", agents // 4, restarts=True),
    ]
    async with asyncio.TaskGroup() as group:
        for trainer in world.trainers:
            await trainer.client.resume(0)
            group.create_task(trainer.train())
        group.create_task(_read_memory(world))
        await havoc.wreak(world, random.Random(seed), rounds)


async def _read_memory(world):
    for reading in range(1, READINGS + 1):
        await world.reach(reading / READINGS)
        await world.until(lambda: world.gateway.process and world.gateway.process.poll() is None)
        megabytes = servers.megabytes(world.gateway, "VmRSS")
        world.tally[f"MB at {100 * reading // READINGS:3}%"] = round(megabytes)
