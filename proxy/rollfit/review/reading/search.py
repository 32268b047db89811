"""Search stores for a text, newest step first, and count the rollouts that have it.

There is no index, which would slow the gateway, so a search reads every call. It keeps only counts,
and one number for each rollout that matches. Its hits are found again when they are shown.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.review.reading.hits import Finder, Hit
from rollfit.review.reading.stores import RolloutRef, Stores, lone_call_ref, ref_to
from rollfit.store.browser import Browser, StepKey, StepSize

# A search goes through the steps, and then through what is in none.
Section = StepKey | Literal["unfinished", "no_rollout"]


class SearchTerms(NamedTuple):
    text: str
    run: str | None = None  # None is any, and "" takes the rollouts that have no run
    step: int | None = None
    mode: str | None = None  # "train" or "val" for those rollouts alone, "judge" for the judges
    discarded: bool = False  # in place of those that were kept

    def allows(self, key: StepKey) -> bool:
        return self.run in (None, key.run or "") and self.step in (None, key.step)


@dataclass
class Tally:
    rollouts: int = 0
    rewarded: int = 0
    rewards: float = 0.0  # their sum

    @property
    def mean_reward(self) -> float | None:
        return self.rewards / self.rewarded if self.rewarded else None


@dataclass
class Findings:
    """What one pass through a section has found."""

    size: StepSize | None  # of the step, when the pass began
    searched: int = 0  # rollouts
    # By store: the cursors of the rollouts that match, and the highest cursor that was searched.
    matches: dict[int, "array[int]"] = field(default_factory=dict)
    highest: dict[int, int] = field(default_factory=dict)
    # By mode and by whether they match. A try that has an `ending` is left out, as of its group.
    tallies: dict[tuple[str, bool], Tally] = field(default_factory=lambda: defaultdict(Tally))
    is_whole: bool = False

    @property
    def matching(self) -> int:
        return sum(map(len, self.matches.values()))

    def add(self, ref: RolloutRef, cursor: int, is_match: bool) -> None:
        self.searched += 1
        self.highest[ref.store] = max(self.highest.get(ref.store, 0), cursor)
        if is_match:
            self.matches.setdefault(ref.store, array("q")).append(cursor)
        if ref.finished and ref.finished.ending is None:
            tally = self.tallies[ref.finished.mode, is_match]
            tally.rollouts += 1
            if ref.finished.reward is not None:
                tally.rewarded += 1
                tally.rewards += ref.finished.reward

    def share(self, mode: str) -> float | None:
        """Of the step's training or validation rollouts, those that match."""
        matching, others = self.tallies[mode, True].rollouts, self.tallies[mode, False].rollouts
        return matching / (matching + others) if matching or others else None


