"""TRL: what a `rollout_func` returns, and the reward function that goes with it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rollfit.core.errors import ConfigError
from rollfit.core.record import Rollout
from rollfit.training.members import Member, select_members
from rollfit.training.metrics import batch_metrics
from rollfit.training.options import BatchOptions
from rollfit.training.rows import Row, minimal_row


def rollout_rows(
    rollouts: Iterable[Rollout], rollout_ids: Sequence[str], options: BatchOptions
) -> dict[str, Any]:
    """One row for each of `rollout_ids`, in that order, since TRL groups rows by position.

    A rollout with several rows gives the last that carries loss, and one with several attempts the
    last that has a reward. With no reward it gives a minimal row and None, which TRL leaves out of
    the group. The drop rate and the metrics are those of all `rollouts`.
    """
    members = select_members(rollouts, options)
    rewarded_last = sorted(members, key=lambda member: member.reward is not None)
    by_id = {member.rollout.rollout_id: member for member in rewarded_last}
    if missing := [name for name in rollout_ids if name not in by_id]:
        raise ConfigError(
            f"{len(missing)} of the ids, such as {missing[0]!r}, name no finished training "
            "rollout. Finish each one, with a reward of None if its agent died."
        )
    chosen = [by_id[name] for name in rollout_ids]
    rows = [_last_row(member, options) for member in chosen]
    layout = Counter(rows_left_out=sum(len(member.rows[1:]) for member in chosen))
    return {
        "prompt_ids": [row.prompt for row in rows],
        "completion_ids": [row.response for row in rows],
        "logprobs": [row.logprobs for row in rows] if options.logprobs else None,
        "env_mask": [row.mask for row in rows],
        # TRL hands these to the reward functions.
        "rollout_id": list(rollout_ids),
        "drop_reason": [member.reason for member in chosen],
        "rollfit_reward": [member.reward for member in chosen],
        "rollfit_metrics": batch_metrics(members, rows, layout),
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


def _last_row(member: Member, options: BatchOptions) -> Row:
    rows = [row for row in member.rows if row.trainable] or member.rows
    return rows[-1] if rows else minimal_row(options.pad_token_id)
