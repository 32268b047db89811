"""Each sampled reply with its prompt: whether it carries loss, and what its length costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rollfit.core.record import Call, Choice
from rollfit.training.options import BatchOptions

Replies = Sequence[tuple[Call, Choice]]


@dataclass(frozen=True)
class Turn:
    """One sampled reply and the prompt that the model saw for it."""

    call_id: str
    prompt: list[int]
    reply: list[int]
    logprobs: list[float]
    masked_by: str | None  # why it carries no loss


def real_replies(calls: Sequence[Call]) -> Replies:
    """A dropped call has none: its choices are a placeholder's or a fragment."""
    served = [call for call in calls if not call.is_drop]
    return [(call, choice) for call in served for choice in call.choices]


def turns_of(replies: Replies, options: BatchOptions) -> list[Turn]:
    """The turns of one rollout's replies. A reply that lacks ids gives none."""
    task_cut = any(call.task_cut for call, _ in replies)
    turns = []
    for call, choice in replies:
        prompt = choice.prompt_token_ids or call.prompt_token_ids
        reply = choice.token_ids
        if prompt and reply:
            logprobs = _sound_logprobs(choice)
            masked_by = _masked_by(choice, options, task_cut=task_cut, has_logprobs=bool(logprobs))
            turns.append(Turn(call.id, prompt, reply, logprobs or [0.0] * len(reply), masked_by))
    return turns


def is_cut(choice: Choice) -> bool:
    return choice.cut_by is not None or choice.finish_reason == "length"


def length_penalty(call: Call, choice: Choice, options: BatchOptions) -> float:
    """DAPO's soft overlong punishment, against the limit that this reply was sampled under."""
    if is_cut(choice):
        return options.penalty_factor
    limit = options.max_response_tokens
    if call.max_tokens:
        limit = min(limit, call.max_tokens)
    ramp = min(options.penalty_tokens or limit / 5, limit)
    excess = len(choice.token_ids or ()) - (limit - ramp)
    share = min(max(excess / ramp, 0.0), 1.0)
    return options.penalty_factor * share


def _masked_by(
    choice: Choice, options: BatchOptions, *, task_cut: bool, has_logprobs: bool
) -> str | None:
    """Why a turn carries no loss. The first reason that applies names it."""
    if task_cut and options.cut_tasks == "mask":
        return "task_cut"
    if is_cut(choice) and options.cut_replies == "mask":
        return "reply_cut"
    if not has_logprobs and options.logprobs:
        # Made-up logprobs under the loss would become made-up importance weights.
        return "logprobs_missing"
    return None


def _sound_logprobs(choice: Choice) -> list[float] | None:
    logprobs = choice.logprobs or []
    if len(logprobs) != len(choice.token_ids or ()):
        return None
    if not all(map(math.isfinite, logprobs)):
        return None
    return logprobs
