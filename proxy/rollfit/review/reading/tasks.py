"""A run's rewards by task, from a few numbers for each rollout.

A rollout counts as it does in its group. One that a server or its environment failed counts for
nothing, and one whose agent died has the reward that the trainer gave it. Only a rollout that met
such trouble has its calls read, so this is far quicker than reading the steps.
"""

import zlib
from array import array
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollfit.core.packed import pack_ids
from rollfit.core.record import Call
from rollfit.review.reading import as_trained
from rollfit.review.reading.as_trained import TrainerRules
from rollfit.review.reading.stores import RolloutLocation, Stores
from rollfit.store.browser import Browser, FinishedRollout, StepKey, StepSize

# One row for each rollout that counts. Tasks and steps are given by their place in `RunTasks`.
_ROW = np.dtype(
    [
        ("task", "i4"),
        ("step", "i4"),
        ("is_validation", "?"),
        ("reward", "f8"),
        ("store", "i2"),
        ("cursor", "i8"),
    ]
)
Rows = NDArray[np.void]


class TaskKey(NamedTuple):
    """A `task_id`. Rollouts without one go by their group, or else by their own id.

    A loop may use the same group ids for other tasks in every step. So such a task is followed
    from step to step only if its first prompt is the same as well.
    """

    name: str
    prompt: int | None = None  # a digest of that prompt. None for a `task_id`.


class TaskTotals(NamedTuple):
    """Each array has one entry for each of `RunTasks.tasks`."""

    rollouts: NDArray[np.int64]
    solved: NDArray[np.int64]
    mean: NDArray[np.float64]
    last: NDArray[np.float64]  # the mean in the last step that played it


class _Counted(NamedTuple):
    name: str
    has_task_id: bool
    is_validation: bool
    reward: float
    awaits_lowest: bool
    location: RolloutLocation


class RunTasks:
    def __init__(self, stores: Stores, run: str | None) -> None:
        self.steps: list[StepKey] = []  # the earliest first
        self.tasks: list[TaskKey] = []
        self.numbers: dict[TaskKey, int] = {}  # each one's place in `tasks`
        self._stores = stores
        self._run = run
        self._read: dict[StepKey, tuple[StepSize, Rows]] = {}

    @property
    def unread(self) -> int:
        """How many steps have not been read yet."""
        return sum(key not in self._read for key in self.steps)

    def update(self, sizes: Mapping[StepKey, StepSize]) -> Iterator[None]:
        """Read the steps that are new or have changed, newest first. Yields after each rollout."""
        self.steps = [key for key in sizes if key.run == self._run]
        self._read = {key: self._read[key] for key in self.steps if key in self._read}
        for key in reversed(self.steps):
            if key not in self._read or self._read[key][0] != sizes[key]:
                yield from self._read_step(key, sizes[key])

    def rows(self) -> Rows:
        parts = [np.empty(0, _ROW)]
        for place, key in enumerate(self.steps):
            if key in self._read:
                _, rows = self._read[key]
                rows["step"] = place
                parts.append(rows)
        return np.concatenate(parts)

    def totals(self, rows: Rows, solved: float) -> TaskTotals:
        """A rollout has solved its task if its reward is at least `solved`."""
        count = len(self.tasks)
        task, step, reward = rows["task"], rows["step"], rows["reward"]
        last_step = np.zeros(count, step.dtype)
        np.maximum.at(last_step, task, step)
        is_last = step == last_step[task]
        return TaskTotals(
            rollouts=np.bincount(task, minlength=count),
            solved=np.bincount(task[reward >= solved], minlength=count),
            mean=means(task, reward, count),
            last=means(task[is_last], reward[is_last], count),
        )

    def _read_step(self, key: StepKey, size: StepSize) -> Iterator[None]:
        counted: dict[object, _Counted] = {}  # a store and its copy give the same keys
        prompts: dict[tuple[str, bool], int] = {}  # validation may reuse training's group ids
        for store, browser in enumerate(self._stores.browsers):
            rules = TrainerRules(browser.training(key))
            for finished in browser.newest_first(key):
                if rollout := _counted(browser, store, finished, rules):
                    identity = (finished.rollout_id, finished.attempt_id, finished.finished_at)
                    counted[identity] = rollout
                    group = rollout.name, rollout.is_validation
                    needs_prompt = not rollout.has_task_id and group not in prompts
                    if needs_prompt and (call := browser.first_call(finished.cursor)):
                        prompts[group] = _digest_of_prompt(call)
                yield

        earned: dict[bool, list[float]] = {False: [], True: []}  # by `is_validation`
        for each in counted.values():
            if not each.awaits_lowest:
                earned[each.is_validation].append(each.reward)
        lowest = {part: as_trained.lowest_reward(rewards) for part, rewards in earned.items()}
        no_prompt = zlib.crc32(repr(key.step).encode())  # which no other step has
        rows = []
        for each in counted.values():
            group = each.name, each.is_validation
            prompt = None if each.has_task_id else prompts.get(group, no_prompt)
            number = self._number(TaskKey(each.name, prompt))
            reward = each.reward + lowest[each.is_validation] * each.awaits_lowest
            rows.append((number, 0, each.is_validation, reward, *each.location))
        self._read[key] = size, np.array(rows, _ROW)

    def _number(self, task: TaskKey) -> int:
        if task not in self.numbers:
            self.numbers[task] = len(self.tasks)
            self.tasks.append(task)
        return self.numbers[task]


def means(
    places: NDArray[np.int32], values: NDArray[np.float64], count: int
) -> NDArray[np.float64]:
    """The mean of the values at each of `count` places, or NaN where there is none."""
    with np.errstate(invalid="ignore"):
        return np.bincount(places, values, count) / np.bincount(places, minlength=count)


def _digest_of_prompt(call: Call) -> int:
    """Two tasks may differ only in an image, which their ids do not show."""
    digest = zlib.crc32(pack_ids(call.prompt_token_ids or []))
    return zlib.crc32(array("q", call.media), digest)


def _counted(
    browser: Browser, store: int, finished: FinishedRollout, rules: TrainerRules
) -> _Counted | None:
    if finished.ending:
        return None
    reward, awaits_lowest = finished.reward, False
    if reward is None or finished.saw_outage or browser.has_a_drop(finished.cursor):
        stored = browser.finished(finished.cursor)
        if stored is None:  # retention has removed it
            return None
        scored = as_trained.scored_alone(stored[1], rules)
        if scored.reward is None:
            return None
        if reward is None:
            reward, awaits_lowest = scored.reward, scored.awaits_lowest
    return _Counted(
        name=finished.task_id or finished.group_id or finished.rollout_id,
        has_task_id=bool(finished.task_id),
        is_validation=finished.mode == "val",
        reward=reward,
        awaits_lowest=awaits_lowest,
        location=RolloutLocation(store, finished.cursor),
    )
