"""The public path of TRL's plug-in and adapter. Only the two classes import TRL, on first use."""

import pkgutil
from typing import TYPE_CHECKING, Any

from rollfit.training.trainers.trl.rows import recorded_reward, rollout_rows

if TYPE_CHECKING:
    from rollfit.training.trainers.trl.every_row import EveryRowTrainer as EveryRowTrainer
    from rollfit.training.trainers.trl.rollout_func import RolloutFunc as RolloutFunc

__all__ = ["recorded_reward", "rollout_rows"]

_MODULES = {"EveryRowTrainer": "every_row", "RolloutFunc": "rollout_func"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"rollfit.training.trainers.trl.{_MODULES[name]}:{name}")
