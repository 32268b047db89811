"""The faults, one after another, while the agents play. Nothing holds an agent but a pause."""

import asyncio
import signal
import time
from contextlib import ExitStack, asynccontextmanager

from tests.support import servers
from tests.support.chaos.agents import STUCK_SECONDS
from tests.support.clients import FLOOD, unread_request
from tests.support.words import user

LAST_KILL = 0.2  # of the run, so that the rest shows how one process's memory grows
LAST_FAULT = 0.8


async def wreak(world, rng, rounds):
    anytime = [restart_replica, hang_replica, update_weights, restart_trainer] * rounds
    anytime += [restart_every_replica, pause_for_long]
    kills = [kill_gateway] * rounds + [kill_gateway_in_a_long_pause]
    plan = [(rng.uniform(0.02, LAST_FAULT), act) for act in anytime]
    plan += [(rng.uniform(0.02, LAST_KILL), act) for act in kills]
    for share, act in sorted(plan, key=lambda planned: planned[0]):
        await world.reach(share)
        async with asyncio.timeout(STUCK_SECONDS + world.timeout):
            await act(world, rng)
            await world.more("answered", 50)  # so that the next fault finds agents in mid-play
        world.tally[act.__name__.replace("_", " ")] += 1
    world.has_havoc = False


async def post(url, **body):
    return await asyncio.to_thread(servers.fetch, url, body, timeout=STUCK_SECONDS)


async def restart_trainer(world, _):
    (trainer,) = [each for each in world.trainers if each.restarts]
    trainer.crash.set()
    await world.until(lambda: not trainer.crash.is_set())


async def restart_replica(world, rng):
    await _restart(world, rng.choice(world.replicas))


async def restart_every_replica(world, rng):
    """The gateway has no other to prefer, so they serve calls until the next update."""
    await asyncio.gather(*(_restart(world, replica) for replica in world.replicas))
    await world.more("answered", 100)
    await update_weights(world, rng)


async def hang_replica(world, rng):
    """It stays hung until calls have timed out on it, and others have been answered since."""
    replica, tally = rng.choice(world.replicas), world.tally
    async with _paused(world):  # or a replica that has restarted would get no call
        pass
    timeouts, calls = tally["status 504"], tally["calls"]
    await post(f"{replica.url}/fake/config", hang=True)
    # A replica that is still being avoided gets no call to time out on.
    await world.until(lambda: tally["status 504"] > timeouts or tally["calls"] > calls + 2000)
    await world.more("answered", 50)
    await post(f"{replica.url}/fake/config", hang=False)


async def kill_gateway(world, _):
    """It starts again once an agent has died of it. Others may yet get through by a retry."""
    dying = asyncio.create_task(world.more("connections lost", 1))
    await asyncio.to_thread(world.gateway.stop, signal.SIGKILL)
    await dying
    await asyncio.to_thread(world.gateway.start)


async def update_weights(world, _):
    """With readers that have stalled, which the pause must outlast."""
    with ExitStack() as readers:
        for _ in range(2):
            readers.enter_context(await asyncio.to_thread(_stalled_reader, world.gateway))
            world.tally["stalled readers"] += 1
        async with _paused(world):
            pass


async def pause_for_long(world, _):
    async with _paused(world):
        await asyncio.sleep(world.timeout + 1)


async def kill_gateway_in_a_long_pause(world, rng):
    async with _paused(world):
        await kill_gateway(world, rng)
        await asyncio.sleep(world.timeout + 1)


@asynccontextmanager
async def _paused(world):
    """A weight update of both runs, for which the replicas abort their replies."""
    for trainer in world.trainers:
        await trainer.client.pause(timeout=0)
    for replica in world.replicas:
        await post(f"{replica.url}/pause")
    for trainer in world.trainers:
        assert await trainer.client.pause(timeout=120)
    drained = time.time()
    for replica in world.replicas:
        await post(f"{replica.url}/fake/config", weights=len(world.updates) + 1)
        await post(f"{replica.url}/resume")
    yield
    world.updates.append((drained, time.time()))
    for trainer in world.trainers:
        await trainer.client.resume(len(world.updates))


async def _restart(world, replica):
    await asyncio.to_thread(replica.stop, signal.SIGKILL)
    world.restarts.append((replica.url, time.time()))
    await asyncio.to_thread(replica.start)


def _stalled_reader(gateway):
    body = {"messages": [user("Hi.")], "stream": True, "fake": FLOOD}
    client = unread_request(gateway.port, body)
    client.recv(1)
    return client
