"""The public path of verl's adapter, and of the two classes that verl's configuration names."""

import importlib
from typing import Any

from rollfit.training.trainers.verl.data_proto import concat, to_data_proto

__all__ = ["concat", "to_data_proto"]

# Imported when verl asks for them, since they need verl 0.9 and TransferQueue.
_PLUGIN = {"Manager": "manager", "Sampler": "sampler"}


def __getattr__(name: str) -> Any:
    if name not in _PLUGIN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"rollfit.training.trainers.verl.{_PLUGIN[name]}")
    return getattr(module, name)
