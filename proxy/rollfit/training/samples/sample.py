"""The samples of a step, which every layout and every trainer's rows are made from."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.training.errors import UntrainableError, check_drop_rate
from rollfit.training.options import LOWEST, BatchOptions
from rollfit.training.samples.checks import check_unstated_options, played, unasked_drops
from rollfit.training.samples.episodes import Episode, mode_of, once_each, read_episode
from rollfit.training.samples.groups import advantages, group_members, has_equal_rewards
from rollfit.training.samples.ledger import Ledger, ledger_of, warn_once
from rollfit.training.samples.members import Member, make_member, with_lowest_rewards
from rollfit.training.samples.metrics import batch_metrics
from rollfit.training.samples.rows import Row
from rollfit.training.samples.standing import standings_of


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
    """Iterates over the samples group by group, and keeps the rollouts that gave none."""

    def __init__(self, members: list[Member], options: BatchOptions) -> None:
        members = with_lowest_rewards(members)
        self.options = options
        if options.equal_rewards == "leave_out":
            members = _without_equal_groups(members)
        self.members = members
        self._groups = group_members(members)
        self._by_member: dict[Member, list[Sample]] = {}
        for uid, group in self._groups.items():
            rewards = [member.reward for member in group if member.reward is not None]
            scored = zip(group, rewards, advantages(rewards, options.normalize_std), strict=True)
            for member, reward, advantage in scored:
                of_rollout = (member.rollout, uid, reward, advantage, member.reason)
                self._by_member[member] = [
                    Sample(row, *of_rollout, member.turn_rewards) for row in member.rows
                ]

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self._by_member.values())

    def __len__(self) -> int:
        return sum(map(len, self._by_member.values()))

    def of(self, member: Member) -> list[Sample]:
        """In the order of their latest turn. A member without a reward has none."""
        return self._by_member.get(member, [])

    def check(self) -> None:
        """Raise UntrainableError if an option that is not stated takes over half of the loss."""
        check_unstated_options(self.members, self.options)

    @cached_property
    def ledger(self) -> Ledger:
        return ledger_of(self.members)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """As a batch's, for a trainer that takes every sample."""
        return self.metrics_of([sample.row for sample in self], Counter())

    def metrics_of(
        self, rows: Sequence[Row], layout: Counter[str], *, tokens_left_out: int = 0
    ) -> dict[str, float]:
        """For a layout that gives the trainer `rows`, and counts in `layout` what that took."""
        ledger = self.ledger.leaving_out(tokens_left_out)
        ledger.warn()
        return batch_metrics(self.members, list(self._groups.values()), ledger, rows, layout)


def samples(
    rollouts: Iterable[Rollout | PackedRollout], options: BatchOptions, *, step: int | None = None
) -> Samples:
    """The samples of `step`, or of all the rollouts given, which are read once and one at a time.

    Raises UntrainableError if too many were dropped or masked, or none has a token to train on.
    """
    found = Samples(members_of(rollouts, options, step), options)
    _check_worth_a_step(found, step)
    found.ledger.warn()
    return found


def members_of(
    rollouts: Iterable[Rollout | PackedRollout], options: BatchOptions, step: int | None = None
) -> list[Member]:
    episodes = list(_training_episodes(rollouts, step))
    return [make_member(standing) for standing in standings_of(episodes, options)]


def _training_episodes(
    rollouts: Iterable[Rollout | PackedRollout], step: int | None
) -> Iterator[Episode]:
    for rollout in once_each(rollouts, step):
        mode = mode_of(rollout)
        if mode == "train":
            yield read_episode(rollout)
        elif mode != "val":
            warn_once(
                "unknown_rollout_mode",
                f"Rollouts of the mode {mode!r} are not trained on, since this version does not "
                "know it: upgrade rollfit on the trainer's side.",
            )


def _without_equal_groups(members: Sequence[Member]) -> list[Member]:
    groups = filter(has_equal_rewards, group_members(members).values())
    equal = set(itertools.chain.from_iterable(groups))
    return [each.without_rows("equal_rewards") if each in equal else each for each in members]


def _check_worth_a_step(found: Samples, step: int | None) -> None:
    members, options = played(found.members), found.options
    if not members:
        problem = "No training rollout has finished"
        if step is not None:
            problem += f" in step {step}"
        remedy = "Finish each one with its reward, group_id and step before building the batch."
        raise UntrainableError(f"{problem}. {remedy}", {}, 0)
    found.check()
    if not any(member.trainable for member in members):
        reasons = Counter(member.reason for member in members if member.reason)
        problem = f"None of the {len(members)} rollouts has a token to train on."
        raise UntrainableError(problem, reasons, len(members))
    check_drop_rate(unasked_drops(members, options), len(members), options.max_drop_rate)
    in_groups = [member for member in members if member.reward is not None]
    if options.failure_reward == LOWEST and all(_got_failure_reward(each) for each in in_groups):
        problem = f"None of the {len(members)} rollouts has a reward, so none has an advantage."
        raise UntrainableError(problem, {"no_reward": len(in_groups)}, len(members))


def _got_failure_reward(member: Member) -> bool:
    return bool(member.counts["failure_rewards"])
