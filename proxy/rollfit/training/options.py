"""How rollouts become a batch."""

import contextlib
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
        _check_whole(self.max_prompt_tokens, "max_prompt_tokens")
        _check_whole(self.max_response_tokens, "max_response_tokens")
        _check_whole(self.pad_token_id, "pad_token_id", least=0)
        _check_whole(self.ranks, "ranks")
        if self.penalty_tokens is not None:
            _check_whole(self.penalty_tokens, "penalty_tokens")
        if self.micro_batch_size is not None:
            _check_whole(self.micro_batch_size, "micro_batch_size")
        check_one_of(self.cut_tasks, "cut_tasks", get_args(CutTasks))
        check_one_of(self.cut_replies, "cut_replies", get_args(CutReplies))
        if not isinstance(self.max_drop_rate, Real) or not 0 <= self.max_drop_rate <= 1:
            raise ConfigError(f"max_drop_rate must be from 0 to 1, not {self.max_drop_rate!r}.")
        if finite(self.penalty_factor, "penalty_factor") < 0:
            raise ConfigError("penalty_factor is subtracted from the reward: make it positive.")
        if self.overflow_reward is not None:
            finite(self.overflow_reward, "overflow_reward")


def _check_whole(value: object, name: str, least: int = 1) -> None:
    if not isinstance(value, Integral) or not least <= int(value) < 2**31:
        raise ConfigError(f"{name} must be a whole number from {least}, not {value!r}.")


def check_one_of(value: object, name: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ConfigError(f"{name} must be one of {allowed}, not {value!r}.")


def finite(value: float, name: str) -> float:
    """`value` as a plain float that a float32 tensor can hold."""
    if not isinstance(value, str):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)
            if abs(number) <= _LARGEST_REWARD:
                return number
    raise ConfigError(f"{name} must be a finite number within float32's range, not {value!r}.")
