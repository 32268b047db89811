"""TRL: what a `rollout_func` returns, and the reward function that goes with it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rollfit.core.errors import ConfigError
from rollfit.core.record import Rollout
from rollfit.training.options import BatchOptions
from rollfit.training.samples import Member, Row, Sample, batch_metrics, minimal_row, samples


def rollout_rows(
    rollouts: Iterable[Rollout], rollout_ids: Sequence[str], options: BatchOptions
) -> dict[str, Any]:
    """One row for each of `rollout_ids`, in that order, since TRL groups rows by position.

    A rollout with several rows gives the last that carries loss, and one with several attempts the
    last that has a reward. With no reward it gives a minimal row and None, which TRL leaves out of
    the group. The drop rate and the metrics are those of all `rollouts`.
    """
    found = samples(rollouts, options)
    members = _members_named(rollout_ids, found.members)
    candidates = [found.of(member) for member in members]
    rows = [_one_row(each, options) for each in candidates]
    left_out = sum(len(each[1:]) for each in candidates)
    logprobs = None
    if options.logprobs:
        logprobs = [row.logprobs for row in rows]
    return {
        "prompt_ids": [row.prompt for row in rows],
        "completion_ids": [row.response for row in rows],
        "logprobs": logprobs,
        "env_mask": [row.mask for row in rows],
        # TRL hands these to the reward functions.
        "rollout_id": list(rollout_ids),
        "drop_reason": [member.reason for member in members],
        "rollfit_reward": [member.reward for member in members],
        "rollfit_metrics": batch_metrics(found, rows, Counter(rows_left_out=left_out)),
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


def _members_named(rollout_ids: Sequence[str], members: Sequence[Member]) -> list[Member]:
    rewarded_last = sorted(members, key=lambda member: member.reward is not None)
    by_id = {member.rollout.rollout_id: member for member in rewarded_last}
    if missing := [name for name in rollout_ids if name not in by_id]:
        raise ConfigError(
            f"{len(missing)} of the ids, such as {missing[0]!r}, name no finished training "
            "rollout. Finish each one, with a reward of None if its agent died."
        )
    return [by_id[name] for name in rollout_ids]


def _one_row(candidates: Sequence[Sample], options: BatchOptions) -> Row:
    if not candidates:
        return minimal_row(options.pad_token_id)
    for sample in reversed(candidates):
        if sample.row.trainable:
            return sample.row
    return candidates[-1].row
