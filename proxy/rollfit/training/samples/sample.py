"""The samples of a step, which every layout and every trainer's rows are made from."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.training.options import LOWEST, BatchOptions
from rollfit.training.samples.checks import (
    UntrainableError,
    check_drop_rate,
    check_unstated_options,
    played,
    unasked_drops,
)
from rollfit.training.samples.facts import facts_of_batch
from rollfit.training.samples.groups import advantages, groups_of, has_equal_rewards
from rollfit.training.samples.ledger import Ledger, ledger_of
from rollfit.training.samples.metrics import batch_metrics
from rollfit.training.samples.packing import mode_of, once_each, pack
from rollfit.training.samples.rows import Row
from rollfit.training.samples.scoring import (
    ScoredRollout,
    score_rollout,
    tries_of,
    with_lowest_rewards,
)
from rollfit.training.samples.trajectory import read_trajectory


@dataclass(frozen=True)
class Sample:
    """One unpadded row. Its reward, advantage and reason are its rollout's."""

    row: Row
    rollout: Rollout  # without its calls
    uid: str  # its group
    reward: float  # with the turns' rewards
    advantage: float
    reason: str | None  # why the rollout was dropped, or carries no loss
    turn_rewards: Sequence[tuple[int, float]] = ()  # of the turns in its rollout's rows, by place

    @property
    def token_rewards(self) -> NDArray[np.float32]:
        """Each turn's reward on its last token, and the rest of the reward on the row's last.

        GAE skips masked positions, and with them any reward that sits there. So a reward moves
        back to the nearest token with loss, or failing that, on to the first.
        """
        mask = self.row.mask
        carriers = np.flatnonzero(mask)
        if not carriers.size:
            carriers = np.array([len(mask) - 1])
        by_place = dict(self.turn_rewards)
        rewards = np.zeros(len(mask), np.float32)
        rewards[carriers[-1]] = self.reward - sum(by_place.values())
        for entry in self.row.entries:
            if entry.place in by_place:
                before = int(np.searchsorted(carriers, self.row.span(entry).stop))
                rewards[carriers[max(before - 1, 0)]] += by_place[entry.place]
        return rewards


class Samples:
    """A step's samples, group by group.

    `rollouts` also has the rollouts that gave none. `tries` has those and the failed tries that
    they replaced, and is what the ledger and the metrics count.
    """

    def __init__(self, rollouts: list[ScoredRollout], options: BatchOptions) -> None:
        rollouts = with_lowest_rewards(rollouts)
        self.options = options
        if options.equal_rewards == "leave_out":
            rollouts = _without_equal_groups(rollouts)
        self.rollouts = rollouts
        self.tries = tries_of(rollouts)
        self._groups = groups_of(rollouts)
        self._by_rollout: dict[ScoredRollout, list[Sample]] = {}
        for uid, group in self._groups.items():
            rewards = [scored.reward for scored in group if scored.reward is not None]
            found = advantages(rewards, options.normalize_std)
            for scored, reward, advantage in zip(group, rewards, found, strict=True):
                of_rollout = (scored.rollout, uid, reward, advantage, scored.reason)
                self._by_rollout[scored] = [
                    Sample(row, *of_rollout, scored.turn_rewards) for row in scored.rows
                ]

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self._by_rollout.values())

    def __len__(self) -> int:
        return sum(map(len, self._by_rollout.values()))

    def of(self, scored: ScoredRollout) -> list[Sample]:
        """The rollout's samples, in the order of their last turns. Without a reward it has none."""
        return self._by_rollout.get(scored, [])

    def check(self) -> None:
        """Raise UntrainableError if an option that is not stated takes over half of the loss."""
        check_unstated_options(self.rollouts, self.options)

    @cached_property
    def ledger(self) -> Ledger:
        return ledger_of(self.tries)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """A batch's metrics, for a trainer that takes every sample."""
        return self.metrics_of([sample.row for sample in self], Counter())

    def metrics_of(
        self, rows: Sequence[Row], layout: Counter[str], *, tokens_left_out: int = 0
    ) -> dict[str, float]:
        """The metrics when the trainer gets `rows`. `layout` counts the rows added or left out."""
        ledger = self.ledger.leaving_out(tokens_left_out)
        ledger.warn()
        return batch_metrics(self.tries, list(self._groups.values()), ledger, rows, layout)


def samples(
    rollouts: Iterable[Rollout | PackedRollout], options: BatchOptions, *, step: int | None = None
) -> Samples:
    """The samples of `step`, or of all the rollouts given, which are read once and one at a time.

    Raises UntrainableError if too many were dropped or masked, or none has a token to train on.
    """
    scored_rollouts = score_training(map(pack, rollouts), options, step)
    found = Samples(scored_rollouts, options)
    _check_worth_a_step(found, step)
    found.ledger.warn()
    return found


def score_training(
    rollouts: Iterable[PackedRollout], options: BatchOptions, step: int | None = None
) -> list[ScoredRollout]:
    """Score the training rollouts among these, with none of a batch's checks."""
    training = (packed for packed in once_each(rollouts, step) if mode_of(packed) == "train")
    trajectories = [read_trajectory(packed) for packed in training]
    return [score_rollout(facts) for facts in facts_of_batch(trajectories, options)]


def score_validation(
    rollouts: Iterable[PackedRollout], options: BatchOptions
) -> list[ScoredRollout]:
    """Score validation rollouts, for a trainer that reports their rewards and shows their rows.

    A crash or an overflow gets the reward that it gets in training. No length penalty applies.
    """
    options = replace(options, cut_replies="keep", penalty_limit=None)
    trajectories = [read_trajectory(packed, mode="val") for packed in rollouts]
    return [score_rollout(facts) for facts in facts_of_batch(trajectories, options)]


def _without_equal_groups(rollouts: Sequence[ScoredRollout]) -> list[ScoredRollout]:
    groups = filter(has_equal_rewards, groups_of(rollouts).values())
    equal = set(itertools.chain.from_iterable(groups))
    return [each.without_rows("equal_rewards") if each in equal else each for each in rollouts]


def _check_worth_a_step(found: Samples, step: int | None) -> None:
    rollouts, options = played(found.rollouts), found.options
    if not rollouts:
        problem = "No training rollout has finished"
        if step is not None:
            problem += f" in step {step}"
        remedy = "Finish each one with its reward, group_id and step before building the batch."
        raise UntrainableError(f"{problem}. {remedy}", {}, 0)
    found.check()
    if not any(scored.trainable for scored in rollouts):
        reasons = Counter(scored.reason for scored in rollouts if scored.reason)
        problem = f"None of the {len(rollouts)} rollouts has a token to train on."
        raise UntrainableError(problem, reasons, len(rollouts))
    check_drop_rate(unasked_drops(rollouts, options), len(rollouts), options.max_drop_rate)
    in_groups = [scored for scored in rollouts if scored.reward is not None]
    if options.failure_reward == LOWEST and all(_got_failure_reward(each) for each in in_groups):
        problem = f"None of the {len(rollouts)} rollouts has a reward, so none has an advantage."
        raise UntrainableError(problem, {"no_reward": len(in_groups)}, len(rollouts))


def _got_failure_reward(scored: ScoredRollout) -> bool:
    return bool(scored.counts["failure_rewards"])
