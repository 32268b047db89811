"""The name under which a task can be followed from step to step."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from rollfit.core.request import MAX_ID_LENGTH


def task_id(task: Any) -> str:
    """The column `id`, else a digest of the task that is the same in every process."""
    stated = _plain(task.get("id")) if isinstance(task, Mapping) else None
    if stated is None or stated == "":
        return _digest(task)
    name = str(stated)
    if len(name) > MAX_ID_LENGTH or not name.isprintable():
        return _digest(name)
    return name


def _digest(value: Any) -> str:
    return hashlib.blake2b(ascii(_plain(value)).encode(), digest_size=8).hexdigest()


def _plain(value: Any) -> Any:
    """Built-in values in a fixed order, so that their text has no address and no hash order.

    A Parquet file gives null for a field that only other rows have, so such fields are left out.
    """
    if value is None or isinstance(value, str | bytes | int):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    if isinstance(value, Mapping):
        fields = {str(name): each for name, each in value.items() if each is not None}
        return {name: _plain(fields[name]) for name in sorted(fields)}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_digest, value))
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and numbers
        return _plain(value.tolist())
    if hasattr(value, "tobytes"):  # an image
        return hashlib.blake2b(value.tobytes()).digest()
    try:
        return _plain(msgspec.to_builtins(value))  # dates, decimals, dataclasses and the like
    except TypeError:
        return type(value).__name__
