"""A step's validation numbers. They need no ids, and no check is made on them."""

from collections.abc import Iterable

from rollfit.core.record import Rollout
from rollfit.training.samples.faults import refusal_of
from rollfit.training.samples.members import is_validation
from rollfit.training.samples.metrics import score_means, spread


def validation_metrics(rollouts: Iterable[Rollout]) -> dict[str, float]:
    """Of the validation rollouts among these. With no reward at all, the reward has no entry."""
    count = dropped = truncated = 0
    rewards = []
    scores = []
    for rollout in filter(is_validation, rollouts):
        retried = {call.retry_of for call in rollout.calls}
        calls = [call for call in rollout.calls if call.mode != "judge" and call.id not in retried]
        count += 1
        dropped += not calls or refusal_of(calls) is not None
        truncated += any(call.outcome == "truncated" for call in calls)
        scores.append(rollout.scores)
        if rollout.reward is not None:
            rewards.append(rollout.reward)
    metrics: dict[str, float] = {
        "rollouts": count,
        "unrewarded": count - len(rewards),
        "dropped": dropped,
        "truncated": truncated,
        **score_means(scores),
        **spread("reward", rewards),
    }
    return {f"rollfit/val/{name}": value for name, value in metrics.items()}
