"""An eval's figures, from rollouts that are added one at a time and in any order.

Nothing is kept of a rollout. A task has a few totals, and lengths are counted by their value.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rollfit.training.plugin.player import AGENT_ERROR
from rollfit.training.samples import ScoredRollout
from rollfit.training.samples.ledger import ledger_of
from rollfit.training.samples.metrics import GroupTotals, Spread, Totals
from rollfit.training.samples.turns import is_cut

HELD = 0.99  # the share of lengths that a suggested cap holds


@dataclass(slots=True)
class _TaskTotals:
    played: int = 0  # without the tries that a fault ended
    solved: int = 0
    trainable: int = 0
    rewards: Spread = field(default_factory=Spread)


class Figures:
    def __init__(self, groups: Iterable[str], n: int, solved: float) -> None:
        self.n = n
        self.solved = solved
        self.totals = Totals()
        self.ledger = ledger_of([])
        self.agent_errors: Counter[str] = Counter()  # by the exception's class
        self.played = 0
        self.lowest = 0.0  # of the rewards that plays returned, if it is below 0
        self._tasks = {group: _TaskTotals() for group in groups}
        self._squares = 0.0  # the sum of the rewards' squares
        self._lengths: dict[str, Counter[int]] = {
            "prompt": Counter(),
            "reply": Counter(),
            "row_response": Counter(),
        }
        self._cut_replies = 0

    def add(self, scored: ScoredRollout) -> None:
        """Passes over what an interruption cancelled, and what this eval does not ask for."""
        task = self._tasks.get(scored.rollout.group_id or "")
        if task is None or task.played == self.n or scored.reason == "cancelled":
            return
        self.totals.add([scored], scored.rows)
        self.ledger = self.ledger.plus(ledger_of([scored]))
        if scored.is_failed_try:
            return
        self.played += 1
        task.played += 1
        if error := scored.rollout.metadata.get(AGENT_ERROR):
            self.agent_errors[error] += 1
        elif scored.reward is not None:
            self.lowest = min(self.lowest, scored.reward)
        if scored.reward is not None:
            task.rewards.add([scored.reward])
            task.solved += scored.reward >= self.solved and not error
            task.trainable += scored.trainable
            self._squares += scored.reward**2
        self._add_lengths(scored)

    def missing(self, group: str) -> int:
        return self.n - self._tasks[group].played

    @property
    def wanted(self) -> int:
        return self.n * len(self._tasks)

    @property
    def always_solved(self) -> list[str]:
        """The groups of those tasks."""
        return [name for name, task in self._tasks.items() if 0 < task.solved == task.rewards.count]

    @property
    def never_solved(self) -> list[str]:
        return [name for name, task in self._tasks.items() if task.solved == 0 < task.rewards.count]

    @property
    def cut_share(self) -> float:
        """Of the replies. One that ran into a limit would have been longer."""
        return self._cut_replies / max(self._lengths["reply"].total(), 1)

    def metrics(self) -> dict[str, float]:
        """Those of a batch of the same rollouts, and the eval's own."""
        tasks = [task for task in self._tasks.values() if task.rewards.count]
        own: dict[str, float] = {
            "agent_errors": self.agent_errors.total(),
            "missing": self.wanted - self.played,
            "tasks": len(self._tasks),
            "tasks/always_solved": len(self.always_solved),
            "tasks/never_solved": len(self.never_solved),
        }
        if (error := self._standard_error(tasks)) is not None:
            own["reward/stderr"] = error
        for k in _ks(self.n):
            if chances := [_pass_at(k, task) for task in tasks if task.rewards.count >= k]:
                own[f"pass@{k}"] = statistics.fmean(chances)
        for name, lengths in self._lengths.items():
            if lengths:
                own[f"caps/{name}_tokens"] = _holding_most(lengths)
        groups = [GroupTotals(task.rewards, task.trainable) for task in tasks]
        of_batch = self.totals.metrics(groups, self.ledger, layout=Counter())
        return of_batch | {f"rollfit/{name}": value for name, value in own.items()}

    def _add_lengths(self, scored: ScoredRollout) -> None:
        for call in scored.calls:
            if asked := call.prompt_tokens_original or call.prompt_tokens:
                self._lengths["prompt"][asked] += 1
        for row in scored.rows:
            if not row.minimal:
                self._lengths["row_response"][len(row.response)] += 1
            for entry in row.entries:
                self._lengths["reply"][entry.turn.tokens] += 1
                self._cut_replies += is_cut(entry.turn.choice)

    def _standard_error(self, tasks: Sequence[_TaskTotals]) -> float | None:
        """Of the mean reward. A task's rollouts are alike, so each task is one cluster.

        With n rollouts of each task, this is the standard error of the tasks' means. With a single
        task, it is that of its rollouts.
        """
        count, mean = self.totals.rewards.count, self.totals.rewards.mean
        if count < 2:
            return None
        if len(tasks) == 1:
            clusters = count
            squares = max(self._squares - count * mean**2, 0)
        else:
            clusters = len(tasks)
            squares = sum((task.rewards.total - task.rewards.count * mean) ** 2 for task in tasks)
        return math.sqrt(squares * clusters / (clusters - 1)) / count


def _ks(n: int) -> list[int]:
    """For 12, these are 1, 2, 4, 8 and 12."""
    return sorted({n, *(2**power for power in range(n.bit_length()))})


def _pass_at(k: int, task: _TaskTotals) -> float:
    """The chance that k of the task's rollouts, drawn without replacement, include a solved one."""
    count = task.rewards.count
    return 1 - math.comb(count - task.solved, k) / math.comb(count, k)


def _holding_most(lengths: Counter[int]) -> int:
    """The least cap that holds the share `HELD` of them."""
    left = math.ceil(HELD * lengths.total())
    for length in sorted(lengths):
        left -= lengths[length]
        if left <= 0:
            break
    return length
