"""A step's rows, as verl's own code cuts them into ranks and mini-batches."""

import random
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from verl.trainer.ppo.core_algos import agg_loss
from verl.utils.tensordict_utils import make_iterator

from rollfit.training.verl.updates import in_mini_batches

ROWS, SIZE, RANKS = 256, 32, 8


def step_with(rows_with_loss):
    """`mini_batches` holds each one's rows by rank."""
    draw = random.Random(rows_with_loss)
    lengths = [draw.randint(2, 4000) for _ in range(ROWS)]
    trained = set(draw.sample(range(ROWS), rows_with_loss))
    order = in_mini_batches(lengths, [row in trained for row in range(ROWS)], SIZE, RANKS)
    batch = TensorDict({"row": torch.tensor(order)}, batch_size=len(order))
    by_rank = [make_iterator(own, SIZE // RANKS, epochs=1) for own in batch.chunk(RANKS)]
    mini_batches = [[own["row"].tolist() for own in each] for each in zip(*by_rank, strict=True)]
    return SimpleNamespace(trained=trained, order=order, mini_batches=mini_batches)


@pytest.mark.parametrize("rows_with_loss", [1, 4, 8, 33, 100, 255, 256])
def test_each_row_with_loss_is_trained_once_and_no_mini_batch_is_empty(rows_with_loss):
    step = step_with(rows_with_loss)
    assert len(set(step.order)) == len(step.order)
    assert step.trained <= set(step.order)
    counts = []
    for mini_batch in step.mini_batches:
        by_rank = [len(step.trained.intersection(rows)) for rows in mini_batch]
        assert sum(map(bool, by_rank)) == min(rows_with_loss, RANKS)
        counts.append(sum(by_rank))
    assert max(counts) - min(counts) <= 1


def test_4_rows_of_256_on_8_ranks_are_one_update_with_their_mean_loss():
    step = step_with(4)
    (mini_batch,) = step.mini_batches
    masks = [torch.tensor([[row in step.trained] for row in rows]) for rows in mini_batch]
    tokens = sum(int(mask.sum()) for mask in masks)  # every engine adds these up over the ranks
    losses = [agg_loss(torch.ones(mask.shape), mask, "token-mean", RANKS, tokens) for mask in masks]
    assert torch.stack(losses).mean() == 1
