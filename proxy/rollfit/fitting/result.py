"""What fitting ends in: a request to forward, or the finding that none fits."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

from rollfit.core.record import Cut
from rollfit.core.wire import Json
from rollfit.fitting.budget import ReplyLimit, Terms
from rollfit.fitting.counts import Count


@dataclass(frozen=True, slots=True)
class Counts:
    """Prompt tokens, with one entry per prompt."""

    asked: tuple[Count, ...]
    forwarded: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Fitted:
    """Forward `body`."""

    outcome: Literal["passed", "clamped", "truncated"]
    body: Json
    limit: ReplyLimit
    counts: Counts | None  # None: the request could not be counted
    cut: Cut | None = None
    task_cut: bool = False
    first_turn_too_long: bool = False
    user_text_cut: bool = False  # a user message outside the task was removed or shortened


@dataclass(frozen=True, slots=True)
class Unfit:
    """No cut that is allowed makes the request fit."""

    limit: ReplyLimit
    asked: tuple[Count, ...]  # one entry per prompt
    first_turn_too_long: bool = False
    images: int | None = None  # how many it has, if it is their number that no cut could mend


Fit = Fitted | Unfit

# Yields each request that it wants counted, and is sent the count, or None if there is none.
Fitting = Generator[Json, Count | None, Fit]


def clamp_reply(
    body: Json,
    terms: Terms,
    counts: Counts | None,
    *,
    cut: Cut | None = None,
    task_cut: bool = False,
    first_turn_too_long: bool = False,
    user_text_cut: bool = False,
) -> Fitted:
    """The last step for a body whose prompts are settled: fit its reply into what they leave."""
    limit = terms.limit
    room = terms.budget.window
    if counts is not None and room is not None:
        room -= max(counts.forwarded)
        limit = limit.within(room)
    changes = limit.changes(body, room)

    outcome: Literal["passed", "clamped", "truncated"]
    if cut is not None:
        outcome = "truncated"
    elif changes:
        outcome = "clamped"
    else:
        outcome = "passed"
    return Fitted(
        outcome, body | changes, limit, counts, cut, task_cut, first_turn_too_long, user_text_cut
    )
