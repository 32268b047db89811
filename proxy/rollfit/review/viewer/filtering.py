"""Which of a step's rollouts its page lists, and in what order."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rollfit.review.reading.stores import reward_order
from rollfit.review.reading.summary import RolloutSummary, are_all_equal, counted_rewards, groups_of
from rollfit.review.viewer.addresses import SortColumn, StepQuery

_SORT_VALUES: dict[SortColumn, Callable[[RolloutSummary], float | str | None]] = {
    "reward": lambda summary: summary.reward,
    "advantage": lambda summary: summary.advantage,
    "calls": lambda summary: summary.calls,
    "tokens": lambda summary: summary.sampled,
    "prompt": lambda summary: summary.longest_prompt,
    "reason": lambda summary: summary.reason or min(summary.reasons, default=None),
    "notes": lambda summary: min(summary.notes, default=None),
}


class GroupHeading(NamedTuple):
    """Its figures are of the whole group, whichever rollouts the filters let through."""

    name: str | None
    size: int
    mean: float | None
    has_equal_rewards: bool
    ends: tuple[RolloutSummary, RolloutSummary]  # with the lowest reward and the highest


class ListedRollout(NamedTuple):
    summary: RolloutSummary
    group: GroupHeading | None  # None if it has no group, or the list is not by group


def listed_rollouts(summaries: Sequence[RolloutSummary], query: StepQuery) -> list[ListedRollout]:
    """Groups go by their mean reward, or under any other sorting by their first rollout."""

    def order(summary: RolloutSummary) -> tuple[bool, float | str]:
        value = _SORT_VALUES[query.sort](summary)
        return (False, 0) if value is None else (True, value)

    is_down = query.order == "down"
    matching = [summary for summary in summaries if _matches(summary, query)]
    matching.sort(key=order, reverse=is_down)
    if query.by == "rollout":
        return [ListedRollout(summary, None) for summary in matching]

    in_groups = [summary for summary in summaries if summary.group_id is not None]
    headings = {group[0].group_id: _heading(group) for group in groups_of(in_groups)}
    groups = [
        [ListedRollout(summary, headings.get(summary.group_id)) for summary in group]
        for group in groups_of(matching)
    ]
    if query.sort == "reward":
        groups.sort(key=_mean_reward, reverse=is_down)
    return [rollout for group in groups for rollout in group]


def filter_choices(summaries: Sequence[RolloutSummary]) -> dict[str, dict[str, int]]:
    """The values that each filter can take, with the number of rollouts that have each."""
    counts = {
        "reason": Counter(reason for summary in summaries for reason in summary.reasons),
        "note": Counter(note for summary in summaries for note in summary.notes),
        "outcome": Counter(outcome for summary in summaries for outcome in summary.outcomes),
    }
    return {name: dict(counter.most_common()) for name, counter in counts.items()}


def _matches(summary: RolloutSummary, query: StepQuery) -> bool:
    if query.min is not None and (summary.reward is None or summary.reward < query.min):
        return False
    if query.max is not None and (summary.reward is None or summary.reward > query.max):
        return False
    return (
        query.group in (None, summary.group_id)
        and (query.reason is None or query.reason in summary.reasons)
        and (query.note is None or query.note in summary.notes)
        and (query.outcome is None or query.outcome in summary.outcomes)
    )


def _heading(group: Sequence[RolloutSummary]) -> GroupHeading:
    rewards = counted_rewards(group)
    mean = statistics.fmean(rewards) if rewards else None
    in_order = sorted(group, key=lambda summary: reward_order(summary.reward))
    rewarded = [summary for summary in in_order if summary.reward is not None]
    ranked = rewarded if len(rewarded) > 1 else in_order
    ends = (ranked[0], ranked[-1])
    return GroupHeading(group[0].group_id, len(group), mean, are_all_equal(rewards), ends)


def _mean_reward(group: Sequence[ListedRollout]) -> float:
    first, heading = group[0]
    mean = heading.mean if heading else first.reward
    return -math.inf if mean is None else mean
