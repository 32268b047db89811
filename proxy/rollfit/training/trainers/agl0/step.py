"""Stop a step that is not worth taking, from the one rollout at a time that an adapter sees."""

from collections import Counter

from rollfit.training.errors import UntrainableError, check_drop_rate


class StepCheck:
    """An adapter is not told where a step begins, so this counts each step's rollouts off."""

    def __init__(self, rollouts: int, mini_batch_size: int, max_drop_rate: float) -> None:
        self._size = rollouts
        self._least_rows = mini_batch_size
        self._max_drop_rate = max_drop_rate
        self.restart()

    def restart(self) -> None:
        """The next rollout is the first of a step."""
        self._seen = 0
        self._rows = 0
        self._drops: Counter[str] = Counter()

    def add(self, drop_reason: str | None, rows: int) -> None:
        if self._seen == self._size:
            self.restart()
        self._seen += 1
        self._rows += rows
        if drop_reason:
            self._drops[drop_reason] += 1
        check_drop_rate(self._drops, self._size, self._max_drop_rate)
        if self._seen == self._size and self._rows < self._least_rows:
            problem = (
                f"The last {self._size} rollouts left {self._rows} rows to train on, and the "
                f"trainer needs ppo_mini_batch_size={self._least_rows} for a step."
            )
            raise UntrainableError(problem, self._drops, self._size)
