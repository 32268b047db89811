"""The options of a batch, and the checks on their values."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Final, Literal, get_args

from rollfit.core.errors import ConfigError
from rollfit.core.record import LARGEST_REWARD, Call, Rollout
from rollfit.core.sampling import checked_pin
from rollfit.core.wire import Json, loads

CutReplies = Literal["keep", "mask", "penalize"]
CutTasks = Literal["mask", "mask_rollout", "keep"]
KeepOrMask = Literal["keep", "mask"]
KeepOrLeaveOut = Literal["keep", "leave_out"]
Media = Literal["images", "keep", "mask"]
LOWEST: Final = "lowest"
Conversations = Literal["all", "main"]
ConversationKind = Literal["main", "side", "abandoned"]

_CHOICES = {
    "cut_replies": get_args(CutReplies),
    "cut_rollouts": get_args(KeepOrMask),
    "server_faults": get_args(KeepOrLeaveOut),
    "equal_rewards": get_args(KeepOrLeaveOut),
    "cut_tasks": (*get_args(CutTasks), None),
    "media": (*get_args(Media), None),
    **dict.fromkeys(
        (
            "other_models",
            "impossible_logprobs",
            "raw_logprobs",
            "unknown_tokens",
            "forced_tokens",
            "other_sampling",
            "restarted_replicas",
        ),
        (*get_args(KeepOrMask), None),
    ),
}


@dataclass(frozen=True)
class Conversation:
    """Calls that build on each other, as a predicate in `BatchOptions.conversations` sees them."""

    kind: ConversationKind
    calls: list[Call]  # oldest first, without ids and logprobs
    rollout: Rollout  # without its calls


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """How rollouts become a batch. docs/batches.md describes each option.

    `max_prompt_tokens` and `max_response_tokens` are the widths of a row. Where several turns are
    merged into one row, its response holds all that follows the first prompt.

    An option for turns that would train wrongly is None until the user sets it. Those turns are
    then masked, and if that takes over half of a batch, the batch raises and names the option.
    """

    max_prompt_tokens: int
    max_response_tokens: int
    pad_token_id: int = 0
    # For an agent that overflowed and died without a reward. None gives it `failure_reward`.
    overflow_reward: float | None = None
    max_drop_rate: float = 0.5
    cut_tasks: CutTasks | None = None
    cut_replies: CutReplies = "keep"
    # DAPO's penalty grows to `penalty_factor` over the last `penalty_tokens` before a reply's
    # limit. None is a fifth of that limit.
    penalty_tokens: int | None = None
    penalty_factor: float = 1.0
    # With this, the penalty is on the main conversation's whole response, whatever `cut_replies`.
    penalty_limit: int | None = None
    # For a rollout that ended on a cut reply, or on a prompt that did not fit.
    cut_rollouts: KeepOrMask = "keep"
    cut_rollout_reward: float | None = None  # None leaves it the reward that it has
    normalize_std: bool = True
    # False trains on replies that came without logprobs, and gives no logprobs at all.
    logprobs: bool = True
    # With either set, rows are ordered and padded so that every share has a token to train on.
    ranks: int = 1
    micro_batch_size: int | None = None

    # For any other rollout that ended with no reward and no server fault. "lowest" is its step's
    # lowest reward, or 0 if that is lower. None leaves it out.
    failure_reward: float | Literal["lowest"] | None = LOWEST
    server_faults: KeepOrLeaveOut = "leave_out"
    equal_rewards: KeepOrLeaveOut = "keep"
    conversations: Conversations | Callable[[Conversation], bool] | None = None
    # The policy, for rollouts that were not opened with one. None is the model that most called.
    model: str | None = None
    other_models: KeepOrMask | None = None
    # "images" trains on turns whose media are all in `row.images`. With "keep", the trainer
    # supplies any audio or video itself.
    media: Media | None = None
    impossible_logprobs: KeepOrMask | None = None
    raw_logprobs: KeepOrMask | None = None
    unknown_tokens: KeepOrMask | None = None
    vocab_size: int | None = None  # ids from this one on are unknown, whatever the gateway noted
    forced_tokens: KeepOrMask | None = None
    # The trainer's, as a pin or its JSON. None is whatever was pinned, else neutral sampling.
    sampling: str | Mapping[str, Any] | None = None
    other_sampling: KeepOrMask | None = None
    restarted_replicas: KeepOrMask | None = None
    max_staleness: int | None = None  # how many versions a turn may be behind `weight_version`
    weight_version: int | None = None  # the trainer's. None is its run's newest in the batch.

    def __post_init__(self) -> None:
        _check_whole(self.max_prompt_tokens, "max_prompt_tokens")
        _check_whole(self.max_response_tokens, "max_response_tokens")
        _check_whole(self.pad_token_id, "pad_token_id", least=0)
        _check_whole(self.ranks, "ranks")
        if self.penalty_tokens is not None:
            _check_whole(self.penalty_tokens, "penalty_tokens")
        if self.penalty_limit is not None:
            _check_whole(self.penalty_limit, "penalty_limit")
        if self.micro_batch_size is not None:
            _check_whole(self.micro_batch_size, "micro_batch_size")
        if self.vocab_size is not None:
            _check_whole(self.vocab_size, "vocab_size")
        if self.max_staleness is not None:
            _check_whole(self.max_staleness, "max_staleness", least=0)
        if self.weight_version is not None:
            _check_whole(self.weight_version, "weight_version", least=0)
        for name, choices in _CHOICES.items():
            check_one_of(getattr(self, name), name, choices)
        if self.conversations is not None and not callable(self.conversations):
            check_one_of(self.conversations, "conversations", get_args(Conversations))
        if self.model is not None and not (isinstance(self.model, str) and self.model):
            raise ConfigError(f"model must be the name that agents call, not {self.model!r}.")
        trainers_sampling(self)
        if not isinstance(self.max_drop_rate, Real) or not 0 <= self.max_drop_rate <= 1:
            raise ConfigError(f"max_drop_rate must be from 0 to 1, not {self.max_drop_rate!r}.")
        if finite(self.penalty_factor, "penalty_factor") < 0:
            raise ConfigError("penalty_factor is subtracted from the reward: make it positive.")
        if self.overflow_reward is not None:
            finite(self.overflow_reward, "overflow_reward")
        if self.cut_rollout_reward is not None:
            finite(self.cut_rollout_reward, "cut_rollout_reward")
        if self.failure_reward is not None and self.failure_reward != LOWEST:
            finite(self.failure_reward, "failure_reward")


def trainers_sampling(options: BatchOptions) -> Json | None:
    """`options.sampling` as a checked dict, or None if it is not set."""
    fields: object = options.sampling
    if fields is None:
        return None
    try:
        if isinstance(fields, str):
            fields = loads(fields)
        elif isinstance(fields, Mapping):
            fields = dict(fields)
        return checked_pin(fields)
    except ValueError as error:
        raise ConfigError(f'sampling must be such as {{"temperature": 1.0}}: {error}.') from None


def _check_whole(value: object, name: str, least: int = 1) -> None:
    if not isinstance(value, Integral) or not least <= int(value) < 2**31:
        raise ConfigError(f"{name} must be a whole number from {least}, not {value!r}.")


def check_one_of(value: object, name: str, allowed: tuple[str | None, ...]) -> None:
    if value not in allowed:
        raise ConfigError(f"{name} must be one of {allowed}, not {value!r}.")


def finite(value: float, name: str) -> float:
    """`value` as a plain float that a float32 tensor can hold."""
    if not isinstance(value, str):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)
            if abs(number) <= LARGEST_REWARD:
                return number
    raise ConfigError(f"{name} must be a finite number within float32's range, not {value!r}.")


# For questions about a rollout that no option bears on, and in which no row is looked at.
ANY_OPTIONS = BatchOptions(max_prompt_tokens=1, max_response_tokens=1)
