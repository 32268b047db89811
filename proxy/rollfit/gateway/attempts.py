"""What the gateway remembers of recent attempts. It is bounded, and starts afresh on a restart."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from cachetools import LRUCache

from rollfit.core.record import Task
from rollfit.gateway.answers import Answers
from rollfit.gateway.breaker import Loss
from rollfit.gateway.stages import Arrival

_MOST_ATTEMPTS = 32_768


@dataclass(slots=True)
class AttemptMemory:
    tasks: dict[Task, bool] | None = None  # see tasks.py; None until the store has been asked
    answers: Answers = field(default_factory=Answers)
    has_turn: bool = False
    placeholders: int = 0
    refusals: int = 0
    latest_refused: int = 0  # a bit for each of its latest calls
    loss: Loss | None = None
    prompts: tuple[tuple[int, int], ...] = ()  # digests of the latest, as forwarded and as asked


class Attempts:
    def __init__(self) -> None:
        self._attempts: LRUCache[Hashable, AttemptMemory] = LRUCache(_MOST_ATTEMPTS)

    def memory(self, arrival: Arrival) -> AttemptMemory:
        if arrival.identity.rollout_id is None:
            return AttemptMemory()  # no later call can belong to it
        try:
            return self._attempts[arrival.attempt]
        except KeyError:
            memory = self._attempts[arrival.attempt] = AttemptMemory()
            return memory

    def memories(self) -> Iterable[AttemptMemory]:
        return list(self._attempts.values())
