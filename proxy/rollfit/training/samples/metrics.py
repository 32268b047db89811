"""A batch's flat metrics. The names are the same in every batch, so charts have no holes."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rollfit.training.errors import REMEDIES
from rollfit.training.samples.members import Member, drop_counts
from rollfit.training.samples.rows import Row
from rollfit.training.samples.sample import Samples

_DROP_REASONS = [reason for reason in REMEDIES if reason != "reply_cut"]
_COUNTS = (
    "calls_superseded",
    "overflow_rewards",
    "replies_cut",
    "turns_masked",
    "turns_too_wide",
    "turns_without_ids",
    "prefix_breaks",
    "width_breaks",
    "extra_choices",
    "rows_padding",
    "rows_split",
    "rows_left_out",
)


def batch_metrics(samples: Samples, rows: Sequence[Row], layout: Counter[str]) -> dict[str, float]:
    """`rows` are those that the trainer gets, and `layout` counts what was done to place them."""
    members = samples.members
    counts = sum((member.counts for member in members), layout)
    drops = drop_counts(members)
    groups = samples.groups.values()
    rewards = [member.reward for member in members if member.reward is not None]
    calls = [call for member in members for call in member.calls]
    metrics: dict[str, float] = {
        "rollouts": len(members),
        "drop_rate": drops.total() / len(members),
        **{f"dropped/{reason}": drops[reason] for reason in _DROP_REASONS},
        "unrewarded_share": (len(members) - len(rewards)) / len(members),
        "groups": len(groups),
        "thin_groups": sum(_is_thin(group) for group in groups),
        "calls": len(calls),
        "calls_dropped": sum(call.is_drop for call in calls),
        "calls_truncated": sum(call.outcome == "truncated" for call in calls),
        "rows": len(rows),
        "rows_minimal": sum(row.minimal for row in rows) - counts["rows_padding"],
        "loss_tokens": sum(sum(row.mask) for row in rows),
        **{name: counts[name] for name in _COUNTS},
        **spread("reward", rewards),
    }
    for phase in ("total", "upstream", "paused", "overhead"):
        seconds = [getattr(call.timing, phase) for call in calls]
        metrics |= spread(f"timing/{phase}", seconds)
    return {f"rollfit/{name}": value for name, value in metrics.items()}


def _is_thin(group: Sequence[Member]) -> bool:
    return sum(member.trainable for member in group) < 2


def score_means(scores: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each score's mean over the rollouts that have it."""
    by_name: dict[str, list[float]] = {}
    for named in scores:
        for name, value in named.items():
            by_name.setdefault(name, []).append(value)
    return {f"scores/{name}": statistics.fmean(values) for name, values in by_name.items()}


def spread(name: str, values: Sequence[float]) -> dict[str, float]:
    return {
        f"{name}/mean": statistics.fmean(values),
        f"{name}/min": min(values),
        f"{name}/max": max(values),
    }
