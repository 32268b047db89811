"""Samples as padded arrays under verl's names, in an order that splits evenly among ranks."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.training.logprobs import Temperatures, check_logprobs
from rollfit.training.options import BatchOptions, trainers_sampling
from rollfit.training.samples import Row, Sample, Samples, minimal_row, samples
from rollfit.training.samples.groups import unused_uid

Arrays = dict[str, NDArray[Any]]

_NO_POSITIONS = (
    "This batch has no position_ids, since a row has an image or other media, whose positions only "
    "the model knows. With Qwen-VL's M-RoPE, plain ones would train wrongly and raise nothing. Get "
    "them from the model, as docs/images.md shows."
)


@dataclass(frozen=True, eq=False)
class Batch:
    """Arrays with one entry for each row. There is at least one row, and no row is empty.

    `rows` has the same rows without padding, for what no array holds, such as `rows[0].images`.
    """

    arrays: Arrays
    metrics: dict[str, float]
    _temperatures: Temperatures = field(default=Temperatures(), repr=False)
    rows: Sequence[Row] = field(default=(), repr=False)

    def __getitem__(self, key: str) -> NDArray[Any]:
        if key == "position_ids" and key not in self.arrays:
            raise KeyError(_NO_POSITIONS)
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
    dealt, layout_counts = _deal(list(found), options)
    try:
        arrays = _tensors(dealt, options) | _labels(dealt)
    except MemoryError:
        width = options.max_prompt_tokens + options.max_response_tokens
        raise ConfigError(
            f"{len(dealt)} rows of {width} tokens do not fit in memory. Lower the widths, or "
            "build one step at a time."
        ) from None
    rows = [sample.row for sample in dealt]
    metrics = found.metrics_of(rows, layout_counts)
    return Batch(arrays, metrics, _temperatures(rows, options), rows)


def _tensors(dealt: Sequence[Sample], options: BatchOptions) -> Arrays:
    split = options.max_prompt_tokens  # prompts end at this column, and responses begin there
    attention = np.zeros((len(dealt), split + options.max_response_tokens), np.int64)
    ids = np.full_like(attention, options.pad_token_id)
    mask = np.zeros((len(dealt), options.max_response_tokens), np.int64)
    scores = np.zeros(mask.shape, np.float32)
    logprobs = np.zeros(mask.shape, np.float32)
    advantages = np.zeros(mask.shape, np.float32)
    turn_index = np.full_like(mask, -1)
    token_versions = np.full_like(mask, -1)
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
        token_versions[index, :length] = row.token_versions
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
        "weight_versions": token_versions,
        "weight_version_min": versions[:, 0].copy(),
        "weight_version_max": versions[:, 1].copy(),
    }
    if not options.logprobs:
        del tensors["rollout_log_probs"]
    if any(sample.row.has_media for sample in dealt):
        del tensors["position_ids"]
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


def _deal(samples: Sequence[Sample], options: BatchOptions) -> tuple[list[Sample], Counter[str]]:
    """Order and pad the samples so that no rank or micro-batch is empty or wholly masked.

    A share is a micro-batch, or without a micro-batch size a rank. The samples with loss, then the
    masked ones, then the padding are dealt to the shares like cards. So with two ranks, three
    samples with loss (L) and two masked ones (m) become `L L m | L m padding`.

    Each token that carries loss still does so exactly once. The counter says how many rows were
    added, split or left out.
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
