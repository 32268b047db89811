"""A run whose groups play through the plug-ins' player, and which may go back to a checkpoint."""

import asyncio
import random
from collections import Counter
from typing import NamedTuple

from rollfit.training import Client
from rollfit.training.plugin import Job, Player, PluginOptions
from rollfit.training.samples.scoring import tries_of
from tests.support.chaos.agents import Agent
from tests.support.servers import MODEL

GROUP = 4


class Finished(NamedTuple):
    """What a rollout's agent received, and what the trainer got of it."""

    answered: set[str]  # call ids
    error: str | None
    traceback: str  # its end
    reward: float | None
    reason: str | None
    with_loss: set[str]  # call ids
    tokens: Counter[str]  # "sampled", "trained", and some kinds of trained ones
    untrained: Counter[str]


class Trainer:
    """Each group goes on to its next step by itself, so that calls never cease."""

    def __init__(self, world, run, agents, *, restarts):
        self.world, self.run, self.restarts = world, run, restarts
        self.next_steps = [0] * (agents // GROUP)
        self.finished = {}  # by step and then rollout id
        self.crash = asyncio.Event()
        self._agents = {}  # by rollout id, while their group plays
        self._tries = Counter()  # by a task's seed
        given = {"failure_reward": 0, "timeout": world.timeout, "concurrency": agents}
        options = PluginOptions.load({"play": self.play, **given})
        job = Job(run=run, model=MODEL, upstreams=(), prompt_width=512, response_width=512)
        with Client(world.gateway.url, run=run) as client:
            self.player = Player(client, options, job)
        self.client = self.player.client

    def play(self, base_url, task):
        self._tries[task["seed"]] += 1  # a replay must not script the same fault again
        rng = random.Random(f"{task['seed']}-{self._tries[task['seed']]}")
        agent = Agent(self.world, rng, base_url)
        self._agents[agent.rollout_id] = agent
        if task["is_plain"]:
            return asyncio.run(agent.play())  # in this thread
        return agent.play()  # on the player's loop

    async def train(self):
        try:
            while not self.world.is_over:
                async with asyncio.TaskGroup() as group:
                    numbers = range(len(self.next_steps))
                    playing = [group.create_task(self._play_on(number)) for number in numbers]
                    await self.world.until(lambda: self.crash.is_set() or self.world.is_over)
                    if self.crash.is_set():
                        for each in playing:
                            each.cancel()
                if self.crash.is_set():
                    await self._go_back()
        finally:
            await self.player.aclose()

    async def _go_back(self):
        checkpoint = max(0, min(self.next_steps) - 1)
        self.world.tally["rollouts discarded"] += await self.client.discard(from_step=checkpoint)
        self.finished = {step: each for step, each in self.finished.items() if step < checkpoint}
        self.next_steps = [checkpoint] * len(self.next_steps)
        self.crash.clear()

    async def _play_on(self, number):
        while not self.world.is_over:
            step = self.next_steps[number]
            # A thread would play on after its trainer's crash.
            kinds = [place == 0 and not self.restarts for place in range(GROUP)]
            async with asyncio.TaskGroup() as group:
                playing = []
                for place, is_plain in enumerate(kinds):
                    task = {"seed": f"{self.run}-{step}-{number}-{place}", "is_plain": is_plain}
                    play = self.player.play(task, group_id=str(number), step=step, sampling={})
                    playing.append(group.create_task(play))
            played = [each.result() for each in playing]
            samples = await self.player.samples(played)
            for each, scored, is_plain in zip(played, samples.rollouts, kinds, strict=True):
                tries = zip((*each.failed_tries, each), tries_of([scored]), strict=True)
                for one, its_score in tries:
                    agent = self._agents.pop(one.rollout_id)
                    finished = _finished(agent, one, its_score, samples.of(its_score))
                    self.finished.setdefault(step, {})[one.rollout_id] = finished
                self.world.tally["rollouts played again"] += len(each.failed_tries)
                if agent.seconds > self.world.timeout and scored.reward == 1:
                    kind = "plain" if is_plain else "async"
                    self.world.tally[f"{kind} plays held past their timeout"] += 1
            self.next_steps[number] += 1


def _finished(agent, played, scored, samples):
    tokens = Counter(sampled=scored.sampled)
    with_loss = set()
    for sample in samples:
        trained = int(sample.row.mask.sum())
        tokens["trained"] += trained
        tokens["with a negative advantage"] += trained if sample.advantage < 0 else 0
        # A replica's logprobs show which weights it really had.
        versions, true_versions = sample.row.token_versions, (-sample.row.logprobs).astype(int)
        is_known = (sample.row.mask == 1) & (versions >= 0)
        tokens["with no version"] += trained - int(is_known.sum())
        tokens["with a wrong version"] += int((versions != true_versions)[is_known].sum())
        with_loss |= {entry.turn.call.id for entry in sample.row.entries if entry.carries_loss}
    verdict = (scored.reward, scored.reason, with_loss, tokens, scored.untrained)
    return Finished(agent.answered, played.error, (played.traceback or "")[-400:], *verdict)
