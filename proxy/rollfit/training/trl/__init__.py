"""TRL's GRPOTrainer.

    rows           samples as what a `rollout_func` returns; it does not import TRL
    settings       what becomes of each of GRPOConfig's settings
    configuration  what the trainer's settings say of the job, and which of them are refused
    tasks          the dataset's rows, which TRL does not hand to a `rollout_func`
    driver         the main process's side: the gateway, the plays and the metrics
    rollout_func   what TRL calls in every process
    every_row      a trainer that takes all of a rollout's rows

These read parts of the trainer that TRL keeps private, so the extra bounds its version.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from rollfit.training.trl.rows import recorded_reward, rollout_rows

if TYPE_CHECKING:
    from rollfit.training.trl.every_row import EveryRowTrainer as EveryRowTrainer
    from rollfit.training.trl.rollout_func import RolloutFunc as RolloutFunc

__all__ = ["recorded_reward", "rollout_rows"]

# These are imported on first use, so that the two functions work without TRL.
_MODULES = {"EveryRowTrainer": "every_row", "RolloutFunc": "rollout_func"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_MODULES[name]}:{name}")
