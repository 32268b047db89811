"""Decide what each finished rollout brings to its group: a reward, rows, and a reason if not."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rollfit.core.errors import ConflictError
from rollfit.core.record import AGENT_FAULTS, Call, Choice, Rollout
from rollfit.training.errors import UntrainableError, check_drop_rate
from rollfit.training.options import BatchOptions, finite
from rollfit.training.rows import Row, Turn, merge_turns, minimal_row


@dataclass(frozen=True)
class Member:
    """One finished attempt. Without a reward it has no rows, and is not in its group."""

    rollout: Rollout
    calls: list[Call]  # for training, and not superseded
    reward: float | None
    rows: list[Row]
    reason: str | None  # why it was dropped, or carries no loss
    counts: Counter[str]

    @property
    def trainable(self) -> bool:
        return any(row.trainable for row in self.rows)

    @property
    def dropped(self) -> bool:
        # A cut reply is a real sample, which the user chose to mask.
        return self.reason not in (None, "reply_cut")


def select_members(
    rollouts: Iterable[Rollout], options: BatchOptions, step: int | None = None
) -> list[Member]:
    """The training rollouts of `step`, or of all steps. Raises if they are not worth a step."""
    chosen = _once_each(
        rollout
        for rollout in rollouts
        if step in (None, rollout.step) and {call.mode for call in rollout.calls} != {"val"}
    )
    members = [_member(rollout, options) for rollout in chosen]
    if not members:
        where = "" if step is None else f" in step {step}"
        raise UntrainableError(
            f"No training rollout has finished{where}. Finish each one with its reward, group_id "
            "and step before building the batch.",
            {},
            0,
        )
    if not any(member.trainable for member in members):
        reasons = Counter(member.reason for member in members if member.reason)
        problem = f"None of the {len(members)} rollouts has a token to train on."
        raise UntrainableError(problem, reasons, len(members))
    check_drop_rate(drop_counts(members), len(members), options.max_drop_rate)
    return members


def _once_each(rollouts: Iterable[Rollout]) -> list[Rollout]:
    """A rollout that was read twice counts once. Two that only share their name are an error."""
    found: dict[object, Rollout] = {}
    for rollout in rollouts:
        name = (rollout.rollout_id, rollout.attempt_id, rollout.group_id, rollout.step)
        if found.setdefault(name, rollout).finished_at != rollout.finished_at:
            raise ConflictError(
                f"Rollout {rollout.rollout_id!r} was finished in two stores, so its group would "
                "count it twice. Give each episode its own id, and each run new stores."
            )
    return list(found.values())


def drop_counts(members: Sequence[Member]) -> Counter[str]:
    return Counter(member.reason for member in members if member.reason and member.dropped)


def _member(rollout: Rollout, options: BatchOptions) -> Member:
    superseded = {call.retry_of for call in rollout.calls}
    training = [call for call in rollout.calls if call.mode == "train"]
    calls = [call for call in training if call.id not in superseded]
    counts = Counter(calls_superseded=len(training) - len(calls))
    refusal = refusal_of(calls)

    reward = rollout.reward
    if reward is None and refusal == "prompt_too_long" and options.overflow_reward is not None:
        reward = options.overflow_reward
        counts["overflow_rewards"] += 1
    if reward is None:
        return Member(rollout, calls, None, [], refusal or "no_reward", counts)
    reward = finite(reward, f"The reward of rollout {rollout.rollout_id!r}")

    samples = [(call, choice) for call in calls if not call.is_drop for choice in call.choices]
    counts["replies_cut"] = sum(_is_cut(choice) for _, choice in samples)
    if options.cut_replies == "penalize":
        reward -= max((_penalty(*sample, options) for sample in samples), default=0.0)

    task_cut = options.cut_tasks == "mask" and any(call.task_cut for call, _ in samples)
    turns = [turn for sample in samples if (turn := _turn(*sample, task_cut, options))]
    counts["turns_without_ids"] = len(samples) - len(turns)
    counts["turns_masked"] = sum(turn.masked_by is not None for turn in turns)
    rows = merge_turns(turns, options, counts) or [minimal_row(options.pad_token_id)]

    reason = refusal
    if reason is None and not any(row.trainable for row in rows):
        reason = _why_no_loss(calls, turns)
    return Member(rollout, calls, reward, rows, reason, counts)


def refusal_of(calls: Sequence[Call]) -> str | None:
    """The drop that shaped the rollout. An error that the agent recovered from is none."""
    last_start = -math.inf  # of the calls recorded later; a parallel one is no recovery
    for call in reversed(calls):
        ended = call.timing.started_at + call.timing.total
        recovered = (
            last_start >= ended if call.drop_reason in AGENT_FAULTS else call is not calls[-1]
        )
        if call.is_drop and (call.placeholder or not recovered):
            return call.drop_reason
        last_start = max(last_start, call.timing.started_at)
    return None


def _why_no_loss(calls: Sequence[Call], turns: Sequence[Turn]) -> str:
    if not turns:
        return "ids_missing" if calls else "no_calls"
    masks = [turn.masked_by for turn in turns]
    # A turn that should carry loss is missing from the rows only if it fits none.
    return "too_wide" if None in masks else str(masks[0])


def _turn(call: Call, choice: Choice, task_cut: bool, options: BatchOptions) -> Turn | None:
    prompt, reply = choice.prompt_token_ids or call.prompt_token_ids, choice.token_ids
    if not prompt or not reply:
        return None
    logprobs, masked_by = choice.logprobs or [], None
    if len(logprobs) != len(reply) or not all(map(math.isfinite, logprobs)):
        # Made-up logprobs under the loss would become made-up importance weights.
        logprobs, masked_by = [0.0] * len(reply), "logprobs_missing" if options.logprobs else None
    if options.cut_replies == "mask" and _is_cut(choice):
        masked_by = "reply_cut"
    return Turn(call.id, prompt, reply, logprobs, "task_cut" if task_cut else masked_by)


def _is_cut(choice: Choice) -> bool:
    return choice.cut_by is not None or choice.finish_reason == "length"


def _penalty(call: Call, choice: Choice, options: BatchOptions) -> float:
    """DAPO's soft overlong punishment, against the limit that this reply was sampled under."""
    if _is_cut(choice):
        return options.penalty_factor
    limit = min(call.max_tokens or options.max_response_tokens, options.max_response_tokens)
    ramp = min(options.penalty_tokens or limit / 5, limit)
    excess = len(choice.token_ids or ()) - (limit - ramp)
    return options.penalty_factor * min(max(excess / ramp, 0.0), 1.0)
