"""A batch's flat metrics. The names are the same in every batch, so charts have no holes."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from rollfit.core.record import Call
from rollfit.training.samples.breaks import CAUSES
from rollfit.training.samples.faults import refusal_of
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
_CALL_COUNTS: dict[str, Callable[[Call], bool]] = {
    "calls": lambda _: True,
    "calls_dropped": lambda call: call.is_drop,
    "calls_truncated": lambda call: call.outcome == "truncated",
    "calls_continued": lambda call: "continued" in call.notes,
    "calls_resent": lambda call: "rerun" in call.notes,
}
_PHASES = ("total", "upstream", "paused", "overhead")


@dataclass(slots=True)
class Spread:
    """What is known of some numbers without keeping them."""

    count: int = 0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    def add(self, values: Sequence[float]) -> Self:
        self.count += len(values)
        self.total += math.fsum(values)
        self.least = min([self.least, *values])
        self.most = max([self.most, *values])
        return self

    @property
    def mean(self) -> float:
        """0 if there are no numbers."""
        return self.total / max(self.count, 1)

    def metrics(self, name: str) -> dict[str, float]:
        """With no numbers there are none, so no chart shows one."""
        if not self.count:
            return {}
        return {f"{name}/mean": self.mean, f"{name}/min": self.least, f"{name}/max": self.most}


class GroupTotals(NamedTuple):
    rewards: Spread
    trainable: int  # its rollouts that have a token to train on


class Totals:
    """What the metrics need of rollouts. A batch adds all at once, and an eval one at a time."""

    def __init__(self) -> None:
        self.rewards = Spread()
        self._counts: Counter[str] = Counter()
        self._drops: Counter[str] = Counter()
        self._spreads: defaultdict[str, Spread] = defaultdict(Spread)
        self._scores: defaultdict[str, Spread] = defaultdict(Spread)

    def add(self, rollouts: Sequence[ScoredRollout], rows: Sequence[Row]) -> None:
        """`rows` are those that the trainer gets."""
        self.rewards.add([scored.reward for scored in rollouts if scored.reward is not None])
        self._add_rollouts(rollouts)
        self._add_calls([call for scored in rollouts for call in scored.calls])
        self._counts.update(
            rows=len(rows),
            rows_minimal=sum(row.minimal for row in rows),
            loss_tokens=sum(row.loss_tokens for row in rows),
        )
        versions = [version for row in rows for version in row.weight_versions if version >= 0]
        self._spreads["weight_version"].add(versions)

    def metrics(
        self, groups: Sequence[GroupTotals], ledger: Ledger, layout: Counter[str]
    ) -> dict[str, float]:
        """`layout` counts what was done to place the rows."""
        counts = self._counts + layout
        versions = self._spreads["weight_version"]
        metrics: dict[str, float] = {
            **self._of_rollouts(),
            "groups": len(groups),
            "thin_groups": sum(group.trainable < 2 for group in groups),
            "equal_reward_groups": sum(_are_equal(group.rewards) for group in groups),
            **self._of_calls(),
            "rows": counts["rows"],
            "rows_minimal": counts["rows_minimal"] - counts["rows_padding"],
            "loss_tokens": counts["loss_tokens"],
            **{name: counts[name] for name in _COUNTS},
            **ledger.metrics(),
            "weight_version/min": versions.least if versions.count else -1,
            "weight_version/max": max(versions.most, -1),
            "staleness/max": max(self._spreads["staleness"].most, 0),
            **self.rewards.metrics("reward"),
            **{f"scores/{name}": scores.mean for name, scores in self._scores.items()},
        }
        return {f"rollfit/{name}": value for name, value in metrics.items()}

    def _add_rollouts(self, rollouts: Sequence[ScoredRollout]) -> None:
        counts, spreads = self._counts, self._spreads
        self._drops += drop_counts(rollouts)
        for scored in rollouts:
            counts.update(scored.counts)
            spreads["rollout_tokens"].add([scored.sampled])
            spreads["staleness"].add([scored.staleness])
            if scored.reason == "cancelled":
                counts["cancelled"] += 1
            elif scored.reward is None and scored.rollout.reward is None:
                counts["unrewarded"] += 1
            if scored.server_fault:
                spreads["server_fault_tokens"].add([scored.sampled])
            if scored.reason == "environment_fault":
                counts["environment_faults"] += 1
                if scored.calls:
                    spreads["environment_fault_calls"].add([len(scored.calls)])
                    spreads["environment_fault_tokens"].add([scored.sampled])
        for name, values in _by_name(_scores(rollouts)).items():
            self._scores[name].add(values)

    def _of_rollouts(self) -> dict[str, float]:
        counts, spreads = self._counts, self._spreads
        rollouts = spreads["rollout_tokens"].count
        played = max(rollouts - counts["cancelled"], 1)
        broken = counts["environment_faults"]
        calls_at_fault = spreads["environment_fault_calls"]
        return {
            "rollouts": rollouts,
            "cancelled": counts["cancelled"],
            "drop_rate": self._drops.total() / played,
            **{f"dropped/{reason}": self._drops[reason] for reason in DROP_REASONS},
            "unrewarded_share": counts["unrewarded"] / played,
            "server_faults": spreads["server_fault_tokens"].count,
            # Aborts favour long rollouts, so leaving those out can teach a length of its own.
            "server_fault_tokens/mean": spreads["server_fault_tokens"].mean,
            "environment_faults": broken,
            "environment_faults/before_first_call": broken - calls_at_fault.count,
            # A policy that has learnt to break its environment shows here.
            "environment_fault_calls/mean": calls_at_fault.mean,
            "environment_fault_tokens/mean": spreads["environment_fault_tokens"].mean,
            "rollout_tokens/mean": spreads["rollout_tokens"].mean,
        }

    def _add_calls(self, calls: Sequence[Call]) -> None:
        for name, applies in _CALL_COUNTS.items():
            self._counts[name] += sum(map(applies, calls))
        for phase in _PHASES:
            self._spreads[phase].add([getattr(call.timing, phase) for call in calls])

    def _of_calls(self) -> dict[str, float]:
        metrics: dict[str, float] = {name: self._counts[name] for name in _CALL_COUNTS}
        for phase in _PHASES:
            metrics |= self._spreads[phase].metrics(f"timing/{phase}")
        return metrics


def batch_metrics(
    rollouts: Sequence[ScoredRollout],
    groups: Sequence[Sequence[ScoredRollout]],
    ledger: Ledger,
    rows: Sequence[Row],
    layout: Counter[str],
) -> dict[str, float]:
    totals = Totals()
    totals.add(rollouts, rows)
    return totals.metrics([_totals_of(group) for group in groups], ledger, layout)


def _totals_of(group: Sequence[ScoredRollout]) -> GroupTotals:
    rewards = [scored.reward for scored in group if scored.reward is not None]
    return GroupTotals(Spread().add(rewards), sum(scored.trainable for scored in group))


def _are_equal(rewards: Spread) -> bool:
    return rewards.count > 1 and rewards.least == rewards.most


def _scores(rollouts: Iterable[ScoredRollout]) -> list[dict[str, float]]:
    return [scored.rollout.scores for scored in rollouts if not scored.is_failed_try]


def score_means(scores: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each score's mean over the rollouts that have it."""
    return {f"scores/{name}": statistics.fmean(each) for name, each in _by_name(scores).items()}


def _by_name(scores: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    by_name: dict[str, list[float]] = {}
    for named in scores:
        for name, value in named.items():
            by_name.setdefault(name, []).append(value)
    return by_name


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
        **Spread().add(rewards).metrics("reward"),
    }
    return {f"rollfit/val/{name}": value for name, value in metrics.items()}


def _was_not_served(scored: ScoredRollout) -> bool:
    """Validation needs no ids, so a verdict on its turns makes no drop."""
    is_refused = refusal_of(scored.calls) not in (None, "over_limit")
    return scored.is_failed_try or not scored.calls or is_refused


def _was_truncated(scored: ScoredRollout) -> bool:
    return any(call.outcome == "truncated" for call in scored.calls)
