"""Several gateways' stores as one: a step may be spread over them all."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple, Self

from rollfit.core.packed import PackedRollout
from rollfit.store.browser import Browser, Head, StepKey, StepSize
from rollfit.store.tables import EpisodeKey

State = Literal["finished", "unfinished", "discarded", "no_rollout"]


class Place(NamedTuple):
    """Of a finished rollout."""

    store: int
    cursor: int


class Found(NamedTuple):
    """An episode, or a call that is in none."""

    store: int
    key: EpisodeKey
    state: State
    head: Head | None = None  # if it was finished
    call: int | None = None  # the cursor of a call with no rollout


class Stores:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)
        with ExitStack() as stack:
            self.browsers = [stack.enter_context(Browser(path)) for path in paths]
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def revision(self) -> list[tuple[int, bool]]:
        return [browser.revision() for browser in self.browsers]

    def steps(self) -> dict[StepKey, StepSize]:
        """By run, and then by step."""
        sizes: dict[StepKey, StepSize] = {}
        for browser in self.browsers:
            for key, size in browser.steps().items():
                sizes[key] = _sum(size, sizes.get(key))
        return {key: sizes[key] for key in sorted(sizes, key=_order)}

    def mean_reward(self, key: StepKey) -> float | None:
        """Of the training rollouts as they were finished, which takes no reading of calls."""
        heads = [head for browser in self.browsers for head in browser.heads(key)]
        rewards = [
            head.reward for head in heads if head.mode == "train" and head.reward is not None
        ]
        return statistics.fmean(rewards) if rewards else None

    def group_of(self, found: Found) -> list[Place]:
        """The places of a finished rollout and of all that share its group."""
        head = found.head
        assert head is not None
        if head.group_id is None:
            return [Place(found.store, head.cursor)]
        return self.places(StepKey(head.run, head.step), head.group_id)

    def places(self, key: StepKey, group_id: str | None = None) -> list[Place]:
        """Of a step's rollouts, or one group's, in the order in which a batch reads them."""
        return [
            Place(store, cursor)
            for store, browser in enumerate(self.browsers)
            for cursor in browser.kept(key, group_id)
        ]

    def lowest_first(self, key: StepKey, *, discarded: bool = False) -> list[Found]:
        """A step's rollouts. Those with no reward come before all others."""
        heads = [
            (store, head)
            for store, browser in enumerate(self.browsers)
            for head in browser.heads(key, discarded=discarded)
        ]
        heads.sort(key=lambda pair: reward_order(pair[1].reward))
        return [_finished(store, head) for store, head in heads]

    def find(self, rollout_id: str) -> list[Found]:
        """Each episode with this id, the discarded last. Failing that, the call that has it."""
        found = []
        for store, browser in enumerate(self.browsers):
            found += [_finished(store, head) for head in browser.heads_named(rollout_id)]
            for episode in browser.unfinished_episodes(rollout_id):
                state: State = "discarded" if episode.is_discarded else "unfinished"
                found.append(Found(store, episode.key, state))
        if found:
            return sorted(found, key=lambda each: (each.state == "discarded", each.head is None))
        for store, browser in enumerate(self.browsers):
            if cursor := browser.call_cursor(None, rollout_id):
                found.append(Found(store, EpisodeKey(rollout_id, "", 0), "no_rollout", call=cursor))
        return found

    def read(self, found: Found) -> PackedRollout | None:
        browser = self.browsers[found.store]
        if found.head:
            return browser.readable(found.head.cursor)
        if found.call:
            return browser.lone_call(found.call)
        return browser.so_far(found.key)

    def losses(self) -> list[str]:
        """What damage has cost the reading so far."""
        return [line for browser in self.browsers for line in browser.losses.lines()]


def reward_order(reward: float | None) -> tuple[bool, float]:
    return reward is not None, reward or 0.0


def _finished(store: int, head: Head) -> Found:
    key = EpisodeKey(head.rollout_id, head.attempt_id, head.era)
    return Found(store, key, "discarded" if head.is_discarded else "finished", head)


def _sum(size: StepSize, other: StepSize | None) -> StepSize:
    if other is None:
        return size
    return StepSize(
        size.kept + other.kept,
        size.discarded + other.discarded,
        size.cursor_sum + other.cursor_sum,
        max(size.last_finished_at, other.last_finished_at),
        size.revision + other.revision,
    )


def _order(key: StepKey) -> tuple[str, bool, int]:
    return key.run or "", key.step is not None, key.step or 0
