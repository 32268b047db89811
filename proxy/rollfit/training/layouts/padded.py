"""Samples as padded arrays, under verl's names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.training.layouts.shares import deal
from rollfit.training.options import BatchOptions
from rollfit.training.samples import Sample, batch_metrics, samples

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Batch:
    """Never empty, and with no empty row. Each array has one entry per row and needs no pickle."""

    arrays: Arrays
    metrics: dict[str, float]

    def __getitem__(self, key: str) -> NDArray[Any]:
        return self.arrays[key]

    def __len__(self) -> int:
        return len(self.arrays["uid"])


def build_batch(
    rollouts: Iterable[Rollout | PackedRollout], options: BatchOptions, *, step: int | None = None
) -> Batch:
    """The batch of `step`, or of all the rollouts given.

    Raises UntrainableError if too many were dropped, or none has a token to train on.
    """
    found = samples(rollouts, options, step=step)
    dealt, layout_counts = deal(list(found), options)
    try:
        arrays = _tensors(dealt, options) | _labels(dealt)
    except MemoryError:
        width = options.max_prompt_tokens + options.max_response_tokens
        raise ConfigError(
            f"{len(dealt)} rows of {width} tokens do not fit in memory. Lower the widths, or "
            "build one step at a time."
        ) from None
    rows = [sample.row for sample in dealt]
    return Batch(arrays, batch_metrics(found, rows, layout_counts))


def _tensors(dealt: Sequence[Sample], options: BatchOptions) -> Arrays:
    split = options.max_prompt_tokens  # prompts end at this column, and responses begin there
    attention = np.zeros((len(dealt), split + options.max_response_tokens), np.int64)
    ids = np.full_like(attention, options.pad_token_id)
    mask = np.zeros((len(dealt), options.max_response_tokens), np.int64)
    scores = np.zeros(mask.shape, np.float32)
    logprobs = np.zeros(mask.shape, np.float32)
    advantages = np.zeros(mask.shape, np.float32)
    for index, sample in enumerate(dealt):
        row = sample.row
        length = len(row.response)
        attended = slice(split - len(row.prompt), split + length)
        ids[index, attended] = row.prompt + row.response
        attention[index, attended] = 1
        mask[index, :length] = row.mask
        logprobs[index, :length] = row.logprobs
        trained = np.flatnonzero(mask[index])
        advantages[index, trained] = sample.advantage
        if trained.size:
            # GAE skips masked positions, and with them any reward that sits there.
            scores[index, trained[-1]] = sample.reward
        else:
            scores[index, length - 1] = sample.reward
    tensors: Arrays = {
        "prompts": ids[:, :split].copy(),
        "responses": ids[:, split:].copy(),
        "input_ids": ids,
        "attention_mask": attention,
        "position_ids": np.maximum(attention.cumsum(axis=1) - 1, 0),
        "response_mask": mask,
        "token_level_scores": scores,
        "rollout_log_probs": logprobs,
        "advantages": advantages,
        "is_drop_mask": np.array([sample.row.minimal for sample in dealt]),
    }
    if not options.logprobs:
        del tensors["rollout_log_probs"]
    return tensors


def _labels(dealt: Sequence[Sample]) -> Arrays:
    labels = {
        "uid": [sample.uid for sample in dealt],
        "group_id": [sample.rollout.group_id or "" for sample in dealt],
        "rollout_id": [sample.rollout.rollout_id for sample in dealt],
        "attempt_id": [sample.rollout.attempt_id or "" for sample in dealt],
        "drop_reason": [sample.reason or "" for sample in dealt],
    }
    return {key: np.array(values, dtype=np.str_) for key, values in labels.items()}
