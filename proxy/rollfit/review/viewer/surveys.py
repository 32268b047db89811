"""Passes through whole stores that a page has asked for: a search, or the list of a run's tasks.

They take longer than a page may wait. So a page shows how far one has got, and it goes on between
requests, as the reading of steps does in cache.py.
"""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

from rollfit.core.errors import RollfitError
from rollfit.store.browser import StepKey, StepSize

_MOST_KEPT = 8


class Survey(Protocol):
    def update(self, sizes: Mapping[StepKey, StepSize]) -> Iterator[object]:
        """Take in what is new in these steps, and yield after each rollout."""


S = TypeVar("S", bound=Survey)


@dataclass
class _Progress:
    survey: Survey
    work: Iterator[object] | None = None  # an update that has not ended
    error: RollfitError | None = None

    def go_on(self, deadline: float) -> None:
        try:
            for _ in self.work or ():
                if time.monotonic() >= deadline:
                    return
        except RollfitError as error:
            self.error = error
        self.work = None


class Surveys:
    def __init__(self, sizes: Callable[[], Mapping[StepKey, StepSize]]) -> None:
        """`sizes` gives the steps that the stores have now."""
        self._sizes = sizes
        self._kept: dict[Hashable, _Progress] = {}  # the one that was asked for last comes last

    def ask(self, question: Hashable, begin: Callable[[], S], seconds: float) -> S:
        """The survey for this question, as far as it has got after so many seconds more."""
        progress = self._kept.pop(question, None) or _Progress(begin())
        progress.work = progress.work or progress.survey.update(self._sizes())
        progress.go_on(time.monotonic() + seconds)
        if progress.error:  # it is forgotten, so the next request begins anew
            raise progress.error
        self._kept[question] = progress
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return cast(S, progress.survey)

    def go_on(self, deadline: float) -> bool:
        """Work on the latest that has not ended. Returns whether there was one."""
        for progress in reversed(self._kept.values()):
            if progress.work:
                progress.go_on(deadline)
                return True
        return False
