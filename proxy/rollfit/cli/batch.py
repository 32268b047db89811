"""`rollfit batch`: a training batch as an .npz file, and its metrics as JSON."""

import argparse
import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np

from rollfit.cli.files import add_step_flag, add_store_flag, named_stores, output
from rollfit.core.record import Rollout
from rollfit.store.reader import Reader
from rollfit.training import BatchOptions, build_batch
from rollfit.training.options import CutReplies, CutTasks

_WARNINGS = {
    "unfinished": "attempts have calls but no finish, and were left out",
    "stray_calls": "calls name no rollout or came after its finish, and were left out",
    "turns_too_wide": "turns fit no row and were left out; raise the widths",
    "turns_without_ids": "turns have no token ids and were left out",
    "thin_groups": "groups have fewer than two rollouts to train on",
}


def configure(parser: argparse.ArgumentParser) -> None:
    def option(flag: str, summary: str, **how: Any) -> None:
        default = getattr(BatchOptions, flag[2:].replace("-", "_"), None)
        summary += "" if default is None else f" (default: {default})"
        metavar = {int: "N", float: "F"}.get(how.get("type", str))
        parser.add_argument(flag, default=default, help=summary, metavar=metavar, **how)

    add_store_flag(parser)
    add_step_flag(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    option("--max-prompt-tokens", "a row's prompt width", type=int, required=True)
    option("--max-response-tokens", "its response width, for all turns", type=int, required=True)
    option("--pad-token-id", "for padding and minimal rows", type=int)
    option("--overflow-reward", "for agents that overflowed and died without one", type=float)
    option("--max-drop-rate", "fail above this share of dropped rollouts", type=float)
    option("--cut-tasks", "rollouts whose task was cut", choices=get_args(CutTasks))
    option("--cut-replies", "replies that ran into a limit", choices=get_args(CutReplies))
    option("--penalty-tokens", "the penalty's ramp (default: a fifth of the limit)", type=int)
    option("--penalty-factor", "the penalty at the limit", type=float)
    option("--ranks", "give each of these a token to train on", type=int)
    option("--micro-batch-size", "and each micro-batch of this many rows", type=int)
    for name, summary in {
        "normalize_std": "do not divide advantages by the group's standard deviation",
        "logprobs": "train on replies without logprobs, and write no rollout_log_probs",
    }.items():
        flag = f"--no-{name.replace('_', '-')}"
        parser.add_argument(flag, dest=name, action="store_false", help=summary)


def run(args: argparse.Namespace) -> int:
    names = [field.name for field in dataclasses.fields(BatchOptions)]
    options = BatchOptions(**{name: getattr(args, name) for name in names})
    stores = named_stores(args)
    rollouts: list[Rollout] = []
    outside: Counter[str] = Counter()
    with output(args.out, stores) as file:
        for store in stores:
            with Reader(store) as reader:
                rollouts += [rollout for _, rollout in reader.rollouts(args.step)]
                outside["rollfit/unfinished"] += reader.unfinished()
                outside["rollfit/stray_calls"] += reader.stray_calls()
        _warn(outside)  # first, since it may explain why there is no batch
        batch = build_batch(rollouts, options, step=args.step)
        np.savez_compressed(file, **batch.arrays)  # type: ignore[arg-type]
    _warn(batch.metrics)
    print(json.dumps({**batch.metrics, **outside}, indent=2))
    return 0


def _warn(metrics: Mapping[str, float]) -> None:
    for name, warning in _WARNINGS.items():
        if count := metrics.get(f"rollfit/{name}"):
            print(f"rollfit batch: {count} {warning}.", file=sys.stderr)
