"""A DataProto from a batch, and a concat that survives workers' timings."""

import statistics
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from verl import DataProto

from rollfit.core.errors import ConfigError, ConflictError
from rollfit.training.batch import Batch

# Kept, so that `concat` can be installed in its place.
_verl_concat = DataProto.concat

_MINIMA = ("/min", "_min")
_MAXIMA = ("/max", "_max")
_MEANS = ("/mean", "_mean")


def to_data_proto(batch: Batch, meta_info: Mapping[str, Any] | None = None) -> DataProto:
    """The batch's numbers as tensors that share its memory, and its text as non-tensors."""
    tensors = {}
    texts = {}
    for key, array in batch.arrays.items():
        if array.dtype.kind == "U":
            texts[key] = array.astype(object)
        else:
            tensors[key] = torch.from_numpy(array)
    # What verl's reward and GRPO stages would have added.
    tensors["token_level_rewards"] = tensors["token_level_scores"].clone()
    tensors["returns"] = tensors["advantages"].clone()
    return DataProto.from_dict(tensors=tensors, non_tensors=texts, meta_info=dict(meta_info or {}))


def concat(data: Sequence[DataProto]) -> DataProto:
    """`DataProto.concat`, with what differs between workers by nature merged first.

    That is every `meta_info` key with "timing" in its name, and the per-row `global_token_num`.
    Any other difference raises ConflictError. The parts are not changed.
    """
    if not data:
        raise ConfigError("There is nothing to concatenate: pass at least one DataProto.")
    merged: dict[str, Any] = {}
    for key, values in _by_key([part.meta_info for part in data]).items():
        if "timing" in str(key):
            merged[key] = _merge_timing(key, values)
        elif key == "global_token_num" and _is_per_row(values, data):
            merged[key] = [count for counts in values for count in counts]
    parts = [_without_meta_info(part, merged.keys()) for part in data]
    try:
        whole = _verl_concat(parts)
    except AssertionError as error:
        raise ConflictError(f"{error}. Give every worker the same settings.") from error
    whole.meta_info.update(merged)
    return whole


def _is_per_row(values: Sequence[Any], data: Sequence[DataProto]) -> bool:
    return [len(value) for value in values] == [len(part) for part in data]


def _without_meta_info(part: DataProto, keys: Container[str]) -> DataProto:
    kept = {key: value for key, value in part.meta_info.items() if key not in keys}
    return type(part)(batch=part.batch, non_tensor_batch=part.non_tensor_batch, meta_info=kept)


def _by_key(mappings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            if value is not None:
                found.setdefault(key, []).append(value)
    return found


def _merge_timing(name: str, values: Sequence[Any]) -> Any:
    if all(isinstance(value, Mapping) for value in values):
        return _merge_timings(_by_key(values))
    try:
        seconds = [float(value) for value in values]
    except (TypeError, ValueError):
        if all(value == values[0] for value in values):
            return values[0]
        raise ConflictError(f"The timing {name!r} differs, and is no number to merge.") from None
    if name.endswith(_MINIMA):
        return min(seconds)
    if name.endswith(_MAXIMA):
        return max(seconds)
    return statistics.fmean(seconds)


def _merge_timings(timings: Mapping[str, list[Any]]) -> dict[str, Any]:
    merged = {name: _merge_timing(name, values) for name, values in timings.items()}
    for name, values in timings.items():
        is_plain = not name.endswith(_MINIMA + _MAXIMA + _MEANS)
        if is_plain and isinstance(merged[name], float):
            # A mean hides the straggler, so a plain timing gains its extremes.
            for extreme in (f"{name}/min", f"{name}/max"):
                reported = timings.get(extreme, [])
                merged[extreme] = _merge_timing(extreme, values + reported)
    return merged
