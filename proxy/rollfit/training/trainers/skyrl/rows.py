"""Samples as SkyRL's step-wise rows: a rollout's are adjacent, and each has its whole reward."""

from collections.abc import Sequence
from typing import NamedTuple

from skyrl.train.generators.base import GeneratorOutput, TrajectoryID
from skyrl.train.generators.utils import get_rollout_metrics

from rollfit.training.options import BatchOptions
from rollfit.training.samples import Member, Row, minimal_row
from rollfit.training.samples.turns import is_cut


class Trajectory(NamedTuple):
    """SkyRL's word for a rollout."""

    id: TrajectoryID
    member: Member
    reward: float


Group = Sequence[tuple[TrajectoryID, Member]]


def rewarded(group: Group) -> list[Trajectory]:
    """A rollout that a server fault ended has no reward, and so leaves its group."""
    return [
        Trajectory(name, member, member.reward)
        for name, member in group
        if member.reward is not None
    ]


def for_training(group: Group) -> list[Trajectory]:
    """Those with a reward, and where they are too few, a masked one that changes no advantage.

    SkyRL stops if a prompt has no row. And it gives a lone rollout its raw reward as its advantage,
    where an equal beside it makes that 0.
    """
    kept = rewarded(group)
    left_out = [(name, member) for name, member in group if member.reward is None]
    if len(kept) > 1 or not left_out:
        return kept
    reward = kept[0].reward if kept else 0.0
    return [*kept, Trajectory(*left_out[0], reward)]


def generator_output(trajectories: Sequence[Trajectory], options: BatchOptions) -> GeneratorOutput:
    filler = minimal_row(options.pad_token_id)
    rows: list[Row] = []
    owners: list[Trajectory] = []
    is_last_step = []
    for trajectory in trajectories:
        own = trajectory.member.rows or [filler]
        rows += own
        owners += [trajectory] * len(own)
        is_last_step += [False] * (len(own) - 1) + [True]

    responses = [row.response.tolist() for row in rows]
    masks = [row.mask.tolist() for row in rows]
    rewards = [owner.reward for owner in owners]
    logprobs = None
    if options.logprobs:
        logprobs = [row.logprobs.tolist() for row in rows]
    return GeneratorOutput(
        prompt_token_ids=[row.prompt.tolist() for row in rows],
        response_ids=responses,
        loss_masks=masks,
        rewards=rewards,
        rollout_logprobs=logprobs,
        stop_reasons=list(map(_stop_reason, rows, owners)),
        trajectory_ids=[owner.id for owner in owners],
        is_last_step=is_last_step,
        rollout_metrics=get_rollout_metrics(responses, rewards, loss_masks=masks),
    )


def _stop_reason(row: Row, owner: Trajectory) -> str:
    if owner.member.reason is not None:
        return owner.member.reason
    if is_cut(row.entries[-1].turn.choice):
        return "length"
    return "stop"
