"""A run whose agents each play one opened rollout a step, and which may go back to a checkpoint."""

import asyncio
import random

from rollfit.training import AsyncClient
from tests.support.chaos.agents import Agent

MOST_TURNS = 8
GROUP = 4


class Trainer:
    def __init__(self, world, run, agents, *, restarts):
        self.world, self.run, self.restarts = world, run, restarts
        self.next_steps = [0] * agents
        self.finished = {}  # by step and then rollout id: the calls that were answered
        self.has_crashed = False

    async def train(self):
        async with AsyncClient(self.world.gateway.url, run=self.run, retry_seconds=240) as client:
            while not self.world.is_over:
                numbers = range(len(self.next_steps))
                await asyncio.gather(*(self.play_on(client, number) for number in numbers))
                if self.has_crashed:
                    await self.go_back(client)

    async def go_back(self, client):
        """The rollouts that follow have the ids of those that are discarded."""
        checkpoint = max(0, min(self.next_steps) - 1)
        self.world.tally["rollouts discarded"] += await client.discard(from_step=checkpoint)
        self.finished = {step: each for step, each in self.finished.items() if step < checkpoint}
        self.next_steps = [checkpoint] * len(self.next_steps)
        self.has_crashed = False

    async def play_on(self, client, number):
        while not (self.world.is_over or self.has_crashed):
            step = self.next_steps[number]
            rollout_id = f"{self.run}-{step}-{number}"
            rng = random.Random(rollout_id)
            await client.open(rollout_id, step=step, group_id=str(number // GROUP))
            # A call that its client gave up on could still arrive after a discard.
            agent = Agent(self.world, rng, rollout_id, may_leave=not self.restarts)
            for _ in range(rng.randint(1, MOST_TURNS)):
                if self.has_crashed:
                    return
                await agent.take_turn()
            await client.finish(rollout_id, rng.random(), opened=True)
            self.finished.setdefault(step, {})[rollout_id] = agent.answered
            self.next_steps[number] += 1
            self.world.tally["rollouts finished"] += 1
