"""Samples as padded arrays, under verl's names."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.training.layouts.logprobs import Temperatures, check_logprobs
from rollfit.training.layouts.shares import deal
from rollfit.training.options import BatchOptions, trainers_sampling
from rollfit.training.samples import Row, Sample, Samples, samples

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Batch:
    """Never empty, and with no empty row. Each array has one entry per row and needs no pickle."""

    arrays: Arrays
    metrics: dict[str, float]
    _temperatures: Temperatures = field(default=Temperatures(), repr=False)

    def __getitem__(self, key: str) -> NDArray[Any]:
        return self.arrays[key]

    def __len__(self) -> int:
        return len(self.arrays["uid"])

    def check_logprobs(self, logprobs: Any, *, tolerance: float = 0.05) -> float:
        """The mean gap between the trainer's logprobs of `responses` and the server's.

        Only tokens with loss count. Above `tolerance`, LogprobError names the likely cause.
        """
        return check_logprobs(self.arrays, logprobs, tolerance, self._temperatures)


def build_batch(
    rollouts: Iterable[Rollout | PackedRollout], options: BatchOptions, *, step: int | None = None
) -> Batch:
    """The batch of `step`, or of all the rollouts given.

    Raises UntrainableError if too many were dropped, or none has a token to train on.
    """
    return batch_of(samples(rollouts, options, step=step))


def batch_of(found: Samples) -> Batch:
    options = found.options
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
    return Batch(arrays, found.metrics_of(rows, layout_counts), _temperatures(rows, options))


def _tensors(dealt: Sequence[Sample], options: BatchOptions) -> Arrays:
    split = options.max_prompt_tokens  # prompts end at this column, and responses begin there
    attention = np.zeros((len(dealt), split + options.max_response_tokens), np.int64)
    ids = np.full_like(attention, options.pad_token_id)
    mask = np.zeros((len(dealt), options.max_response_tokens), np.int64)
    scores = np.zeros(mask.shape, np.float32)
    logprobs = np.zeros(mask.shape, np.float32)
    advantages = np.zeros(mask.shape, np.float32)
    turn_index = np.full_like(mask, -1)
    for index, sample in enumerate(dealt):
        row = sample.row
        prompt, response = row.prompt, row.response
        length = len(response)
        ids[index, split - len(prompt) : split] = prompt
        ids[index, split : split + length] = response
        attention[index, split - len(prompt) : split + length] = 1
        mask[index, :length] = row.mask
        logprobs[index, :length] = row.logprobs
        turn_index[index, :length] = row.turn_index
        scores[index, :length] = sample.token_rewards
        advantages[index, np.flatnonzero(mask[index, :length])] = sample.advantage
    positions = attention.cumsum(axis=1)
    positions -= 1
    versions = np.array([sample.row.weight_versions for sample in dealt], np.int64)
    tensors: Arrays = {
        "prompts": ids[:, :split].copy(),
        "responses": ids[:, split:].copy(),
        "input_ids": ids,
        "attention_mask": attention,
        "position_ids": np.maximum(positions, 0, out=positions),
        "response_mask": mask,
        "token_level_scores": scores,
        "rollout_log_probs": logprobs,
        "advantages": advantages,
        "is_drop_mask": np.array([sample.row.minimal for sample in dealt]),
        "turn_index": turn_index,
        "weight_version_min": versions[:, 0].copy(),
        "weight_version_max": versions[:, 1].copy(),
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
        "model": [sample.row.model for sample in dealt],
    }
    return {key: np.array(values, dtype=np.str_) for key, values in labels.items()}


def _temperatures(rows: Sequence[Row], options: BatchOptions) -> Temperatures:
    trainers = None
    if (sampling := trainers_sampling(options)) is not None:
        trainers = sampling.get("temperature", 1.0)
    return Temperatures(tuple(map(_temperature, rows)), trainers)


def _temperature(row: Row) -> float:
    for entry in row.entries:
        temperature = (entry.turn.call.sampling or {}).get("temperature")
        if entry.carries_loss and isinstance(temperature, int | float):
            return temperature
    return math.nan
