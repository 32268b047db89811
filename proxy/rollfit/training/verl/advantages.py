"""verl's own advantages, computed over rollouts in place of rows.

verl takes each row for a whole rollout. So its KL penalty, its rollout correction and its estimator
are given each rollout's rows joined, and their results are cut back into rows.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import transfer_queue as tq
from omegaconf import DictConfig
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl import DataProto
from verl.trainer.ppo.ray_trainer import apply_kl_penalty, compute_advantage
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch

from rollfit.training.plugin.joining import Join
from rollfit.training.verl.refusals import ESTIMATORS_BY_GROUP

# A job has only some of these.
_OF_EACH_TOKEN = ("rollout_log_probs", "old_log_probs", "ref_log_prob", "values")
_RESULTS = ("advantages", "returns", "response_mask", "rollout_is_weights")


def add_advantages(
    trainer: Any, batch: KVBatchMeta, metrics: dict[str, Any]
) -> tuple[KVBatchMeta, dict[str, float]]:
    """In place of the trainer's `_compute_advantage`.

    Also returns, by rollout id, each advantage that is the same on all of its rollout's tokens.
    """
    wanted = ["uid", "extra_fields", "response_mask", "rm_scores", *_OF_EACH_TOKEN]
    fields = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=wanted)
    join, data = _joined(fields, rows_by_rollout(batch))
    algorithm = trainer.config.algorithm
    if algorithm.use_kl_in_reward:
        data, found = apply_kl_penalty(data, trainer.kl_ctrl_in_reward, algorithm.kl_penalty)
        metrics.update(found)
    correction = algorithm.get("rollout_correction")
    is_corrected = correction is not None and not correction.get("bypass_mode")
    if is_corrected and "rollout_log_probs" in data.batch and join.mask.any():
        data, found = compute_rollout_correction_and_add_to_batch(data, correction)
        metrics.update(found)
    _estimate(data, trainer.config)

    results = {name: join.in_rows(data.batch[name]) for name in _RESULTS if name in data.batch}
    if algorithm.use_kl_in_reward:  # for verl's metrics, in which each row has the whole score
        penalties = data.batch["token_level_rewards"] - data.batch["token_level_scores"]
        rewards = map(torch.add, fields["rm_scores"].unbind(), join.in_rows(penalties))
        results["token_level_rewards"] = list(rewards)
    nested = {
        name: torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        for name, rows in results.items()
    }
    batch = tq.kv_batch_put(batch.keys, batch.partition_id, TensorDict(nested, len(batch)))
    return batch, _single_advantages(data, trainer.config)


def rows_by_rollout(batch: KVBatchMeta) -> list[list[int]]:
    """The rows of each rollout, by their index in the batch. A group's rollouts stand together."""
    rows: dict[str, list[int]] = {}
    for index, (key, tag) in enumerate(zip(batch.keys, batch.tags, strict=True)):
        if not tag.get("is_padding"):
            rows.setdefault(key.rsplit("_", 1)[0], []).append(index)  # a key is UID_SESSION_ROW
    return [rows[rollout] for rollout in sorted(rows)]


def _joined(fields: TensorDict, rollouts: Sequence[list[int]]) -> tuple[Join, DataProto]:
    """The batch as verl's older trainer would hold it, with one padded line for each rollout."""
    notes, uids = list(fields["extra_fields"]), list(fields["uid"])
    scores = fields["rm_scores"].unbind()
    join = Join(rollouts, fields["response_mask"].unbind(), [note["turns"] for note in notes])
    firsts = [rows[0] for rows in rollouts]  # every row has its rollout's reward
    tensors = {
        name: join.joined(fields[name].unbind()) for name in _OF_EACH_TOKEN if name in fields
    }
    tensors["response_mask"] = join.mask.long()
    tensors["token_level_scores"] = tensors["token_level_rewards"] = join.token_rewards(
        [float(scores[row].sum()) for row in firsts], [notes[row]["turn_rewards"] for row in firsts]
    )
    names = {
        "uid": [uids[row] for row in firsts],
        "rollout_id": [notes[row]["rollout_id"] for row in firsts],
    }
    return join, DataProto.from_dict(tensors, names)


def _estimate(data: DataProto, config: DictConfig) -> None:
    """Add `advantages` and `returns`. Both are 0 for a rollout that has lost all its group."""
    algorithm = config.algorithm
    group_size = config.actor_rollout_ref.rollout.n
    compared = list(range(len(data)))
    if algorithm.adv_estimator in ESTIMATORS_BY_GROUP and group_size > 1:
        # verl would take a lone rollout's reward for its advantage.
        uids = data.non_tensor_batch["uid"]
        sizes = Counter(uids)
        compared = [index for index in compared if sizes[uids[index]] > 1]
    for name in ("advantages", "returns"):
        data.batch[name] = torch.zeros_like(data.batch["token_level_rewards"])
    if data.batch["response_mask"][compared].sum() < 2:
        return  # verl raises where it cannot whiten
    estimated = compute_advantage(
        data.select_idxs(compared),
        algorithm.adv_estimator,
        gamma=algorithm.gamma,
        lam=algorithm.lam,
        num_repeat=group_size,
        norm_adv_by_std_in_grpo=algorithm.norm_adv_by_std_in_grpo,
        config=algorithm,
    )
    for name in ("advantages", "returns"):
        data.batch[name][compared] = estimated.batch[name].float()


def _single_advantages(data: DataProto, config: DictConfig) -> dict[str, float]:
    distillation = config.distillation
    if distillation.enabled and not distillation.distillation_loss.use_task_rewards:
        return {}  # the loss does not use them
    known = {}
    for index, rollout_id in enumerate(data.non_tensor_batch["rollout_id"]):
        has_loss = data.batch["response_mask"][index].bool()
        values = data.batch["advantages"][index][has_loss].unique()
        if len(values) == 1:
            known[rollout_id] = float(values)
    return known
