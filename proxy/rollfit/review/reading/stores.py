"""Several gateways' stores as one, since a step may be spread over them all."""

import statistics
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from textwrap import shorten
from typing import Literal, NamedTuple, Self

from rollfit.core.errors import ConfigError, StoreError
from rollfit.core.packed import PackedRollout
from rollfit.store.browser import Browser, FinishedRollout, StepKey, StepSize
from rollfit.store.reader import ANY_RUN, Run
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


class _FileState(NamedTuple):
    inode: int | None = None  # None if there is no such file
    written_at: int | None = None
    has_log: bool = False  # so the file also changes when the log is moved into it
    revision: tuple[int, bool] | None = None  # None if it cannot be read

    def may_replace(self, earlier: "_FileState") -> bool:
        """A file that has changed, though SQLite knows of no write, may have been copied over."""
        has_changed = self.written_at != earlier.written_at and not self.has_log
        is_overwritten = has_changed and self.revision == earlier.revision
        return self.inode != earlier.inode or is_overwritten or self.revision is None


class Stores:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)
        self.replaced: set[Path] = set()  # by another file, since they were first opened
        self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def _open(self) -> None:
        with ExitStack() as stack:
            self.browsers = [stack.enter_context(Browser(path)) for path in self.paths]
            self._resources = stack.pop_all()
        self._states = self._look()

    def reopen_if_replaced(self) -> bool:
        """True if a path leads to another store, or a repaired one. Cursors then mean nothing.

        Raises StoreError for as long as a store cannot be opened.
        """
        earlier, self._states = self._states, self._look()
        if not any(map(_FileState.may_replace, self._states, earlier)):
            return False
        for path, state, before in zip(self.paths, self._states, earlier, strict=True):
            if state.inode not in (None, before.inode):
                self.replaced.add(path)
        self._resources.close()
        self._open()
        return True

    def _look(self) -> list[_FileState]:
        states = []
        for path, browser in zip(self.paths, self.browsers, strict=True):
            state = _FileState()
            with suppress(OSError, StoreError):
                status = path.stat()
                log = Path(f"{path.resolve()}-wal")
                has_log = log.exists() and log.stat().st_size > 0
                state = _FileState(status.st_ino, status.st_mtime_ns, has_log)
                state = state._replace(revision=browser.revision())
            states.append(state)
        return states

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

    def run_named(self, name: str | None) -> Run:
        """The run that --run chooses: with None any, and with '' the rollouts that have none."""
        if name is None:
            return ANY_RUN
        runs = {key.run or "" for key in self.steps()}
        if runs and name not in runs:
            raise ConfigError(f"no rollout finished in that run. {run_choices(runs)}")
        return name or None

    def in_play(self, key: StepKey) -> int:
        """How many rollouts were opened for a step, and have not finished."""
        return sum(browser.in_play(key) for browser in self.browsers)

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

    def ids_for(self, typed: str, most: int) -> list[str]:
        """The id that a person has typed or pasted, or else the ids that begin with it."""
        start = typed.strip()
        for whole in (typed, start):
            if not whole or self.find(whole):
                return [whole]
        found = {name for each in self.browsers for name in each.ids_that_begin_with(start, most)}
        return sorted(found)[:most]

    def step_of(self, ref: RolloutRef) -> StepKey:
        """That in which it finished, or for which it was opened. Without either, it has none."""
        stated = ref.finished or self.browsers[ref.store].opening(ref.key)
        return StepKey(stated.run, stated.step) if stated else StepKey(None, None)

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


def run_choices(runs: Iterable[str]) -> str:
    return f"--run takes one of: {shorten(', '.join(map(repr, sorted(runs))), 1000)}."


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
