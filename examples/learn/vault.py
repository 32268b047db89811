"""The task: open a vault's four locks, one after the other, with as few keys as possible.

The first two locks show the colour of their key. The last two show a fruit, and take the key of
that fruit's colour. So the fruits are a skill that only late turns need, and only they can teach.
"""

import random

COLOURS = ["red", "green", "yellow", "purple"]
FRUITS = {"cherry": "red", "lime": "green", "banana": "yellow", "plum": "purple"}
FILLER = ["dust", "moss", "stone", "rust", "cobweb", "echo", "draught", "shadow"]
LOCKS = 4
TURNS = 8
LENGTHS = 8  # of an observation; this many tasks in a row have one of each

# No task is in two of these sets, nor in two seeds' or steps'.
HELD_OUT = range(8 * LENGTHS)
PRETRAINING = range(1_000, 1_000_000)


def training_tasks(seed: int, step: int) -> list[int]:
    first = (seed + 1) * 1_000_000_000 + step * LENGTHS
    return list(range(first, first + LENGTHS))


class Vault:
    """One episode. The task's number decides the locks, and how wordy the observations are."""

    def __init__(self, task: int) -> None:
        self._random = random.Random(task)
        self._words = 3 * (task % LENGTHS)
        self._signs = self._random.choices(COLOURS, k=2) + self._random.choices(list(FRUITS), k=2)
        self.opened = 0
        self.turns = 0

    @property
    def sign(self) -> str:
        return self._signs[self.opened]

    @property
    def over(self) -> bool:
        return self.opened == LOCKS or self.turns == TURNS

    @property
    def reward(self) -> float:
        """Locks per turn, from 0 to 1. Stopping early saves no turns."""
        if self.opened < LOCKS:
            return self.opened / TURNS
        return LOCKS / self.turns

    def look(self) -> str:
        filler = self._random.choices(FILLER, k=self._words)
        return " ".join(["You see", *filler, self.sign])

    def try_key(self, key: str) -> None:
        self.turns += 1
        if key == FRUITS.get(self.sign, self.sign):
            self.opened += 1
