"""Samples as verl's rows.

verl's GRPO reads a rollout's reward off its last row, so each rollout has one vote. It reads the
advantage of all the rollout's rows off that row too, at its first token with loss.
"""

from collections.abc import Sequence

from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput

from rollfit.core.record import Call
from rollfit.training.samples import Row, Samples


def training_rows(group: Samples, weight_version: int) -> list[list[AgentLoopOutput]]:
    """The rows of each rollout that is in the group."""
    voters = [scored for scored in group.rollouts if group.of(scored)]
    rollouts = []
    for scored in voters:
        rows = []
        # A masked last row would zero the advantage of all the others.
        for sample in sorted(group.of(scored), key=lambda each: each.row.trainable):
            reward = sample.reward
            if len(voters) == 1:
                reward = 0.0  # verl takes a lone rollout's reward for its advantage
            versions = _versions(sample.row) or [weight_version]
            row = _row(sample.row.prompt.tolist(), sample.row.response.tolist(), versions)
            row.response_mask = sample.row.mask.tolist()
            row.response_logprobs = sample.row.logprobs.tolist()
            row.reward_score = reward
            row.num_turns = len(scored.calls)
            rows.append(row)
        rollouts.append(rows)
    return rollouts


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
