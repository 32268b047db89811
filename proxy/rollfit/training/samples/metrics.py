"""A batch's flat metrics. The names are the same in every batch, so charts have no holes."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rollfit.training.errors import REMEDIES
from rollfit.training.samples.breaks import CAUSES
from rollfit.training.samples.groups import has_equal_rewards
from rollfit.training.samples.ledger import Ledger
from rollfit.training.samples.members import Member, drop_counts
from rollfit.training.samples.rows import Row
from rollfit.training.samples.verdicts import BY_REASON, VERDICTS

_DROP_REASONS = [name for name in REMEDIES if name not in BY_REASON or BY_REASON[name].is_drop]
_COUNTS = (
    "calls_superseded",
    "calls_late",
    "overflow_rewards",
    "failure_rewards",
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
    members: Sequence[Member],
    groups: Sequence[Sequence[Member]],
    ledger: Ledger,
    rows: Sequence[Row],
    layout: Counter[str],
) -> dict[str, float]:
    """`rows` are those that the trainer gets, and `layout` counts what was done to place them."""
    counts = layout.copy()
    for member in members:
        counts.update(member.counts)
    rewards = [member.reward for member in members if member.reward is not None]
    metrics: dict[str, float] = {
        **_of_rollouts(members),
        "groups": len(groups),
        "thin_groups": sum(_is_thin(group) for group in groups),
        "equal_reward_groups": sum(has_equal_rewards(group) for group in groups),
        **_of_calls(members),
        "rows": len(rows),
        "rows_minimal": sum(row.minimal for row in rows) - counts["rows_padding"],
        "loss_tokens": sum(row.loss_tokens for row in rows),
        **{name: counts[name] for name in _COUNTS},
        **ledger.metrics(),
        **_of_weights(members, rows),
        **spread("reward", rewards),
        **score_means(member.rollout.scores for member in members),
    }
    return {f"rollfit/{name}": value for name, value in metrics.items()}


def score_means(scores: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each score's mean over the rollouts that have it."""
    by_name: dict[str, list[float]] = {}
    for named in scores:
        for name, value in named.items():
            by_name.setdefault(name, []).append(value)
    return {f"scores/{name}": statistics.fmean(values) for name, values in by_name.items()}


def spread(name: str, values: Sequence[float]) -> dict[str, float]:
    """Nothing for no values, since any number would be charted as if it had been measured."""
    if not values:
        return {}
    return {
        f"{name}/mean": statistics.fmean(values),
        f"{name}/min": min(values),
        f"{name}/max": max(values),
    }


def _of_rollouts(members: Sequence[Member]) -> dict[str, float]:
    drops = drop_counts(members)
    known = {f"dropped/{reason}": drops[reason] for reason in _DROP_REASONS}
    faulted = [member.sampled for member in members if member.server_fault]
    played = [member for member in members if member.reason != "cancelled"]
    unrewarded = [each for each in played if each.reward is None and each.rollout.reward is None]
    return {
        "rollouts": len(members),
        "cancelled": len(members) - len(played),
        "drop_rate": drops.total() / max(len(played), 1),
        **known,
        "dropped/other": drops.total() - sum(known.values()),  # a newer gateway's reasons
        "unrewarded_share": len(unrewarded) / max(len(played), 1),
        "server_faults": len(faulted),
        # Aborts favour long rollouts, so leaving those out can teach a length of its own.
        "server_fault_tokens/mean": statistics.fmean(faulted or [0]),
        "rollout_tokens/mean": statistics.fmean(member.sampled for member in members),
    }


def _of_calls(members: Sequence[Member]) -> dict[str, float]:
    calls = [call for member in members for call in member.calls]
    metrics: dict[str, float] = {
        "calls": len(calls),
        "calls_dropped": sum(call.is_drop for call in calls),
        "calls_truncated": sum(call.outcome == "truncated" for call in calls),
    }
    for phase in ("total", "upstream", "paused", "overhead"):
        seconds = [getattr(call.timing, phase) for call in calls]
        metrics |= spread(f"timing/{phase}", seconds)
    return metrics


def _of_weights(members: Sequence[Member], rows: Sequence[Row]) -> dict[str, float]:
    versions = [version for row in rows for version in row.weight_versions if version >= 0]
    return {
        "weight_version/min": min(versions, default=-1),
        "weight_version/max": max(versions, default=-1),
        "staleness/max": max(member.staleness for member in members),
    }


def _is_thin(group: Sequence[Member]) -> bool:
    return sum(member.trainable for member in group) < 2
