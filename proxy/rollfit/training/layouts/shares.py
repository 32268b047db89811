"""Order and pad samples so that no rank or micro-batch is empty or wholly masked.

A share is a micro-batch, or without a micro-batch size a rank. The samples with loss, then the
masked ones, then the padding are dealt to the shares like cards. So with two ranks, three samples
with loss (L) and two masked ones (m) become `L L m | L m padding`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rollfit.core.errors import ConfigError
from rollfit.core.record import Rollout
from rollfit.training.options import BatchOptions
from rollfit.training.samples import Sample, minimal_row
from rollfit.training.samples.groups import unused_uid


def deal(samples: Sequence[Sample], options: BatchOptions) -> tuple[list[Sample], Counter[str]]:
    """Samples that split into equal, contiguous shares, and counts of what that took.

    Each share has a token to train on, and each token that carries loss does so exactly once.
    """
    counts: Counter[str] = Counter()
    if options.ranks == 1 and options.micro_batch_size is None:
        return list(samples), counts
    trainable = [sample for sample in samples if sample.row.trainable]
    masked = [sample for sample in samples if not sample.row.trainable]
    shares, size = _shape(len(samples), options)
    if len(trainable) < shares:
        # Too few to go round. The masked rows have had their say in the advantages: keep those
        # that fit in place of padding.
        shares, size = _shape(len(trainable), options)
        while len(trainable) < shares:
            _split_largest(trainable, shares)
            counts["rows_split"] += 1
        room = shares * size - len(trainable)
        counts["rows_left_out"] = len(masked[room:])
        masked = masked[:room]
    deck = trainable + masked
    counts["rows_padding"] = shares * size - len(deck)
    deck += [_padding(samples, options)] * counts["rows_padding"]
    dealt = []
    for share in range(shares):
        dealt += deck[share::shares]
    return dealt, counts


def _shape(rows: int, options: BatchOptions) -> tuple[int, int]:
    """The number of shares, and the rows in each."""
    rows_per_rank = math.ceil(rows / options.ranks)
    size = options.micro_batch_size or rows_per_rank
    shares_per_rank = math.ceil(rows_per_rank / size)
    return options.ranks * shares_per_rank, size


def _padding(samples: Sequence[Sample], options: BatchOptions) -> Sample:
    # In a group of its own, padding moves no baseline even if the trainer computes advantages.
    uid = unused_uid("padding", {sample.uid for sample in samples})
    row = minimal_row(options.pad_token_id)
    return Sample(row, Rollout(rollout_id=""), uid, reward=0.0, advantage=0.0, reason="padding")


def _split_largest(trainable: list[Sample], shares: int) -> None:
    """Replace a sample by two with the same ids, which take half of its loss each."""
    loss_tokens = [sample.row.loss_tokens for sample in trainable]
    index = loss_tokens.index(max(loss_tokens))
    sample = trainable[index]
    trained = np.flatnonzero(sample.row.mask).tolist()
    if len(trained) < 2:
        raise ConfigError(
            f"The batch has {len(trainable)} tokens to train on, too few for {shares} "
            "micro-batches or ranks. Collect more rollouts for each step."
        )
    middle = trained[len(trained) // 2]
    trainable[index] = _with_loss_within(sample, slice(trained[0], middle))
    trainable.insert(index + 1, _with_loss_within(sample, slice(middle, trained[-1] + 1)))


def _with_loss_within(sample: Sample, within: slice) -> Sample:
    return replace(sample, row=replace(sample.row, loss_within=within))
