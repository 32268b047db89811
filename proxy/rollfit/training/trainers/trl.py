"""TRL: what a `rollout_func` returns, and the reward function that goes with it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.training.options import BatchOptions
from rollfit.training.samples import Member, Row, minimal_row, samples


def rollout_rows(
    rollouts: Iterable[Rollout | PackedRollout], rollout_ids: Sequence[str], options: BatchOptions
) -> dict[str, Any]:
    """One row for each of `rollout_ids`, in that order, since TRL groups rows by position.

    A rollout with several rows gives its main conversation's last that carries loss, and one with
    several attempts the last that has a reward. One that is in no group gives a minimal row and
    None, which TRL leaves out. The drop rate and the metrics are those of all `rollouts`.
    """
    found = samples(rollouts, options)
    rewarded_last = sorted(found.members, key=lambda member: member.reward is not None)
    by_id = {member.rollout.rollout_id: member for member in rewarded_last}
    _check_finished(rollout_ids, by_id)
    # Of every rollout, since other processes give TRL the rest and must log the same ledger.
    row_of = {name: _one_row(member, options) for name, member in by_id.items()}
    tokens_left_out = found.ledger.trained - sum(row.loss_tokens for row in row_of.values())

    members = [by_id[name] for name in rollout_ids]
    rows = [row_of[name] for name in rollout_ids]
    given = set(rows)
    left_out = sum(row not in given for member in members for row in member.rows)
    layout = Counter(rows_left_out=left_out)
    logprobs = None
    if options.logprobs:
        logprobs = [row.logprobs.tolist() for row in rows]
    return {
        "prompt_ids": [row.prompt.tolist() for row in rows],
        "completion_ids": [row.response.tolist() for row in rows],
        "logprobs": logprobs,
        "env_mask": [row.mask.tolist() for row in rows],
        # TRL hands these to the reward functions.
        "rollout_id": list(rollout_ids),
        "drop_reason": [member.reason for member in members],
        "rollfit_reward": [member.reward for member in members],
        "rollfit_metrics": found.metrics_of(rows, layout, tokens_left_out=tokens_left_out),
    }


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


def _check_finished(rollout_ids: Sequence[str], finished: Mapping[str, Member]) -> None:
    if missing := [name for name in rollout_ids if name not in finished]:
        raise ConfigError(
            f"{len(missing)} of the ids, such as {missing[0]!r}, name no finished training "
            "rollout. Finish each one, with a reward of None if its agent died."
        )


def _one_row(member: Member, options: BatchOptions) -> Row:
    main = [row for row in member.rows if row.conversation == "main"]
    with_loss = [row for row in main if row.trainable]
    if not main:
        return minimal_row(options.pad_token_id)
    return (with_loss or main)[-1]
