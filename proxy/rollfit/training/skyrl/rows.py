"""Samples as SkyRL's step-wise rows: a rollout's are adjacent, and each has its whole reward."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from skyrl.backends.skyrl_train.utils.routed_experts import compact_routed_expert_indices
from skyrl.train.generators.base import GeneratorOutput, TrajectoryID
from skyrl.train.generators.utils import get_rollout_metrics

from rollfit.training.options import BatchOptions
from rollfit.training.plugin.experts import routes_of
from rollfit.training.samples import Row, ScoredRollout, minimal_row
from rollfit.training.samples.turns import is_cut


class RewardedRollout(NamedTuple):
    """A rollout as SkyRL gets it, under the id that SkyRL gave it."""

    id: TrajectoryID
    scored: ScoredRollout
    reward: float


Group = Sequence[tuple[TrajectoryID, ScoredRollout]]


def rewarded(group: Group) -> list[RewardedRollout]:
    """A rollout that a server fault ended has no reward, and so leaves its group."""
    return [
        RewardedRollout(name, scored, scored.reward)
        for name, scored in group
        if scored.reward is not None
    ]


def for_training(group: Group) -> list[RewardedRollout]:
    """The rollouts that have a reward. SkyRL stops if a prompt has no row, so else a masked one."""
    return rewarded(group) or [RewardedRollout(*group[0], reward=0.0)]


def rows_of(rollout: RewardedRollout, pad_token_id: int = 0) -> Sequence[Row]:
    return rollout.scored.rows or [minimal_row(pad_token_id)]


def generator_output(
    rollouts: Sequence[RewardedRollout],
    options: BatchOptions,
    stand_in_route: NDArray[np.uint8] | None = None,
) -> GeneratorOutput:
    """With `stand_in_route`, each row has its routed experts."""
    rows: list[Row] = []
    owners: list[RewardedRollout] = []
    is_last_step = []
    for owner in rollouts:
        own = rows_of(owner, options.pad_token_id)
        rows += own
        owners += [owner] * len(own)
        is_last_step += [False] * (len(own) - 1) + [True]

    responses = [row.response.tolist() for row in rows]
    masks = [row.mask.tolist() for row in rows]
    rewards = [owner.reward for owner in owners]
    logprobs = None
    if options.logprobs:
        logprobs = [row.logprobs.tolist() for row in rows]
    routes = None
    if stand_in_route is not None:
        routes = [compact_routed_expert_indices(routes_of(row, stand_in_route)) for row in rows]
    return GeneratorOutput(
        prompt_token_ids=[row.prompt.tolist() for row in rows],
        response_ids=responses,
        loss_masks=masks,
        rewards=rewards,
        rollout_logprobs=logprobs,
        rollout_expert_indices=routes,
        stop_reasons=list(map(_stop_reason, rows, owners)),
        trajectory_ids=[owner.id for owner in owners],
        is_last_step=is_last_step,
        rollout_metrics=get_rollout_metrics(responses, rewards, loss_masks=masks),
    )


def _stop_reason(row: Row, owner: RewardedRollout) -> str:
    if owner.scored.reason is not None:
        return owner.scored.reason
    if is_cut(row.entries[-1].turn.choice):
        return "length"
    return "stop"
