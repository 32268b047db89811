"""Which of a step's rollouts its page lists, and in what order."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import asdict, fields, replace

from rollfit.review.lines import Line, group_rewards, groups_of
from rollfit.store.browser import StepKey
from rollfit.viewer import links

Number = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]  # as SQLite's
Sort = Literal["reward", "advantage", "calls", "tokens", "prompt", "reason", "notes"]

_SORT_KEYS: dict[Sort, Callable[[Line], float | str | None]] = {
    "reward": lambda line: line.reward,
    "advantage": lambda line: line.advantage,
    "calls": lambda line: line.calls,
    "tokens": lambda line: line.sampled,
    "prompt": lambda line: line.longest_prompt,
    "reason": lambda line: line.reason or min(line.reasons, default=None),
    "notes": lambda line: min(line.notes, default=None),
}
_LOWEST_FIRST = ("reward", "advantage")


class Filters(Struct, frozen=True):
    run: str | None = None
    step: Number | None = None
    mode: Literal["train", "val", "discarded"] | None = None
    group: str | None = None
    reason: str | None = None
    note: str | None = None
    outcome: str | None = None
    min: float | None = None  # of the reward
    max: float | None = None
    by: Literal["group", "rollout"] = "group"
    sort: Sort = "reward"
    order: Literal["up", "down"] = "up"
    page: int = 1

    @property
    def key(self) -> StepKey:
        return StepKey(self.run, self.step)

    @property
    def narrows(self) -> bool:
        tests = (self.group, self.reason, self.note, self.outcome, self.min, self.max)
        return any(test is not None for test in tests)

    def url(self, **changes: object) -> str:
        """Of the first page, unless a change names another."""
        values = asdict(replace(self, page=1)) | changes
        defaults = {field.name: field.default for field in fields(self)}
        return links.url("/step", **{k: v for k, v in values.items() if v != defaults[k]})

    def sorted_by(self, sort: Sort) -> str:
        """The URL that sorts all rollouts by a column, or the other way if they already are."""
        order = "up" if sort in _LOWEST_FIRST else "down"
        if (self.by, self.sort) == ("rollout", sort):
            order = "down" if self.order == "up" else "up"
        return self.url(by="rollout", sort=sort, order=order)

    def allows(self, line: Line) -> bool:
        if self.min is not None and (line.reward is None or line.reward < self.min):
            return False
        if self.max is not None and (line.reward is None or line.reward > self.max):
            return False
        return (
            self.group in (None, line.group_id)
            and (self.reason is None or self.reason in line.reasons)
            and (self.note is None or self.note in line.notes)
            and (self.outcome is None or self.outcome in line.outcomes)
        )


class Group(NamedTuple):
    """Its figures are of all its rollouts, whichever the filters allow."""

    name: str | None
    size: int
    mean: float | None
    has_equal_rewards: bool


class Listed(NamedTuple):
    line: Line
    group: Group | None  # None for a rollout that has none, and in a list that is not by group


def listed(lines: Sequence[Line], filters: Filters) -> list[Listed]:
    """Groups go by their mean reward, or for any other sorting, by their first rollout."""
    is_down = filters.order == "down"
    value = _SORT_KEYS[filters.sort]
    allowed = sorted(
        filter(filters.allows, lines), key=lambda line: _known(value(line)), reverse=is_down
    )
    if filters.by == "rollout":
        return [Listed(line, None) for line in allowed]
    named = [line for line in lines if line.group_id is not None]
    groups = {group[0].group_id: _group(group) for group in groups_of(named)}
    parts = [[Listed(line, groups.get(line.group_id)) for line in it] for it in groups_of(allowed)]
    if filters.sort == "reward":
        parts.sort(key=_mean_reward, reverse=is_down)
    return [row for part in parts for row in part]


def choices(lines: Sequence[Line], of: Callable[[Line], Iterable[str]]) -> dict[str, int]:
    """What a filter can be set to, each with its number of rollouts."""
    return dict(Counter(value for line in lines for value in of(line)).most_common())


def _known(value: float | str | None) -> tuple[bool, float | str]:
    return (False, 0) if value is None else (True, value)


def _group(lines: Sequence[Line]) -> Group:
    rewards = group_rewards(lines)
    mean = statistics.fmean(rewards) if rewards else None
    return Group(lines[0].group_id, len(lines), mean, len(rewards) > 1 and len(set(rewards)) == 1)


def _mean_reward(part: Sequence[Listed]) -> float:
    line, group = part[0]
    mean = group.mean if group else line.reward
    return -math.inf if mean is None else mean
