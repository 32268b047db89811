"""Several gateways' stores as one, since a step may be spread over them all."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple, Self

from rollfit.core.packed import PackedRollout
from rollfit.store.browser import Browser, FinishedRollout, StepKey, StepSize
from rollfit.store.tables import EpisodeKey

RolloutState = Literal["finished", "unfinished", "discarded", "no_rollout"]


class RolloutLocation(NamedTuple):
    """Where a finished rollout is kept."""

    store: int  # an index into `Stores.browsers`
    cursor: int


class RolloutRef(NamedTuple):
    """Refers to one attempt of a rollout, in any state. `Stores.read` gives its calls.

    A call that names no rollout is shown as a rollout of one turn, under the call's id.
    """

    store: int
    key: EpisodeKey
    state: RolloutState
    finished: FinishedRollout | None = None  # also set if it was finished and then discarded
    call_cursor: int | None = None  # only for a call with no rollout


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
        """A value that changes whenever any of the stores does."""
        return [browser.revision() for browser in self.browsers]

    def steps(self) -> dict[StepKey, StepSize]:
        """Every step that has a finished rollout, ordered by run and then by step."""
        sizes: dict[StepKey, StepSize] = {}
        for browser in self.browsers:
            for key, size in browser.steps().items():
                sizes[key] = _added(size, sizes.get(key))
        return {key: sizes[key] for key in sorted(sizes, key=_step_order)}

    def mean_reward(self, key: StepKey) -> float | None:
        """The mean of the rewards that a step's training rollouts were finished with.

        This is quick, since no call is read. The trainer's options may give another mean.
        """
        rewards = [
            finished.reward
            for browser in self.browsers
            for finished in browser.finished_in(key)
            if finished.mode == "train" and finished.reward is not None
        ]
        return statistics.fmean(rewards) if rewards else None

    def locations(self, key: StepKey, group_id: str | None = None) -> list[RolloutLocation]:
        """A step's rollouts, or one group's, in the order in which a batch reads them."""
        return [
            RolloutLocation(store, cursor)
            for store, browser in enumerate(self.browsers)
            for cursor in browser.kept(key, group_id)
        ]

    def group_of(self, ref: RolloutRef) -> list[RolloutLocation]:
        """A finished rollout, and all that share its group."""
        finished = ref.finished
        assert finished is not None
        if finished.group_id is None:
            return [RolloutLocation(ref.store, finished.cursor)]
        return self.locations(StepKey(finished.run, finished.step), finished.group_id)

    def lowest_first(self, key: StepKey, *, discarded: bool = False) -> list[RolloutRef]:
        """A step's rollouts, by their reward."""
        pairs = [
            (store, finished)
            for store, browser in enumerate(self.browsers)
            for finished in browser.finished_in(key, discarded=discarded)
        ]
        pairs.sort(key=lambda pair: reward_order(pair[1].reward))
        return [ref_to(store, finished) for store, finished in pairs]

    def find(self, rollout_id: str) -> list[RolloutRef]:
        """Each attempt with this id, the discarded ones last. If none has it, a call may."""
        refs = []
        for store, browser in enumerate(self.browsers):
            refs += [ref_to(store, finished) for finished in browser.finished_with_id(rollout_id)]
            for unfinished in browser.unfinished_episodes(rollout_id):
                state: RolloutState = "discarded" if unfinished.is_discarded else "unfinished"
                refs.append(RolloutRef(store, unfinished.key, state))
        if refs:
            return sorted(refs, key=lambda ref: (ref.state == "discarded", ref.finished is None))
        for store, browser in enumerate(self.browsers):
            if cursor := browser.call_cursor(None, rollout_id):
                refs.append(lone_call_ref(store, rollout_id, cursor))
        return refs

    def read(self, ref: RolloutRef) -> PackedRollout | None:
        """None if retention has removed it since it was found."""
        browser = self.browsers[ref.store]
        if ref.finished:
            return browser.readable(ref.finished.cursor)
        if ref.call_cursor:
            return browser.lone_call(ref.call_cursor)
        return browser.so_far(ref.key)

    def losses(self) -> list[str]:
        """Sentences that say what could not be read so far, because a store is damaged."""
        return [line for browser in self.browsers for line in browser.losses.lines()]


def reward_order(reward: float | None) -> tuple[bool, float]:
    """A sort key that puts rollouts with no reward before all others."""
    return reward is not None, reward or 0.0


def lone_call_ref(store: int, call_id: str, cursor: int) -> RolloutRef:
    return RolloutRef(store, EpisodeKey(call_id, "", 0), "no_rollout", call_cursor=cursor)


def ref_to(store: int, finished: FinishedRollout) -> RolloutRef:
    key = EpisodeKey(finished.rollout_id, finished.attempt_id, finished.era)
    return RolloutRef(store, key, "discarded" if finished.is_discarded else "finished", finished)


def _added(size: StepSize, other: StepSize | None) -> StepSize:
    if other is None:
        return size
    return StepSize(
        size.kept + other.kept,
        size.discarded + other.discarded,
        size.cursor_sum + other.cursor_sum,
        max(size.last_finished_at, other.last_finished_at),
        size.revision + other.revision,
    )


def _step_order(key: StepKey) -> tuple[str, bool, int]:
    return key.run or "", key.step is not None, key.step or 0
