"""How rollouts become a batch."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

import numpy as np

from rollfit.core.errors import ConfigError

CutReplies = Literal["keep", "mask", "penalize"]
CutTasks = Literal["mask", "keep"]

_LARGEST_REWARD = float(np.finfo(np.float32).max)


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """The two caps are the widths of a row. A merged row's response holds all its later turns."""

    max_prompt_tokens: int
    max_response_tokens: int
    pad_token_id: int = 0
    # For an agent that overflowed and died without a reward. None leaves such a rollout out.
    overflow_reward: float | None = None
    max_drop_rate: float = 0.5
    cut_tasks: CutTasks = "mask"
    cut_replies: CutReplies = "keep"
    # DAPO's penalty grows to `penalty_factor` over the last `penalty_tokens` before a reply's
    # limit. None is a fifth of that limit.
    penalty_tokens: int | None = None
    penalty_factor: float = 1.0
    normalize_std: bool = True
    # False trains on replies that came without logprobs, and gives no logprobs at all.
    logprobs: bool = True
    # With either set, rows are ordered and padded so that every share has a token to train on.
    ranks: int = 1
    micro_batch_size: int | None = None

    def __post_init__(self) -> None:
        least = {"max_prompt_tokens": 1, "max_response_tokens": 1, "pad_token_id": 0, "ranks": 1}
        optional = ("penalty_tokens", "micro_batch_size")
        least |= {name: 1 for name in optional if getattr(self, name) is not None}
        for name, minimum in least.items():
            value = getattr(self, name)
            if not isinstance(value, Integral) or not minimum <= int(value) < 2**31:
                raise ConfigError(f"{name} must be a whole number from {minimum}, not {value!r}.")
        for name, kind in {"cut_tasks": CutTasks, "cut_replies": CutReplies}.items():
            if (value := getattr(self, name)) not in get_args(kind):
                raise ConfigError(f"{name} must be one of {get_args(kind)}, not {value!r}.")
        if not isinstance(self.max_drop_rate, Real) or not 0 <= self.max_drop_rate <= 1:
            raise ConfigError(f"max_drop_rate must be from 0 to 1, not {self.max_drop_rate!r}.")
        if finite(self.penalty_factor, "penalty_factor") < 0:
            raise ConfigError("penalty_factor is subtracted from the reward: make it positive.")
        if self.overflow_reward is not None:
            finite(self.overflow_reward, "overflow_reward")


def finite(value: float, name: str) -> float:
    """`value` as a plain float that a float32 tensor can hold."""
    try:
        if not isinstance(value, str) and abs(number := float(value)) <= _LARGEST_REWARD:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{name} must be a finite number within float32's range, not {value!r}.")
