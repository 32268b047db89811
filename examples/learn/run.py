"""One run: the training loop, with one way of handling an overflow and one seed."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from transformers import LlamaForCausalLM

from examples.learn.grpo import play_all, update
from examples.learn.serving import CAP, Servers
from examples.learn.vault import HELD_OUT, training_tasks
from rollfit.training import BatchOptions, Client

GROUP = 4  # rollouts of each task
LEARNING_RATE = 5e-4
VALIDATE_EVERY = 5  # steps


@dataclass(frozen=True)
class Way:
    """Of handling an overflow. An agent that overflows dies, unless its history is cut."""

    name: str
    cuts: bool = False
    overflow_reward: float | None = None  # with none, a dead agent's rollout is left out


WAYS = [
    Way("cut the history", cuts=True),
    Way("end with the lowest reward", overflow_reward=0.0),
    Way("skip the rollout"),
]


def train(
    model: LlamaForCausalLM, servers: Servers, way: Way, seed: int, steps: int
) -> Iterator[dict[str, float]]:
    """Yields the metrics of each step."""
    run = f"{way.name}, seed {seed}"
    gateway = servers.cutting if way.cuts else servers.refusing
    options = BatchOptions(
        max_prompt_tokens=CAP,
        max_response_tokens=CAP,
        overflow_reward=way.overflow_reward,
        failure_reward=None,  # so that a way with no overflow_reward leaves the rollout out
        max_drop_rate=1,  # about half overflow at first, where the default would stop the run
    )
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    servers.load(model, version=0)
    with Client(gateway, run=run) as client:
        for step in range(1, steps + 1):
            tasks = training_tasks(seed, step) * GROUP
            play_all(client, tasks, step)
            batch = client.batch(step, options, expected=len(tasks))
            gap = update(model, optimizer, batch)
            servers.load(model, version=step)

            metrics = {"step": step, "logprob_gap": gap, **batch.metrics}
            if step % VALIDATE_EVERY == 0 or step == steps:
                metrics["held_out"] = validate(servers, run, step)
            yield metrics


def validate(servers: Servers, run: str, step: int) -> float:
    """The mean reward on the held-out tasks. They have no cap, and so favour no way."""
    with Client(servers.uncapped, run=run) as client:
        play_all(client, HELD_OUT, step, mode="val")
        return client.validation(step)["rollfit/val/reward/mean"]
