"""Train a tiny agent with GRPO on a CPU, for each way of handling an overflow and each seed."""

import copy
import json
import signal
import sys
import time
from itertools import chain, product
from pathlib import Path
from statistics import mean
from typing import Any

import click
import torch

from examples.learn.model import new_model, new_tokenizer
from examples.learn.plot import held_out, plot
from examples.learn.pretrain import pretrain
from examples.learn.run import WAYS, train, validate
from examples.learn.serving import serve

STARTED = time.monotonic()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--steps", type=click.IntRange(min=1), default=20, help="Of each run.")
@click.option("--seeds", type=click.IntRange(min=1), default=3, help="Runs of each way.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="learned",
    help="The folder for metrics.jsonl and reward.png.",
)
def main(steps: int, seeds: int, out: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the servers are stopped
    out.mkdir(parents=True, exist_ok=True)

    say("Pre-training a tiny model ...")
    torch.manual_seed(0)
    tokenizer = new_tokenizer()
    model = new_model(tokenizer)
    pretrain(model, tokenizer)

    say("Starting vLLM and the gateways ...")
    records = []
    with serve(model, tokenizer) as servers, open(out / "metrics.jsonl", "w") as file:
        start = {"step": 0, "held_out": validate(servers, "start", step=0)}
        say(f"Held-out reward at the start: {start['held_out']:.2f}")
        for seed, way in product(range(seeds), WAYS):
            say(f"On an overflow, {way.name} (seed {seed})")
            for metrics in chain([start], train(copy.deepcopy(model), servers, way, seed, steps)):
                records.append({"way": way.name, "seed": seed, **metrics})
                print(json.dumps(records[-1]), file=file, flush=True)
                if metrics is not start:
                    say(progress(metrics))

    plot(records, out / "reward.png")
    say(f"Wrote {out / 'reward.png'}. Held-out reward after step {steps}:")
    for name, runs in held_out(records).items():
        rewards = [run[steps] for run in runs.values()]
        each = ", ".join(f"{reward:.2f}" for reward in rewards)
        say(f"  {name:<28}{mean(rewards):.2f}  (by seed: {each})")


def progress(metrics: dict[str, Any]) -> str:
    parts = [
        f"  step {metrics['step']:2}: reward {metrics['rollfit/reward/mean']:.2f}",
        f"{metrics['rollfit/calls_truncated']:2} calls cut",
        f"{metrics['rollfit/dropped/prompt_too_long']:2} rollouts died",
        f"{metrics['rollfit/tokens/trained']}/{metrics['rollfit/tokens/sampled']} tokens trained",
        f"logprob gap {metrics['logprob_gap']:.0e}",
    ]
    if "held_out" in metrics:
        parts.append(f"held out {metrics['held_out']:.2f}")
    return ", ".join(parts)


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


if __name__ == "__main__":
    main(prog_name="scripts/learn")
