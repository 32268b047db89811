"""SkyRL's own KL penalty, estimator and loss reduction, run on rollouts in place of rows.

With step-wise rows SkyRL reads all of these off a rollout's last row, or takes each row for a
rollout. So a rollout's responses are joined into one, and SkyRL's code for plain trajectories runs
on that. As there, the tokens without loss between the replies have their places in it.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.train.trainer import RayPPOTrainer

from rollfit.training.plugin.joining import Join
from rollfit.training.samples import Row
from rollfit.training.skyrl.refusals import ESTIMATORS_BY_GROUP
from rollfit.training.skyrl.rows import RewardedRollout, rows_of

Boundaries = Sequence[tuple[int, int]]

# A job has only some of these.
_OF_EACH_TOKEN = ("loss_mask", "values", "action_log_probs", "base_action_log_probs")


class JoinedStep:
    """A step with one line for each rollout. It takes and gives tensors in the rows' shape."""

    def __init__(
        self, trainer: RayPPOTrainer, rows: TrainingInputBatch, rollouts: Sequence[RewardedRollout]
    ) -> None:
        # The copy shares the trainer's metrics and its KL controller.
        self._plain = copy.copy(trainer)
        self._plain.cfg = copy.deepcopy(trainer.cfg)
        self._plain.cfg.generator.step_wise_trajectories = False
        self._rollouts = rollouts
        self._first_rows = list(accumulate((len(rows_of(each)) for each in rollouts), initial=0))
        self._join = self._join_of(rows["response_mask"])
        self._mask = self._join.mask.flip(-1)  # SkyRL pads on the left
        self._batch = self._batch_of(rows)

    def advantages_and_returns(self) -> tuple[torch.Tensor, torch.Tensor]:
        batch = self._batch
        if self._plain.cfg.trainer.algorithm.use_kl_in_reward:
            batch = RayPPOTrainer.apply_reward_kl_penalty(self._plain, batch)
        if self._mask.sum() < 2:  # SkyRL raises where it cannot whiten
            batch["advantages"] = batch["returns"] = torch.zeros(self._mask.shape)
        else:
            batch = RayPPOTrainer.compute_advantages_and_returns(self._plain, batch)
        for name in ("advantages", "returns"):
            batch[name] = batch[name] * self._is_compared()[:, None]
        self._batch = batch
        return self._in_rows(batch["advantages"]), self._in_rows(batch["returns"])

    def single_advantages(self) -> dict[str, float]:
        """By rollout id, each advantage that is the same on all of its rollout's tokens."""
        if self._plain.cfg.trainer.algorithm.advantage_batch_normalize:
            return {}  # SkyRL has yet to shift and scale them
        known = {}
        for index, each in enumerate(self._rollouts):
            values = self._batch["advantages"][index][self._mask[index]].unique()
            if len(values) == 1:
                known[each.scored.rollout.rollout_id] = float(values)
        return known

    def normalized_advantages(self, *of_rows: Boundaries) -> torch.Tensor:
        """SkyRL applies its `loss_reduction` by scaling the advantages of each mini-batch."""
        line_at = {row: line for line, row in enumerate(self._first_rows)}
        of_lines = [[(line_at[start], line_at[end]) for start, end in each] for each in of_rows]
        batch = RayPPOTrainer._normalize_advantages(self._plain, self._batch, *of_lines)
        return self._in_rows(batch["advantages"])

    def _join_of(self, response_mask: torch.Tensor) -> Join:
        """SkyRL's padding rows are in no rollout, and a rollout with no reward has no token."""
        masks = response_mask.clone()
        turns: list[list[tuple[int, int]]] = []
        for each in self._rollouts:
            if each.scored.reward is None:
                masks[len(turns)] = 0
                turns.append([])
                continue
            for row in rows_of(each):
                own = masks[len(turns)].nonzero().flatten()
                masks[len(turns), own[len(row.response) :]] = 0  # a blank image's: see images.py
                turns.append(_turns_of(row))
        rollouts = [range(start, end) for start, end in pairwise(self._first_rows)]
        return Join(rollouts, masks.unbind(), turns)

    def _batch_of(self, rows: TrainingInputBatch) -> TrainingInputBatch:
        rewards = self._join.token_rewards(
            [each.reward for each in self._rollouts],
            [each.scored.turn_rewards for each in self._rollouts],
        )
        batch = TrainingInputBatch({"response_mask": self._mask.long()})
        batch["rewards"] = self._on_the_right(rewards)
        for name in _OF_EACH_TOKEN:
            batch[name] = None
            if rows[name] is not None:
                batch[name] = self._on_the_right(self._join.joined(rows[name].unbind()))
        batch.metadata = {
            "uids": [each.id.instance_id for each in self._rollouts],
            "avg_response_length": self._mask.sum().item() / len(self._rollouts),
        }
        return batch

    def _is_compared(self) -> torch.Tensor:
        """False for a rollout that has lost its group, whose reward SkyRL would use as it is."""
        cfg = self._plain.cfg
        by_group = cfg.trainer.algorithm.advantage_estimator in ESTIMATORS_BY_GROUP
        least = min(cfg.generator.n_samples_per_prompt, 2) if by_group else 1
        uids = self._batch.metadata["uids"]
        sizes = Counter(uids)
        return torch.tensor([sizes[uid] >= least for uid in uids])

    def _on_the_right(self, joined: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(joined).masked_scatter(self._mask, joined[self._join.mask])

    def _in_rows(self, lines: torch.Tensor) -> torch.Tensor:
        joined = torch.zeros_like(lines).masked_scatter(self._join.mask, lines[self._mask])
        return torch.stack(self._join.in_rows(joined))


def _turns_of(row: Row) -> list[tuple[int, int]]:
    """Each turn's place, and the number of its tokens with those that led up to it."""
    if row.minimal:
        return [(0, 1)]
    ends = [row.span(entry).stop for entry in row.entries]
    lengths = [end - start for start, end in pairwise([0, *ends])]
    return [(entry.place, length) for entry, length in zip(row.entries, lengths, strict=True)]
