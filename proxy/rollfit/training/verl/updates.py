"""Which rows each of a step's updates gets.

verl cuts a step's rows into ranks, and each rank's into mini-batches, without a look at their
masks. It divides a mini-batch's loss by its tokens with loss, on all ranks together. So where there
are few they weigh too much, and where there are none the loss is NaN.

A masked row is in the batch for its reward. Once the advantages are known, it can be left out.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import transfer_queue as tq
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

from rollfit.training.plugin.steps import row_shares


def update_actor(
    trainer: Any, verls_own: Callable[..., Any], batch: KVBatchMeta, metrics: dict[str, Any]
) -> KVBatchMeta:
    """In place of the trainer's `_update_actor`. By now verl has padded the batch."""
    config = trainer.config.actor_rollout_ref
    masks = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=["response_mask"])
    loss_tokens = [int(mask.sum()) for mask in masks["response_mask"].unbind()]
    if not any(loss_tokens):
        return batch
    if _takes_a_mean_of_each_row(config.actor):
        _weigh_rollouts_alike(batch, loss_tokens)
    order = in_mini_batches(
        [tag["seq_len"] for tag in batch.tags],
        [tokens > 0 for tokens in loss_tokens],
        size=config.actor.ppo_mini_batch_size * config.rollout.n,
        ranks=max(trainer.actor_rollout_wg._dispatch_info["actor"]) + 1,
    )
    verls_own(batch.select_keys([batch.keys[index] for index in order]), metrics)
    return batch


def in_mini_batches(
    lengths: Sequence[int], has_loss: Sequence[bool], size: int, ranks: int
) -> list[int]:
    """The rows to train on, in verl's order: the first rank's mini-batches, then the next rank's.

    The rows with loss are shared evenly among as few mini-batches as hold them, and the shortest
    masked rows fill those up.
    """
    trained = [index for index, loss in enumerate(has_loss) if loss]
    masked = [index for index, loss in enumerate(has_loss) if not loss]
    filler = iter(sorted(masked, key=lengths.__getitem__))
    work = calculate_workload(torch.tensor(lengths))
    # verl's balancing gives the heaviest rows a rank each, so this gives every rank some loss.
    work[trained] += work.max()
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    for own in np.array_split(trained, math.ceil(len(trained) / size)):
        rows = [*own.tolist(), *islice(filler, size - len(own))]
        shares = get_seqlen_balanced_partitions(work[rows].tolist(), ranks, equal_size=True)
        for of_rank, share in zip(by_rank, shares, strict=True):
            of_rank += [rows[place] for place in share]
    return list(chain.from_iterable(by_rank))


def _takes_a_mean_of_each_row(actor: DictConfig) -> bool:
    always_does = actor.policy_loss.loss_mode in ("sapo", "geo_mean")
    return always_does or actor.loss_agg_mode == "seq-mean-token-mean"


def _weigh_rollouts_alike(batch: KVBatchMeta, loss_tokens: Sequence[int]) -> None:
    rollouts = [key.rsplit("_", 1)[0] for key in batch.keys]  # a key is UID_SESSION_ROW
    fields = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=["advantages"])
    shares = row_shares(rollouts, loss_tokens)
    scaled = [row * share for row, share in zip(fields["advantages"].unbind(), shares, strict=True)]
    fields["advantages"] = torch.nested.as_nested_tensor(scaled, layout=torch.jagged)
    tq.kv_batch_put(batch.keys, batch.partition_id, fields)
