"""The faults, one after another, while the agents play."""

import asyncio
import signal
from contextlib import ExitStack

from tests.support import servers
from tests.support.chaos.agents import STUCK_SECONDS
from tests.support.clients import FLOOD, unread_request
from tests.support.words import user

LAST_KILL = 0.2  # of the run, so that the rest shows how one process's memory grows
LAST_FAULT = 0.8


async def wreak(world, restarted, rng, rounds):
    async def restart_trainer(*_):
        restarted.has_crashed = True
        await world.until(lambda: not restarted.has_crashed)

    acts = [kill_replica, hang_replica, update_weights, restart_trainer]
    plan = [(rng.uniform(0.02, LAST_FAULT), act) for act in acts * rounds]
    plan += [(rng.uniform(0.02, LAST_KILL), kill_gateway) for _ in range(rounds)]
    for share, act in sorted(plan, key=lambda planned: planned[0]):
        await world.reach(share)
        async with asyncio.timeout(STUCK_SECONDS):
            await act(world, rng)
        world.tally[act.__name__.replace("_", " ")] += 1
    world.has_havoc = False


async def post(url, **body):
    return await asyncio.to_thread(servers.fetch, url, body, timeout=STUCK_SECONDS)


async def kill_replica(world, rng):
    replica = rng.choice(world.replicas)
    await asyncio.to_thread(replica.stop, signal.SIGKILL)
    # Hold the agents while it starts, or a short run would end before the next fault.
    await asyncio.sleep(0.5)
    world.is_running.clear()
    await asyncio.to_thread(replica.start)
    world.is_running.set()


async def hang_replica(world, rng):
    """It stays hung until calls have timed out on it, and others have been answered since."""
    replica, tally = rng.choice(world.replicas), world.tally
    timeouts, calls = tally["timeouts seen"], tally["calls"]
    await post(f"{replica.url}/fake/config", hang=True)
    # A replica that is still being avoided gets no call to time out on.
    await world.until(lambda: tally["timeouts seen"] > timeouts or tally["calls"] > calls + 2000)
    answered = len(world.answered)
    await world.until(lambda: len(world.answered) > answered + 200)
    await post(f"{replica.url}/fake/config", hang=False)


async def kill_gateway(world, _):
    world.is_running.clear()
    await asyncio.to_thread(world.gateway.stop, signal.SIGKILL)
    await asyncio.to_thread(world.gateway.start)
    world.is_running.set()


async def update_weights(world, _):
    """With replies aborted, and with readers that have stalled, which the pause must outlast."""
    control = f"{world.gateway.url}/rollfit"
    with ExitStack() as readers:
        for _ in range(2):
            readers.enter_context(await asyncio.to_thread(stalled_reader, world.gateway))
            world.tally["stalled readers"] += 1
        await post(f"{control}/pause", timeout=0)
        for replica in world.replicas:
            await post(f"{replica.url}/pause")
        assert (await post(f"{control}/pause", timeout=120))["drained"]
    for replica in world.replicas:
        await post(f"{replica.url}/resume")
    await post(f"{control}/resume", weight_version=world.tally["calls"])


def stalled_reader(gateway):
    body = {"messages": [user("Hi.")], "stream": True, "fake": FLOOD}
    client = unread_request(gateway.port, body)
    client.recv(1)
    return client
