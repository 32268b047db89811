"""Agents on OpenAI's SDK, with its default retries, and what they remember of the answers.

Each would earn 1. Like most agents, it dies of an error that the SDK's retries did not get over.
"""

import asyncio
import time
from collections import Counter

import openai

from tests.support.words import assistant, user, w

STUCK_SECONDS = 240
MOST_TURNS = 8
END = 2
FAULTS = [{"break_after": 0}, {"break_after": 2}, {"status": 500}, {"finish_reason": "abort"}]


class World:
    def __init__(self, gateway, replicas, calls, timeout):
        self.gateway, self.replicas = gateway, replicas
        self.calls = calls
        self.timeout = timeout  # of a play
        self.trainers = []
        self.answered = {}  # by call id: a digest of the prompt ids and reply ids that came
        self.failed = set()  # ids of calls that were answered with an error
        self.unheard = Counter()  # by rollout id: calls that ended with no answer and no retry
        self.restarts = []  # a replica's URL, and the Unix time at which it was dead
        self.updates = []  # the Unix times at which a pause had drained, and was to end
        self.tally = Counter()
        self.has_havoc = True

    @property
    def is_over(self):
        return self.tally["calls"] >= self.calls and not self.has_havoc

    async def reach(self, share):
        await self.until(lambda: self.tally["calls"] >= share * self.calls)

    async def more(self, name, number):
        """Wait until that count has grown by so much."""
        goal = self.tally[name] + number
        await self.until(lambda: self.tally[name] >= goal)

    async def until(self, condition):
        while not condition():
            await asyncio.sleep(0.02)


class Agent:
    """Plays one rollout, and sends back what the model said."""

    def __init__(self, world, rng, base_url):
        self.world, self.rng, self.base_url = world, rng, base_url
        self.rollout_id = base_url.split("/")[-2]
        self.messages = [user(f"Task {rng.randrange(9)}")]
        self.answered = set()
        self.seconds = 0

    async def play(self):
        began = time.monotonic()
        # With no certificates, which take longer to load than a play takes to run.
        http = openai.DefaultAsyncHttpxClient(verify=False, event_hooks={"response": [self.see]})
        async with openai.AsyncOpenAI(base_url=self.base_url, api_key="-", http_client=http) as sdk:
            for _ in range(self.rng.randint(1, MOST_TURNS)):
                await self.take_turn(sdk)
                self.seconds = time.monotonic() - began
                # It leaves time for one slow turn, so only a pause can take it past the timeout.
                if self.seconds > self.world.timeout / 5:
                    break
        return 1

    async def take_turn(self, sdk):
        rng, world = self.rng, self.world
        ids = [*(rng.randrange(300, 9000) for _ in range(rng.randint(3, 9))), END]
        script = {"token_ids": ids, "token_delay": rng.random() / 25}
        if rng.random() < 0.06:
            script = {"token_ids": ids, "delay": rng.random() / 4, **rng.choice(FAULTS)}
        patience = rng.random() / 4 if rng.random() < 0.04 else None
        text = None
        try:
            async with asyncio.timeout(patience):
                text = await self.call(sdk, script, stream=rng.random() < 0.5)
        except TimeoutError:
            world.unheard[self.rollout_id] += 1
            world.tally["clients left"] += 1
        except BaseException as error:
            is_answer = type(error) is openai.APIError or isinstance(error, openai.APIStatusError)
            if not is_answer:
                world.unheard[self.rollout_id] += 1
                world.tally["connections lost"] += isinstance(error, Exception)
            # A policy that rambles can run into --timeout, so an agent that dies of it is blamed.
            if "--timeout" not in str(error):
                raise
            world.tally["timeouts seen"] += 1
        finally:
            world.tally["calls"] += 1
        self.messages += [assistant(text or w(5)), user(w(rng.choice([10, 30, 60])))]

    async def call(self, sdk, script, stream):
        fields = {"fake": script, "return_token_ids": True}  # to compare with the record
        if self.rng.random() < 0.2:  # such a plain reply cannot go on, and is sent again whole
            fields |= {"logprobs": True, "top_logprobs": 1}
        response = await sdk.chat.completions.with_raw_response.create(
            model="policy", messages=self.messages, stream=stream, extra_body=fields
        )
        call, reply = response.headers["x-request-id"], response.parse()
        try:
            chunks = [chunk async for chunk in reply] if stream else [reply]
        except openai.APIError as error:
            if type(error) is openai.APIError:  # an event of the stream's
                self.world.failed.add(call)
            raise
        choices = [chunk.choices[0].to_dict() for chunk in chunks]
        ids = [number for choice in choices for number in choice.get("token_ids", ())]
        assert ids == script["token_ids"]
        self.world.answered[call] = digest(chunks[0].prompt_token_ids, ids)
        self.world.tally["answered"] += 1
        self.answered.add(call)
        parts = [choice.get("delta") or choice.get("message") or {} for choice in choices]
        return "".join(part.get("content") or "" for part in parts)

    async def see(self, response):
        """Also the errors that the SDK keeps to itself."""
        if response.is_error:
            self.world.failed.add(response.headers["x-request-id"])
            self.world.tally[f"status {response.status_code}"] += 1


def digest(prompt_ids, reply_ids):
    return hash((tuple(prompt_ids), tuple(reply_ids)))
