"""What agents send, and what they remember of the answers."""

import asyncio
import json
from collections import Counter

import aiohttp

from tests.support.clients import CHAT
from tests.support.words import assistant, user, w

STUCK_SECONDS = 240
END = 2
FAULTS = [{"break_after": 0}, {"break_after": 2}, {"status": 500}, {"finish_reason": "abort"}]


class World:
    def __init__(self, gateway, replicas, session, calls):
        self.gateway, self.replicas, self.session = gateway, replicas, session
        self.calls = calls
        self.answered = {}  # by call id: a digest of the prompt ids and reply ids that came
        self.failed = set()  # ids of calls that were answered with an error
        self.tally = Counter()
        self.is_running = asyncio.Event()  # agents wait while a server starts
        self.is_running.set()
        self.has_havoc = True

    @property
    def is_over(self):
        return self.tally["calls"] >= self.calls and not self.has_havoc

    async def reach(self, share):
        await self.until(lambda: self.tally["calls"] >= share * self.calls)

    async def until(self, condition):
        while not condition():
            await asyncio.sleep(0.02)


class Agent:
    """Plays one rollout, and sends back what the model said."""

    def __init__(self, world, rng, rollout_id, *, may_leave):
        self.world, self.rng, self.may_leave = world, rng, may_leave
        self.url = f"{world.gateway.url}/rollouts/{rollout_id}{CHAT}"
        self.messages = [user(f"Task {rng.randrange(9)}")]
        self.answered = set()

    async def take_turn(self):
        rng = self.rng
        ids = [*(rng.randrange(300, 9000) for _ in range(rng.randint(3, 9))), END]
        script = {"token_ids": ids, "delay": rng.random() / 4, "chunk_delay": 0.005}
        if rng.random() < 0.06:
            script |= rng.choice(FAULTS)
        body = {"messages": self.messages, "stream": rng.random() < 0.5, "fake": script}
        patience = None
        if self.may_leave and rng.random() < 0.04:
            patience = rng.random() / 4
        async with asyncio.timeout(STUCK_SECONDS):
            text = await self.call(body, patience)
        self.world.tally["calls"] += 1
        self.messages += [assistant(text or w(5)), user(w(rng.choice([10, 30, 60])))]

    async def call(self, body, patience):
        """As an SDK does it: two retries, each marked."""
        for retry in range(3):
            await self.world.is_running.wait()
            try:
                async with asyncio.timeout(patience):
                    if (text := await self.send(body, retry)) is not None:
                        return text
            except TimeoutError:
                self.world.tally["clients left"] += 1
                break
            except aiohttp.ClientError:
                self.world.tally["connections lost"] += 1
        return None

    async def send(self, body, retry):
        world = self.world
        headers = {"x-stainless-retry-count": str(retry)}
        async with world.session.post(self.url, json=body, headers=headers) as response:
            call, text = response.headers["x-request-id"], await response.text()
        chunks = [text]
        if response.content_type == "text/event-stream":
            *chunks, done = [line[6:] for line in text.split("\n") if line]
            assert done == "[DONE]"
        chunks = [json.loads(chunk) for chunk in chunks]
        if "error" in chunks[-1]:
            assert response.status in (200, 500, 502, 503, 504), text
            world.failed.add(call)
            world.tally["timeouts seen"] += "--timeout" in text
            return None
        choices = [chunk["choices"][0] for chunk in chunks]
        ids = [number for choice in choices for number in choice.get("token_ids", ())]
        assert ids == body["fake"]["token_ids"]
        world.answered[call] = digest(chunks[0]["prompt_token_ids"], ids)
        self.answered.add(call)
        parts = [choice.get("delta") or choice.get("message") or {} for choice in choices]
        return "".join(part.get("content") or "" for part in parts)


def digest(prompt_ids, reply_ids):
    return hash((tuple(prompt_ids), tuple(reply_ids)))
