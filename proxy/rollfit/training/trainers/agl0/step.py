"""Stop a step that is not worth taking, from the one rollout at a time that an adapter sees."""

from collections import Counter, deque

from rollfit.training.errors import UntrainableError, check_drop_rate


class StepCheck:
    """Judges the last step's worth of rollouts. An adapter is not told where a step begins."""

    def __init__(self, rollouts: int, mini_batch_size: int, max_drop_rate: float) -> None:
        self._size = rollouts
        self._least_rows = mini_batch_size
        self._max_drop_rate = max_drop_rate
        self._reasons: deque[str | None] = deque(maxlen=rollouts)
        self._rows: deque[int] = deque(maxlen=rollouts)

    def add(self, reason: str | None, rows: int) -> None:
        self._reasons.append(reason)
        self._rows.append(rows)
        counts = Counter(reason for reason in self._reasons if reason)
        check_drop_rate(counts, self._size, self._max_drop_rate)
        total = sum(self._rows)
        if len(self._rows) == self._size and total < self._least_rows:
            problem = (
                f"The last {self._size} rollouts left {total} rows to train on, and the trainer "
                f"needs ppo_mini_batch_size={self._least_rows} for a step."
            )
            raise UntrainableError(problem, counts, self._size)
