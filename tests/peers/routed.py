"""Rollouts with the fake vLLM's routed experts, played as a plug-in plays them."""

import asyncio
import contextlib
from dataclasses import replace

from openai import OpenAI
from transformers import Qwen3MoeConfig

from rollfit.training.plugin import Player, PluginOptions, connect
from tests.support import fake_experts, servers

CONFIG = Qwen3MoeConfig(
    num_hidden_layers=fake_experts.LAYERS, num_experts_per_tok=fake_experts.TOP_K
)


def play(base_url, task):
    messages = []
    with OpenAI(base_url=base_url, api_key="unused") as model:
        for _ in range(task["turns"]):
            messages.append({"role": "user", "content": "Go on."})
            reply = model.chat.completions.create(model="any", messages=messages)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return task["turns"]


@contextlib.contextmanager
def played(job, folder):
    """The samples of one group, through a gateway that is started for a trainer's `job`.

    The last rollout makes no call, and so has only a minimal row.
    """
    options = PluginOptions(play=play, failure_reward=0, store_dir=str(folder))

    async def group(player):
        async with contextlib.aclosing(player):
            plays = [
                player.play({"turns": n}, group_id="g", step=1, sampling={}) for n in (3, 1, 0)
            ]
            return await player.samples(await asyncio.gather(*plays))

    with servers.fake_vllm() as server:
        servers.fetch(f"{server.url}/fake/config", {"experts": CONFIG.num_experts})
        job = replace(job, model=servers.MODEL, tokenizer=servers.MODEL, upstreams=(server.url,))
        with connect(options, job) as client:
            yield asyncio.run(group(Player(client, options, job)))


def routes_of(ids):
    """Of all but the last."""
    return fake_experts.routes(list(map(int, ids)), experts=CONFIG.num_experts).tolist()
