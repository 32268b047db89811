"""Which rows each of a step's updates gets, the actor's and the critic's.

verl cuts a step's rows into mini-batches of a fixed size, without a look at their masks. So more
rows would mean more updates, and a mini-batch with no loss would have a loss of NaN.

Here a mini-batch has that number of whole rollouts, whatever their rows. A masked row was in the
batch for its reward, so it is left out, unless it fills a mini-batch up to the size of the others.
"""

import math
import random
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import transfer_queue as tq
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from rollfit.training.plugin.steps import row_shares
from rollfit.training.verl.advantages import rows_by_rollout
from rollfit.training.verl.losses import allow_masked_micro_batches
from rollfit.training.verl.weights import wrap

_Update = Callable[..., Any]


def arrange_updates(trainer: Any) -> None:
    """Wrap the trainer's updates, once it has its workers. No hook of verl's comes before one."""
    config = trainer.config
    actors = trainer.actor_rollout_wg
    allow_masked_micro_batches(actors, config)
    actor = config.actor_rollout_ref.actor
    wrap(trainer, "_update_actor", partial(_update_actor, actor))
    wrap(actors, "update_actor", partial(_send, actors, "actor", actor))
    if trainer.use_critic:
        critics = trainer.critic_wg
        wrap(trainer, "_update_critic", _update_critic)
        wrap(critics, "train_mini_batch", partial(_send, critics, "train", config.critic))


def _in_mini_batches(rollouts: Sequence[Sequence[int]], size: int) -> list[list[int]]:
    """Share the rollouts evenly among as few mini-batches as hold them, and give each one's rows.

    Five rollouts at a size of 4 are mini-batches of three and two.
    """
    shares = np.array_split(range(len(rollouts)), math.ceil(len(rollouts) / size))
    return [[row for index in share for row in rollouts[index]] for share in shares]


def _in_verls_order(
    mini_batches: Sequence[list[int]], filler: Sequence[int], lengths: Sequence[int], ranks: int
) -> list[int]:
    """The first rank's part of each mini-batch, then the next rank's. All the filler is used."""
    with_loss = list(chain.from_iterable(mini_batches))
    size = (len(with_loss) + len(filler)) // len(mini_batches)
    work = calculate_workload(torch.tensor(lengths))
    # verl's balancing gives the heaviest rows a rank each, so this gives every rank some loss.
    work[with_loss] += work.max()
    unused = iter(filler)
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    for own in mini_batches:
        rows = [*own, *islice(unused, size - len(own))]
        shares = get_seqlen_balanced_partitions(work[rows].tolist(), ranks, equal_size=True)
        for of_rank, share in zip(by_rank, shares, strict=True):
            of_rank += [rows[place] for place in share]
    return list(chain.from_iterable(by_rank))


def _update_actor(
    actor: DictConfig, verls_own: _Update, batch: KVBatchMeta, metrics: dict[str, Any]
) -> KVBatchMeta:
    loss_tokens = _loss_tokens(batch)
    if any(loss_tokens):
        if _takes_a_mean_of_each_row(actor):
            _weigh_rollouts_alike(batch, loss_tokens)
        verls_own(batch, metrics)
    return batch


def _update_critic(verls_own: _Update, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
    if any(_loss_tokens(batch)):
        verls_own(batch, metrics)
    return batch


def _send(workers: Any, mesh: str, role: DictConfig, train: _Update, batch: KVBatchMeta) -> Any:
    """Send the workers the rows of their updates.

    The batch's `global_batch_size` stays a number of rollouts, so a mean over sequences is one over
    rollouts.
    """
    size = batch.extra_info["mini_batch_size"]
    loss_tokens = _loss_tokens(batch)
    with_loss = ([row for row in rows if loss_tokens[row]] for rows in rows_by_rollout(batch))
    rollouts = list(filter(None, with_loss))
    if role.shuffle:
        random.Random(role.data_loader_seed).shuffle(rollouts)
    mini_batches = _in_mini_batches(rollouts, size)

    ranks = max(workers._dispatch_info[mesh]) + 1
    # A critic may have only the older ppo_micro_batch_size, which its engine does not read.
    micro_batch = 1 if role.use_dynamic_bsz else role.ppo_micro_batch_size_per_gpu or 1
    rows_at_once = ranks * micro_batch
    rows_each = rows_at_once * math.ceil(max(size, *map(len, mini_batches)) / rows_at_once)
    missing = sum(rows_each - len(rows) for rows in mini_batches)
    filler = _masked_rows(batch, loss_tokens, missing)
    order = _in_verls_order(mini_batches, filler, [tag["seq_len"] for tag in batch.tags], ranks)

    arranged = batch.select_keys([batch.keys[row] for row in order])
    arranged.extra_info |= {"mini_batch_size": rows_each, "dataloader_kwargs": {"shuffle": False}}
    return train(arranged)


def _loss_tokens(batch: KVBatchMeta) -> list[int]:
    """Of each row, as verl counts them for its means: before rejection sampling."""
    masks = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=["loss_mask"])
    return [int(mask.sum()) for mask in masks["loss_mask"].unbind()]


def _masked_rows(batch: KVBatchMeta, loss_tokens: Sequence[int], count: int) -> list[int]:
    """The shortest masked rows. If it has too few, the batch gains copies of its shortest row.

    Those are marked as padding, which verl keeps out of its metrics and clears after the step.
    """
    by_length = sorted(range(len(batch)), key=lambda row: batch.tags[row]["seq_len"])
    masked = [row for row in by_length if not loss_tokens[row]][:count]
    keys = [f"pad{uuid.uuid4().hex}_0_0" for _ in range(count - len(masked))]
    if keys:
        shortest = by_length[0]
        copy = dict(tq.kv_batch_get([batch.keys[shortest]], batch.partition_id)[0])
        copy["response_mask"] = copy["loss_mask"] = torch.zeros_like(copy["loss_mask"])
        tags = [batch.tags[shortest] | {"is_padding": True} for _ in keys]
        copies = list_of_dict_to_tensordict([copy] * len(keys))
        tq.kv_batch_put(keys, batch.partition_id, copies, tags)
        masked += range(len(batch), len(batch) + len(keys))
        batch.keys += keys
        batch.tags += tags
    return masked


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
