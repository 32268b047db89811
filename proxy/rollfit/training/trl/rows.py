"""TRL: what a `rollout_func` returns, and the reward function that goes with it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.training.options import BatchOptions
from rollfit.training.samples import Row, Samples, ScoredRollout, minimal_row, samples
from rollfit.training.samples.checks import UntrainableError

ONLY_EVERY_ROW = (
    "GRPOTrainer takes no images from a rollout_func. Use EveryRowTrainer from "
    "rollfit.training.trl, which takes the same arguments."
)


def rollout_rows(
    rollouts: Iterable[Rollout | PackedRollout], rollout_ids: Sequence[str], options: BatchOptions
) -> dict[str, Any]:
    """One row for each of `rollout_ids`, in that order, since TRL groups rows by position.

    A rollout with several rows gives its main conversation's last that carries loss, and one with
    several attempts the last that has a reward. One that is in no group gives a minimal row and
    None, which TRL leaves out. The drop rate and the metrics are those of all `rollouts`.
    """
    if options.media == "images":
        raise ConfigError(ONLY_EVERY_ROW)
    found = samples(rollouts, options)
    rewarded_last = sorted(found.rollouts, key=lambda scored: scored.reward is not None)
    by_id = {scored.rollout.rollout_id: scored for scored in rewarded_last}
    _check_finished(rollout_ids, by_id)
    # Of every rollout, since other processes give TRL the rest and must log the same ledger.
    row_of = {name: _one_row(scored, options) for name, scored in by_id.items()}
    tokens_left_out = found.ledger.trained - sum(row.loss_tokens for row in row_of.values())
    _check_left_out(tokens_left_out, found, options)

    scored_rollouts = [by_id[name] for name in rollout_ids]
    rows = [row_of[name] for name in rollout_ids]
    given = set(rows)
    left_out = sum(row not in given for scored in scored_rollouts for row in scored.rows)
    layout = Counter(rows_left_out=left_out)
    metrics = found.metrics_of(rows, layout, tokens_left_out=tokens_left_out)
    return training_output(scored_rollouts, [[row] for row in rows], metrics, options)


def training_output(
    rollouts: Sequence[ScoredRollout],
    rows: Sequence[Sequence[Row]],
    metrics: Mapping[str, float],
    options: BatchOptions,
) -> dict[str, Any]:
    """`rows` holds each rollout's rows. Every list in the result has an item for each rollout."""
    return _sequences(rows, options) | {
        # TRL hands these to the reward functions.
        "rollout_id": [scored.rollout.rollout_id for scored in rollouts],
        "drop_reason": [scored.reason for scored in rollouts],
        "rollfit_reward": [scored.reward for scored in rollouts],
        "rollfit_metrics": metrics,
    }


def evaluation_output(rewards: Sequence[float | None], options: BatchOptions) -> dict[str, Any]:
    """Minimal rows, so that no prompt can be too long for the trainer, or cost a forward pass."""
    rows = [[minimal_row(options.pad_token_id)]] * len(rewards)
    return _sequences(rows, options) | {"rollfit_reward": list(rewards), "rollfit_metrics": {}}


def best_row(scored: ScoredRollout, options: BatchOptions) -> list[Row]:
    """The row of the main conversation that has the most loss, and among equals the latest."""
    main = [row for row in reversed(scored.rows) if row.conversation == "main" and row.trainable]
    minimal = minimal_row(options.pad_token_id)
    return [max(main, key=lambda row: row.loss_tokens, default=minimal)]


def every_row(scored: ScoredRollout, options: BatchOptions) -> list[Row]:
    return [row for row in scored.rows if row.trainable] or [minimal_row(options.pad_token_id)]


def metrics_given(
    step: Samples, rows: Sequence[Sequence[Row]], options: BatchOptions
) -> dict[str, float]:
    """The step's metrics when TRL gets only `rows`. Raises if those have too little of its loss."""
    given = list(chain.from_iterable(rows))
    kept = set(given)
    with_loss = [row for scored in step.rollouts for row in scored.rows if row.trainable]
    left_out = [row for row in with_loss if row not in kept]
    tokens = sum(row.loss_tokens for row in left_out)
    _check_left_out(tokens, step, options)
    metrics = step.metrics_of(given, Counter(rows_left_out=len(left_out)), tokens_left_out=tokens)
    return metrics | {"rollfit/left_out_share": tokens / max(step.ledger.sampled, 1)}


def recorded_reward(
    *,
    rollfit_reward: list[float | None],
    rollfit_metrics: Sequence[Mapping[str, float]],
    log_metric: Callable[[str, float], None],
    **_: Any,
) -> list[float | None]:
    """A reward function: the rewards that the rollouts finished with. It also logs the metrics."""
    for name, value in rollfit_metrics[0].items():
        log_metric(name, float(value))
    return rollfit_reward


def _sequences(rows: Sequence[Sequence[Row]], options: BatchOptions) -> dict[str, Any]:
    """One for each rollout: its first prompt, and the responses of all its rows, end to end."""

    def joined(array: Callable[[Row], NDArray[Any]]) -> list[Any]:
        return [np.concatenate(list(map(array, own))).tolist() for own in rows]

    logprobs = None
    if options.logprobs:
        logprobs = joined(lambda row: row.logprobs)
    return {
        "prompt_ids": [own[0].prompt.tolist() for own in rows],
        "completion_ids": joined(lambda row: row.response),
        "logprobs": logprobs,
        "env_mask": joined(lambda row: row.mask),
    }


def _check_left_out(tokens: int, step: Samples, options: BatchOptions) -> None:
    """Raise if over half of the loss is left out, unless `max_drop_rate` allows that much."""
    with_loss = step.ledger.trained
    if tokens > with_loss * max(0.5, options.max_drop_rate):
        problem = (
            "GRPOTrainer takes one row for each rollout, so it would train on only "
            f"{with_loss - tokens} of the {with_loss} tokens that carry loss. Use EveryRowTrainer "
            "and RolloutFunc from rollfit.training.trl, which train every row. To go on without "
            "the other rows, set the batch option max_drop_rate=1."
        )
        raise UntrainableError(problem, {}, len(step.rollouts))


def _check_finished(rollout_ids: Sequence[str], finished: Mapping[str, ScoredRollout]) -> None:
    if missing := [name for name in rollout_ids if name not in finished]:
        raise ConfigError(
            f"{len(missing)} of the ids, such as {missing[0]!r}, name no finished training "
            "rollout. Finish each one, with a reward of None if its agent died."
        )


def _one_row(scored: ScoredRollout, options: BatchOptions) -> Row:
    main = [row for row in scored.rows if row.conversation == "main"]
    with_loss = [row for row in main if row.trainable]
    if not main:
        return minimal_row(options.pad_token_id)
    return (with_loss or main)[-1]
