"""Build padded arrays, under verl's names, from finished rollouts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollfit.core.errors import ConfigError
from rollfit.core.record import Rollout
from rollfit.training.groups import advantages, group_members, unused_uid
from rollfit.training.layout import Entry, arrange
from rollfit.training.members import select_members
from rollfit.training.metrics import batch_metrics
from rollfit.training.options import BatchOptions
from rollfit.training.rows import minimal_row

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
    rollouts: Iterable[Rollout], options: BatchOptions, *, step: int | None = None
) -> Batch:
    """The batch of `step`, or of all the rollouts given.

    Raises UntrainableError if too many were dropped, or none has a token to train on.
    """
    members = select_members(rollouts, options, step)
    groups = group_members(members)
    entries = [
        Entry(row, member.rollout, uid, member.reward or 0.0, advantage, member.reason or "")
        for uid, group in groups.items()
        for member, advantage in zip(group, advantages(group, options.normalize_std), strict=True)
        for row in member.rows
    ]
    # In a group of its own, padding moves no baseline even if the trainer computes advantages.
    uid = unused_uid("padding", groups)
    padding = Entry(
        minimal_row(options.pad_token_id), Rollout(rollout_id=""), uid, reason="padding"
    )
    layout: Counter[str] = Counter()
    entries = arrange(entries, padding, options, layout)
    try:
        arrays = _tensors(entries, options) | _labels(entries)
    except MemoryError:
        width = options.max_prompt_tokens + options.max_response_tokens
        raise ConfigError(
            f"{len(entries)} rows of {width} tokens do not fit in memory. Lower the widths, or "
            "build one step at a time."
        ) from None
    return Batch(arrays, batch_metrics(members, [entry.row for entry in entries], layout))


def _tensors(entries: Sequence[Entry], options: BatchOptions) -> Arrays:
    split, width = options.max_prompt_tokens, options.max_response_tokens
    attention = np.zeros((len(entries), split + width), np.int64)
    ids = np.full_like(attention, options.pad_token_id)
    mask = np.zeros((len(entries), width), np.int64)
    scores, logprobs, advantage = (np.zeros(mask.shape, np.float32) for _ in range(3))
    for index, entry in enumerate(entries):
        row, length = entry.row, len(entry.row.response)
        attended = slice(split - len(row.prompt), split + length)
        ids[index, attended] = row.prompt + row.response
        attention[index, attended] = 1
        mask[index, :length] = row.mask
        logprobs[index, :length] = row.logprobs
        trained = np.flatnonzero(mask[index])
        advantage[index, trained] = entry.advantage
        # GAE skips masked positions, and with them any reward that sits there.
        scores[index, trained[-1] if trained.size else length - 1] = entry.reward
    return {
        "prompts": ids[:, :split].copy(),
        "responses": ids[:, split:].copy(),
        "input_ids": ids,
        "attention_mask": attention,
        "position_ids": np.maximum(attention.cumsum(axis=1) - 1, 0),
        "response_mask": mask,
        "token_level_scores": scores,
        **({"rollout_log_probs": logprobs} if options.logprobs else {}),
        "advantages": advantage,
        "is_drop_mask": np.array([entry.row.minimal for entry in entries]),
    }


def _labels(entries: Sequence[Entry]) -> Arrays:
    labels = {
        "uid": [entry.uid for entry in entries],
        "group_id": [entry.rollout.group_id or "" for entry in entries],
        "rollout_id": [entry.rollout.rollout_id for entry in entries],
        "attempt_id": [entry.rollout.attempt_id or "" for entry in entries],
        "drop_reason": [entry.reason for entry in entries],
    }
    return {key: np.array(values, dtype=np.str_) for key, values in labels.items()}