class Search:
    def __init__(self, stores: Stores, detokenizers: Detokenizers, terms: SearchTerms) -> None:
        self.terms = terms
        self.sections: dict[Section, Findings] = {}  # all that are to be searched, in that order
        self._stores = stores
        self._finder = Finder(terms.text, terms.mode == "judge", detokenizers)

    @property
    def is_whole(self) -> bool:
        return all(findings.is_whole for findings in self.sections.values())

    @property
    def searched(self) -> int:
        return sum(findings.searched for findings in self.sections.values())

    @property
    def matching(self) -> int:
        return sum(findings.matching for findings in self.sections.values())

    @property
    def problems(self) -> list[str]:
        return sorted(self._finder.problems)

    def update(self, sizes: Mapping[StepKey, StepSize]) -> Iterator[RolloutRef | None]:
        """Search whatever is new. After each rollout this yields it if it matches, or else None."""
        sections: list[Section] = [*self._steps(sizes), "unfinished", "no_rollout"]
        self.sections = {each: self.sections.get(each) or Findings(None) for each in sections}
        for section in sections:
            size = sizes[section] if isinstance(section, StepKey) else None
            if size is None or size != self.sections[section].size:
                yield from self._search(section, size)

    def found(self, skip: int = 0) -> Iterator[RolloutRef]:
        """The rollouts that match, after the first `skip`."""
        for section, findings in self.sections.items():
            for store, cursors in findings.matches.items():
                refs = (self._ref(section, store, cursor) for cursor in cursors[skip:])
                yield from filter(None, refs)
                skip = max(skip - len(cursors), 0)

    def hits(self, ref: RolloutRef) -> Iterator[Hit]:
        browser = self._stores.browsers[ref.store]
        if ref.call_cursor:
            calls = browser.lone_replies(ref.call_cursor)
        elif ref.finished:
            calls = browser.replies(ref.key, ref.finished.last_call)
        else:
            calls = browser.replies(ref.key)
        return self._finder.hits(browser, calls)

    def _steps(self, sizes: Mapping[StepKey, StepSize]) -> list[StepKey]:
        """Each run from its last step to its first, and the run that has got there latest first."""
        steps = [
            key
            for key, size in sizes.items()
            if self.terms.allows(key) and (size.discarded if self.terms.discarded else size.kept)
        ]
        latest = {key.run: sizes[key].last_finished_at for key in steps}
        return sorted(steps, key=lambda key: latest[key.run])[::-1]

    def _search(self, section: Section, size: StepSize | None) -> Iterator[RolloutRef | None]:
        """A first pass shows as it goes. A later one shows once it is whole."""
        earlier, findings = self.sections[section], Findings(size)
        if not earlier.is_whole:
            self.sections[section] = findings
        seen = set()
        for store, browser in enumerate(self._stores.browsers):
            matched = set(earlier.matches.get(store, ()))
            for cursor, ref in self._listed(section, store, browser):
                if len(self._stores.browsers) > 1:  # a store and its copy count once
                    identity = hash((ref.key, ref.finished and ref.finished.finished_at))
                    if identity in seen:
                        continue
                    seen.add(identity)
                if cursor <= earlier.highest.get(store, 0):
                    is_match = cursor in matched
                else:
                    is_match = any(self.hits(ref))
                findings.add(ref, cursor, is_match)
                yield ref if is_match else None
        findings.is_whole = True
        self.sections[section] = findings

    def _listed(
        self, section: Section, store: int, browser: Browser
    ) -> Iterable[tuple[int, RolloutRef]]:
        """Each rollout with a cursor, which is higher than all before it if the rollout is new.

        An unfinished one has that of its last call, so it is new again after each call.
        """
        terms = self.terms
        modes = (terms.mode,) if terms.mode in ("train", "val") else ("train", "val", "judge")
        if isinstance(section, StepKey):
            for finished in browser.newest_first(section, discarded=terms.discarded):
                if finished.mode in modes:
                    yield finished.cursor, ref_to(store, finished)
        elif section == "unfinished":
            for key, calls, last_call, is_discarded in browser.unfinished_episodes():
                if calls and is_discarded == terms.discarded:
                    opening = browser.opening(key)
                    step = StepKey(opening.run, opening.step) if opening else StepKey(None, None)
                    mode = opening.mode if opening else browser.mode_of_calls(key)
                    if terms.allows(step) and mode in modes:
                        yield last_call, RolloutRef(store, key, self._unfinished_state)
        elif terms.allows(StepKey(None, None)) and not terms.discarded:
            for cursor, call_id, mode in browser.lone_call_ids():
                if mode in modes:
                    yield cursor, lone_call_ref(store, call_id, cursor)

    @property
    def _unfinished_state(self) -> Literal["discarded", "unfinished"]:
        return "discarded" if self.terms.discarded else "unfinished"

    def _ref(self, section: Section, store: int, cursor: int) -> RolloutRef | None:
        """The reverse of `_listed`. None if retention has removed the rollout since."""
        browser = self._stores.browsers[store]
        if isinstance(section, StepKey):
            finished = browser.finished_by_cursor(cursor)
            return finished and ref_to(store, finished)
        key = browser.episode_of(cursor)
        if section == "unfinished":
            return key and RolloutRef(store, key, self._unfinished_state)
        return key and lone_call_ref(store, key.rollout_id, cursor)
