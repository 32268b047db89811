"""A batch's flat metrics. The names are the same in every batch, so charts have no holes."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rollfit.training.samples.breaks import CAUSES
from rollfit.training.samples.faults import refusal_of
from rollfit.training.samples.groups import has_equal_rewards
from rollfit.training.samples.ledger import Ledger
from rollfit.training.samples.rows import Row
from rollfit.training.samples.scoring import ScoredRollout, drop_counts, tries_of
from rollfit.training.samples.verdicts import DROP_REASONS, VERDICTS

_COUNTS = (
    "calls_superseded",
    "calls_late",
    "overflow_rewards",
    "failure_rewards",
    "over_limit",
    "replies_cut",
    "turns_masked",
    "turns_too_wide",
    "turns_without_ids",
    "turn_rewards_unplaced",
    "turn_rewards_mismatched",
    *(f"turns/{verdict.reason}" for verdict in VERDICTS if verdict.is_optional),
    "turns/user_text_cut",
    "turns/unknown_sampling",
    *(f"conversations/{kind}" for kind in ("main", "side", "abandoned")),
    "prefix_breaks",
    *(f"prefix_breaks/{cause}" for cause in CAUSES),
    "width_breaks",
    "extra_choices",
    "rows_padding",
    "rows_split",
    "rows_left_out",
)


def batch_metrics(
    rollouts: Sequence[ScoredRollout],
    groups: Sequence[Sequence[ScoredRollout]],
    ledger: Ledger,
    rows: Sequence[Row],
    layout: Counter[str],
) -> dict[str, float]:
    """`rows` are those that the trainer gets, and `layout` counts what was done to place them."""
    counts = layout.copy()
    for scored in rollouts:
        counts.update(scored.counts)
    rewards = [scored.reward for scored in rollouts if scored.reward is not None]
    metrics: dict[str, float] = {
        **_of_rollouts(rollouts),
        "groups": len(groups),
        "thin_groups": sum(_is_thin(group) for group in groups),
        "equal_reward_groups": sum(has_equal_rewards(group) for group in groups),
        **_of_calls(rollouts),
        "rows": len(rows),
        "rows_minimal": sum(row.minimal for row in rows) - counts["rows_padding"],
        "loss_tokens": sum(row.loss_tokens for row in rows),
        **{name: counts[name] for name in _COUNTS},
        **ledger.metrics(),
        **_of_weights(rollouts, rows),
        **spread("reward", rewards),
        **score_means(_scores(rollouts)),
    }
    return {f"rollfit/{name}": value for name, value in metrics.items()}


def _scores(rollouts: Iterable[ScoredRollout]) -> list[dict[str, float]]:
    return [scored.rollout.scores for scored in rollouts if not scored.is_failed_try]


def score_means(scores: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each score's mean over the rollouts that have it."""
    by_name: dict[str, list[float]] = {}
    for named in scores:
        for name, value in named.items():
            by_name.setdefault(name, []).append(value)
    return {f"scores/{name}": statistics.fmean(values) for name, values in by_name.items()}


def spread(name: str, values: Sequence[float]) -> dict[str, float]:
    """The mean, least and greatest value. With no values there are none, so no chart shows one."""
    if not values:
        return {}
    return {
        f"{name}/mean": statistics.fmean(values),
        f"{name}/min": min(values),
        f"{name}/max": max(values),
    }


def _of_rollouts(rollouts: Sequence[ScoredRollout]) -> dict[str, float]:
    drops = drop_counts(rollouts)
    faulted = [scored.sampled for scored in rollouts if scored.server_fault]
    broken = [scored for scored in rollouts if scored.reason == "environment_fault"]
    calls_at_fault = [len(scored.calls) for scored in broken if scored.calls]
    tokens_at_fault = [scored.sampled for scored in broken if scored.calls]
    played = [scored for scored in rollouts if scored.reason != "cancelled"]
    unrewarded = [each for each in played if each.reward is None and each.rollout.reward is None]
    return {
        "rollouts": len(rollouts),
        "cancelled": len(rollouts) - len(played),
        "drop_rate": drops.total() / max(len(played), 1),
        **{f"dropped/{reason}": drops[reason] for reason in DROP_REASONS},
        "unrewarded_share": len(unrewarded) / max(len(played), 1),
        "server_faults": len(faulted),
        # Aborts favour long rollouts, so leaving those out can teach a length of its own.
        "server_fault_tokens/mean": statistics.fmean(faulted or [0]),
        "environment_faults": len(broken),
        "environment_faults/before_first_call": len(broken) - len(calls_at_fault),
        # A policy that has learnt to break its environment shows here.
        "environment_fault_calls/mean": statistics.fmean(calls_at_fault or [0]),
        "environment_fault_tokens/mean": statistics.fmean(tokens_at_fault or [0]),
        "rollout_tokens/mean": statistics.fmean(scored.sampled for scored in rollouts),
    }


def _of_calls(rollouts: Sequence[ScoredRollout]) -> dict[str, float]:
    calls = [call for scored in rollouts for call in scored.calls]
    metrics: dict[str, float] = {
        "calls": len(calls),
        "calls_dropped": sum(call.is_drop for call in calls),
        "calls_truncated": sum(call.outcome == "truncated" for call in calls),
        "calls_continued": sum("continued" in call.notes for call in calls),
        "calls_resent": sum("rerun" in call.notes for call in calls),
    }
    for phase in ("total", "upstream", "paused", "overhead"):
        seconds = [getattr(call.timing, phase) for call in calls]
        metrics |= spread(f"timing/{phase}", seconds)
    return metrics


def _of_weights(rollouts: Sequence[ScoredRollout], rows: Sequence[Row]) -> dict[str, float]:
    versions = [version for row in rows for version in row.weight_versions if version >= 0]
    return {
        "weight_version/min": min(versions, default=-1),
        "weight_version/max": max(versions, default=-1),
        "staleness/max": max(scored.staleness for scored in rollouts),
    }


def _is_thin(group: Sequence[ScoredRollout]) -> bool:
    """Whether fewer than two of its rollouts have a token to train on."""
    return sum(scored.trainable for scored in group) < 2


def validation_metrics(rollouts: Iterable[ScoredRollout]) -> dict[str, float]:
    """The numbers of validation rollouts, from the rewards that they were finished with."""
    tries = tries_of(rollouts)
    given = [scored.rollout.reward for scored in tries if not scored.is_failed_try]
    rewards = [reward for reward in given if reward is not None]
    metrics: dict[str, float] = {
        "rollouts": len(tries),
        "unrewarded": len(tries) - len(rewards),
        "dropped": sum(map(_was_not_served, tries)),
        "truncated": sum(map(_was_truncated, tries)),
        **score_means(_scores(tries)),
        **spread("reward", rewards),
    }
    return {f"rollfit/val/{name}": value for name, value in metrics.items()}


def _was_not_served(scored: ScoredRollout) -> bool:
    """Validation needs no ids, so a verdict on its turns makes no drop."""
    is_refused = refusal_of(scored.calls) not in (None, "over_limit")
    return scored.is_failed_try or not scored.calls or is_refused


def _was_truncated(scored: ScoredRollout) -> bool:
    return any(call.outcome == "truncated" for call in scored.calls)
