"""Samples as verl's rows. Each has its rollout's reward, and what is needed to join it."""

from collections.abc import Sequence
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput

from rollfit.core.record import Call, Rollout
from rollfit.training.samples import Row, Sample

# In a rollout's metadata: what verl's reward function returned that is no number.
TEXT_SCORES = "text_scores"


def validation_row(
    calls: Sequence[Call], reward: float, scores: dict[str, Any], weight_version: int
) -> AgentLoopOutput:
    """One row with the reward, and with the last served call for verl's tables of generations."""
    own = [call for call in calls if call.mode != "judge"]
    served = [call for call in own if not call.is_drop]
    prompt = served[-1].prompt_token_ids if served else None
    response = served[-1].choices[0].token_ids if served else None
    row = _row(prompt or [], response or [], [weight_version])
    row.reward_score = reward
    row.num_turns = len(own)
    row.extra_fields["reward_extra_info"] = scores
    return row


def scores_of(rollout: Rollout) -> dict[str, Any]:
    """verl's `reward_extra_info`, of which it makes validation's metrics and DAPO's filter."""
    scores = {**rollout.metadata.get(TEXT_SCORES, {}), **rollout.scores}
    scores.pop("reward", None)  # verl would count it beside the reward
    return scores


def training_row(
    sample: Sample, calls: int, weight_version: int, filtered_by: str | None
) -> AgentLoopOutput:
    """`filtered_by` is DAPO's metric."""
    versions = _versions(sample.row) or [weight_version]
    row = _row(sample.row.prompt.tolist(), sample.row.response.tolist(), versions)
    row.response_mask = sample.row.mask.tolist()
    row.response_logprobs = sample.row.logprobs.tolist()
    row.reward_score = sample.reward
    row.num_turns = calls
    scores = scores_of(sample.rollout)
    if filtered_by and sample.rollout.reward is None:
        scores.setdefault(filtered_by, sample.reward)  # a play that failed gave no scores
    elif filtered_by == "acc":
        scores.setdefault("acc", sample.rollout.reward)  # as verl names a function's bare score
    row.extra_fields |= {
        "reward_extra_info": scores,
        "rollout_id": sample.rollout.rollout_id,
        "turns": [(entry.place, entry.loss_tokens) for entry in sample.row.entries],
        "turn_rewards": list(sample.turn_rewards),
    }
    return row


def _versions(row: Row) -> list[int]:
    """Those known to have sampled it. A row with no turn has none."""
    versions = (each for entry in row.entries for each in entry.turn.weight_versions)
    return [version for version in versions if version is not None]


def _row(prompt: list[int], response: list[int], weight_versions: list[int]) -> AgentLoopOutput:
    """A row with no loss. verl's metrics fail on a row that lacks these extra fields."""
    return AgentLoopOutput(
        prompt_ids=prompt,
        response_ids=response,
        response_mask=[0] * len(response),
        metrics=AgentLoopMetrics(),
        extra_fields={
            "reward_extra_info": {},
            "min_global_steps": min(weight_versions),
            "max_global_steps": max(weight_versions),
        },
    )
