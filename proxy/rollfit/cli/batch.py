"""`rollfit batch`: a training batch as an .npz file, and its metrics as JSON."""

import dataclasses
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from textwrap import shorten
from typing import Any, get_type_hints

import click

from rollfit.cli import flags
from rollfit.cli.files import output, say_losses, step_flag, store_flag
from rollfit.cli.npz import write_npz
from rollfit.store.reader import Reader
from rollfit.training import BatchOptions, Client, samples
from rollfit.training.batch import batch_of
from rollfit.training.client import arguments
from rollfit.training.client.checks import check_sound, counted, expectation
from rollfit.training.options import LOWEST
from rollfit.training.samples.packing import once_each

_RETRY_SECONDS = 10.0  # for a gateway that does not answer
# Every field of BatchOptions is a flag. One that is on by default is turned off by --no-NAME.
_HELP = {
    "max_prompt_tokens": "a row's prompt width",
    "max_response_tokens": "its response width, for all turns",
    "pad_token_id": "for padding and minimal rows",
    "overflow_reward": "for agents that overflowed and died without one",
    "max_drop_rate": "fail above this share of dropped rollouts",
    "cut_tasks": "turns that saw a cut task",
    "cut_replies": "replies that ran into a limit",
    "cut_rollouts": "rollouts that ended on a cut reply, or on a prompt that did not fit",
    "cut_rollout_reward": "for those rollouts, in place of their own",
    "penalty_tokens": "the penalty's ramp (default: a fifth of the limit)",
    "penalty_factor": "the penalty at the limit",
    "penalty_limit": "penalize the whole response against this length, as verl does",
    "normalize_std": "do not divide advantages by the group's standard deviation",
    "logprobs": "train on replies without logprobs, and write no rollout_log_probs",
    "ranks": "give each of these a token to train on",
    "micro_batch_size": "and each micro-batch of this many rows",
    "failure_reward": "for other agents that died without one, by no fault of the server: a "
    "number, the step's lowest, or none to leave them out",
    "server_faults": "rollouts that a fault of the server ended",
    "equal_rewards": "groups whose rewards are all equal",
    "conversations": "those to train on (default: all, but for a simulated user's dialogue)",
    "model": "the policy (default: as opened, else the model that most rollouts called)",
    "raw_logprobs": "turns whose logprobs are from before their sampling was applied",
    "restarted_replicas": "turns of a server that had restarted since the last resume",
    "weight_version": "the trainer's (default: the newest in the batch)",
    "other_models": "turns of any model but the policy",
    "media": "turns that saw an image, audio or video; images keeps those with only stored images",
    "impossible_logprobs": "turns with a logprob that no sampled token can have",
    "unknown_tokens": "turns with an id that the vocabulary lacks",
    "vocab_size": "ids from this one on are unknown",
    "forced_tokens": "turns in which a grammar or a budget chose tokens",
    "sampling": "the trainer's, as JSON (default: as pinned, else neutral)",
    "other_sampling": "turns that were sampled otherwise",
    "max_staleness": "mask turns that are more weight versions behind that",
}
_WARNINGS = {
    "unfinished": "attempts were opened or have calls but no finish, and were left out",
    "stray_calls": "calls name no rollout or came after its finish, and were left out",
    "turns_too_wide": "turns fit no row and were left out; raise the widths",
    "turns_without_ids": "turns have no token ids and were left out",
    "thin_groups": "groups have fewer than two rollouts to train on",
}


def _option_flags() -> Iterator[click.Parameter]:
    annotations = get_type_hints(BatchOptions)
    for field in dataclasses.fields(BatchOptions):
        yield flags.for_field(
            field.name,
            str if field.name == "failure_reward" else annotations[field.name],
            getattr(BatchOptions, field.name, None),
            _HELP.get(field.name, ""),
            required=field.default is dataclasses.MISSING,
        )


@click.command(cls=flags.Command, params=list(_option_flags()))
@store_flag
@step_flag
@click.option("--run", metavar="NAME", help="this run's rollouts (default: those with no run)")
@click.option("--expected", type=int, default=0, metavar="N", help="the rollouts that were played")
@click.option("--at-least", type=int, default=0, metavar="N", help="those that the step needs")
@click.option(
    "--url",
    "urls",
    multiple=True,
    metavar="URL",
    help="each store's gateway, which then keeps these options for show, view and report",
)
@click.option("--out", type=Path, required=True, metavar="FILE.npz")
def batch(
    stores: list[Path],
    step: int | None,
    run: str | None,
    expected: int,
    at_least: int,
    urls: list[str],
    out: Path,
    **fields: Any,
) -> None:
    options = _options(flags.given(fields))
    wanted = expectation(expected, at_least)
    run = arguments.run(run)
    with output(out, stores) as file, ExitStack() as stack:
        readers = [stack.enter_context(Reader(store)) for store in stores]
        for reader in readers:
            stack.callback(say_losses, "batch", reader)
        left_out = {
            "rollfit/unfinished": sum(reader.unfinished(run) for reader in readers),
            "rollfit/stray_calls": sum(reader.stray_calls() for reader in readers),
        }
        # First, since these may explain why there is no batch.
        _warn(left_out)
        _name_other_runs({name for reader in readers for name in reader.runs(step)}, run)
        check_sound([reader.soundness(run, step) for reader in readers], step, wanted)
        rollouts = (part.packed for reader in readers for part in reader.packed(step, run=run))
        found = samples(counted(once_each(rollouts, step), step, wanted), options, step=step)
        built = batch_of(found)
        write_npz(file, built, readers)
        if urls:
            with Client(urls, run=run, retry_seconds=_RETRY_SECONDS) as client:
                client.record_step(step, found)
    _warn(built.metrics)
    print(json.dumps({**built.metrics, **left_out}, indent=2))


def _options(fields: dict[str, Any]) -> BatchOptions:
    reward = fields.get("failure_reward", LOWEST)
    if reward == "none":
        fields["failure_reward"] = None
    elif reward != LOWEST:
        try:
            fields["failure_reward"] = float(reward)
        except ValueError:
            raise click.UsageError("--failure-reward takes a number, lowest or none.") from None
    return BatchOptions(**fields)


def _name_other_runs(runs: set[str], chosen: str | None) -> None:
    if runs and chosen not in runs:
        names = shorten(", ".join(map(repr, sorted(runs))), 1000)
        message = f"rollouts of other runs were left out; --run takes one of: {names}"
        print(f"rollfit batch: {message}.", file=sys.stderr)


def _warn(metrics: Mapping[str, float]) -> None:
    for name, warning in _WARNINGS.items():
        if count := metrics.get(f"rollfit/{name}"):
            print(f"rollfit batch: {count} {warning}.", file=sys.stderr)
