"""Stop a step that is not worth taking, from the one rollout at a time that an adapter sees."""

from collections import Counter
from typing import Any

from rollfit.training.errors import UntrainableError, check_drop_rate
from rollfit.training.options import BatchOptions
from rollfit.training.samples import Member
from rollfit.training.samples.checks import check_unstated_options, unasked_drops


class StepCheck:
    """An adapter is not told where a step begins, so this counts each step's rollouts off."""

    def __init__(self, config: Any, options: BatchOptions, *, least_rows: int = 0) -> None:
        self._size: int = config.data.train_batch_size * config.actor_rollout_ref.rollout.n
        self._options = options
        self._least_rows = least_rows
        self.restart()

    def restart(self) -> None:
        """The next rollout is the first of a step."""
        self._members: list[Member] = []
        self._drops: Counter[str] = Counter()
        self._rows = 0
        self._tokens_cut_off = 0

    def add(self, member: Member, rows: int = 0, tokens_cut_off: int = 0) -> None:
        """`tokens_cut_off` are those that are lost because `split_at_cuts` is not stated."""
        if len(self._members) == self._size:
            self.restart()
        self._members.append(member)
        self._drops += unasked_drops([member], self._options)
        self._rows += rows
        self._tokens_cut_off += tokens_cut_off
        check_drop_rate(self._drops, self._size, self._options.max_drop_rate)
        if len(self._members) == self._size:
            check_unstated_options(self._members, self._options)
            self._check_cuts()
            self._check_rows()

    def _check_cuts(self) -> None:
        with_loss = sum(member.sampled - member.untrained.total() for member in self._members)
        if self._tokens_cut_off > with_loss * max(0.5, self._options.max_drop_rate):
            problem = (
                f"Cuts broke these rollouts into pieces, and {self._tokens_cut_off} of their "
                f"{with_loss} tokens with loss are outside each one's longest. Set "
                "split_at_cuts=True to train on every piece, which counts the reward once for "
                "each, or split_at_cuts=False to go on without them."
            )
            raise UntrainableError(problem, self._drops, self._size)

    def _check_rows(self) -> None:
        if self._rows < self._least_rows:
            problem = (
                f"The last {self._size} rollouts left {self._rows} rows to train on, and the "
                f"trainer needs ppo_mini_batch_size={self._least_rows} for a step."
            )
            raise UntrainableError(problem, self._drops, self._size)
