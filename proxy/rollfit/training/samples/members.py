"""Decide what each finished rollout brings to its group: a reward, rows, and a reason if not."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rollfit.core.errors import ConflictError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import AGENT_FAULTS, Call, Rollout
from rollfit.training.errors import UntrainableError, check_drop_rate
from rollfit.training.options import BatchOptions, finite
from rollfit.training.samples.rows import Row, merge_turns, minimal_row
from rollfit.training.samples.turns import Turn, is_cut, length_penalty, real_replies, turns_of


@dataclass(frozen=True, eq=False)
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
        # A cut reply is real, and the user chose to mask it.
        return self.reason not in (None, "reply_cut")


def select_members(
    rollouts: Iterable[Rollout], options: BatchOptions, step: int | None = None
) -> list[Member]:
    """The training rollouts of `step`, or of all steps. Raises if they are not worth a step."""
    if step is not None:
        rollouts = (rollout for rollout in rollouts if rollout.step == step)
    training = (rollout for rollout in rollouts if not is_validation(rollout))
    members = [_member(rollout, options) for rollout in _once_each(training)]
    _check_worth_a_step(members, options, step)
    return members


def is_validation(rollout: Rollout | PackedRollout) -> bool:
    """As the trainer stated it. Otherwise its calls tell, and a judge's have no say."""
    if isinstance(rollout, PackedRollout):
        stated = rollout.rollout.mode
        modes = {packed.call.mode for packed in rollout.calls}
    else:
        stated = rollout.mode
        modes = {call.mode for call in rollout.calls}
    if stated is not None:
        return stated == "val"
    return modes - {"judge"} == {"val"}


def without_superseded(calls: Sequence[Call]) -> list[Call]:
    superseded = {call.retry_of for call in calls}
    return [call for call in calls if call.id not in superseded]


def drop_counts(members: Sequence[Member]) -> Counter[str]:
    return Counter(member.reason for member in members if member.reason and member.dropped)


def refusal_of(calls: Sequence[Call]) -> str | None:
    """The drop that shaped the rollout. An error that the agent recovered from is none."""
    last_start = -math.inf  # of the calls recorded later
    for call in reversed(calls):
        if call.drop_reason in AGENT_FAULTS:
            # A call that ran in parallel is no recovery.
            recovered = last_start >= call.timing.started_at + call.timing.total
        else:
            recovered = call is not calls[-1]
        if call.is_drop and (call.placeholder or not recovered):
            return call.drop_reason
        last_start = max(last_start, call.timing.started_at)
    return None


def why_no_turns(calls: Sequence[Call]) -> str:
    """The reason of a rollout that was not refused, and still has no turn."""
    if calls:
        return "ids_missing"
    return "no_calls"


def _once_each(rollouts: Iterable[Rollout]) -> list[Rollout]:
    """A rollout that was read twice counts once. Two that only share their name are an error."""
    found: dict[object, Rollout] = {}
    for rollout in rollouts:
        name = (rollout.rollout_id, rollout.attempt_id, rollout.group_id, rollout.step)
        first = found.setdefault(name, rollout)
        if first.finished_at != rollout.finished_at:
            raise ConflictError(
                f"Rollout {rollout.rollout_id!r} was finished in two stores, so its group would "
                "count it twice. Give each episode its own id, and each run new stores."
            )
    return list(found.values())


def _check_worth_a_step(members: Sequence[Member], options: BatchOptions, step: int | None) -> None:
    if not members:
        problem = "No training rollout has finished"
        if step is not None:
            problem += f" in step {step}"
        remedy = "Finish each one with its reward, group_id and step before building the batch."
        raise UntrainableError(f"{problem}. {remedy}", {}, 0)
    if not any(member.trainable for member in members):
        reasons = Counter(member.reason for member in members if member.reason)
        problem = f"None of the {len(members)} rollouts has a token to train on."
        raise UntrainableError(problem, reasons, len(members))
    check_drop_rate(drop_counts(members), len(members), options.max_drop_rate)


def _member(rollout: Rollout, options: BatchOptions) -> Member:
    calls = [call for call in without_superseded(rollout.calls) if call.mode == "train"]
    training_calls = sum(call.mode == "train" for call in rollout.calls)
    counts = Counter(calls_superseded=training_calls - len(calls))
    refusal = refusal_of(calls)

    reward = rollout.reward
    if reward is None and refusal == "prompt_too_long" and options.overflow_reward is not None:
        reward = options.overflow_reward
        counts["overflow_rewards"] += 1
    if reward is None:
        return Member(rollout, calls, None, [], refusal or "no_reward", counts)
    reward = finite(reward, f"The reward of rollout {rollout.rollout_id!r}")

    replies = real_replies(calls)
    counts["replies_cut"] = sum(is_cut(choice) for _, choice in replies)
    if options.cut_replies == "penalize":
        penalties = [length_penalty(call, choice, options) for call, choice in replies]
        reward -= max(penalties, default=0.0)

    turns = turns_of(replies, options)
    counts["turns_without_ids"] = len(replies) - len(turns)
    counts["turns_masked"] = sum(turn.masked_by is not None for turn in turns)

    rows, merge_counts = merge_turns(turns, options)
    counts.update(merge_counts)
    if not rows:
        rows = [minimal_row(options.pad_token_id)]

    reason = refusal
    if reason is None and not any(row.trainable for row in rows):
        reason = _why_no_loss(calls, turns)
    return Member(rollout, calls, reward, rows, reason, counts)


def _why_no_loss(calls: Sequence[Call], turns: Sequence[Turn]) -> str | None:
    if not turns:
        return why_no_turns(calls)
    if any(turn.masked_by is None for turn in turns):
        # A turn that should carry loss is missing from the rows only if it fits none.
        return "too_wide"
    return turns[0].masked_by
