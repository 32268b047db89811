"""A step's rows, worked out from what the agents saw, without rollfit and without SkyRL."""

import statistics
from typing import NamedTuple

import pytest
import torch

from tests.peers.figures import shown_as_logged
from tests.peers.skyrl.agent import REWARDS
from tests.peers.skyrl.jobs import FAILURE_REWARD

PAD = 2  # SmolLM2's


class Row(NamedTuple):
    prompt: list
    response: list
    mask: list
    advantage: float


def rows_of_group(plays):
    """GRPO's advantage with one vote for each rollout that no server or environment failed."""
    voters = [play for play in plays if play["role"] not in ("fault", "early_crash")]
    rewards = [REWARDS.get(play["role"], FAILURE_REWARD) for play in voters]
    if len(voters) < 2:
        return _rows(voters[0]["calls"] if voters else [], 0)
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards) + 1e-6
    advantages = [(reward - mean) / spread for reward in rewards]
    scored = zip(voters, advantages, strict=True)
    return [row for play, advantage in scored for row in _rows(play["calls"], advantage)]


def _rows(calls, advantage):
    rows = []
    for prompt, reply, loss in calls:
        so_far = rows[-1].prompt + rows[-1].response if rows else None
        if so_far is None or prompt[: len(so_far)] != so_far:
            rows.append(Row(prompt, [], [], advantage))
            so_far = prompt
        observation = prompt[len(so_far) :]
        rows[-1].response.extend(observation + reply)
        rows[-1].mask.extend([0] * len(observation) + [int(loss)] * len(reply))
    return rows or [Row([PAD], [PAD], [0], advantage)]


def groups_in(batch):
    """SkyRL pads prompt and response together, on the left."""
    rows = []
    for index in range(len(batch)):
        ids = batch["sequences"][index][batch["attention_mask"][index] == 1].tolist()
        real = batch["response_mask"][index] == 1
        length = int(real.sum())
        (advantage,) = batch["advantages"][index][real].unique().tolist()
        mask = batch["loss_mask"][index][real].int().tolist()
        rows.append(Row(ids[:-length], ids[-length:], mask, advantage))
    return [rows[start:end] for start, end in batch.metadata["policy_prompt_boundaries"]]


def check_batch(batch, plays):
    """Its rows are those of `plays`, and any row that SkyRL added has no loss."""
    tasks = {play["task"] for play in plays}
    groups = [rows_of_group([play for play in plays if play["task"] == task]) for task in tasks]
    expected = [row for group in sorted(map(sorted, groups)) for row in group]
    found = [row for group in sorted(map(sorted, groups_in(batch))) for row in group]
    assert [row[:3] for row in found] == [row[:3] for row in expected]
    advantages = [row.advantage for row in expected]
    assert [row.advantage for row in found] == pytest.approx(advantages, abs=1e-5)
    assert batch["loss_mask"].sum() == sum(sum(row.mask) for row in expected)


def logprob_gaps(batch):
    """Between the trainer's own forward pass and the server, on the tokens with loss."""
    gaps = torch.abs(batch["action_log_probs"] - batch["rollout_logprobs"])
    return gaps[batch["loss_mask"] == 1]


def check_shown(job, store, step):
    """The viewer has the figures that SkyRL logged, and the advantages of its batch."""
    run = f"skyrl/{job.settings.get('trainer.run_name', 'test_run')}"
    lines = shown_as_logged(store, run, step, job.logged()[step])
    rows = [row for group in groups_in(job.batch(step)) for row in group]
    trained = {round(row.advantage, 4) for row in rows if any(row.mask)}
    assert {round(line.advantage, 4) for line in lines if line.trained} == trained
