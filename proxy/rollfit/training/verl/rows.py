"""Samples as verl's rows. Each has its rollout's reward, and what is needed to join it."""

from collections.abc import Sequence

from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput

from rollfit.core.record import Call
from rollfit.training.samples import Row, Sample, Samples


def training_rows(group: Samples, weight_version: int) -> list[list[AgentLoopOutput]]:
    """The rows of each rollout that is in the group."""
    return [
        [_training_row(sample, len(scored.calls), weight_version) for sample in samples]
        for scored in group.rollouts
        if (samples := group.of(scored))
    ]


def validation_row(
    calls: Sequence[Call], reward: float, weight_version: int, pad_token_id: int
) -> AgentLoopOutput:
    """One row with the reward, and with the last served call for verl's tables of generations."""
    own = [call for call in calls if call.mode != "judge"]
    served = [call for call in own if not call.is_drop]
    prompt = response = [pad_token_id]
    if served:
        prompt = served[-1].prompt_token_ids or prompt
        response = served[-1].choices[0].token_ids or response
    row = _row(prompt, response, [weight_version])
    row.reward_score = reward
    row.num_turns = len(own)
    return row


def _training_row(sample: Sample, calls: int, weight_version: int) -> AgentLoopOutput:
    versions = _versions(sample.row) or [weight_version]
    row = _row(sample.row.prompt.tolist(), sample.row.response.tolist(), versions)
    row.response_mask = sample.row.mask.tolist()
    row.response_logprobs = sample.row.logprobs.tolist()
    row.reward_score = sample.reward
    row.num_turns = calls
    row.extra_fields |= {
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
