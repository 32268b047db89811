"""Each page's URL. Ids and names go in the query, where any text is safe."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, fields

from rollfit.core.errors import HttpError
from rollfit.core.record import LARGEST_REWARD, Image, Rollout
from rollfit.review.reading.stores import RolloutRef
from rollfit.review.reading.summary import RolloutSummary
from rollfit.review.reading.tasks import TaskKey
from rollfit.store.browser import FinishedRollout, StepKey

T = TypeVar("T")
_Named = Rollout | FinishedRollout | RolloutSummary

_LARGEST = 2**63 - 1  # that SQLite can hold
_Integer = Annotated[int, Meta(ge=-_LARGEST - 1, le=_LARGEST)]
_Reward = Annotated[float, Meta(ge=-LARGEST_REWARD, le=LARGEST_REWARD)]
SortColumn = Literal["reward", "advantage", "calls", "tokens", "prompt", "reason", "notes"]
TaskColumn = Literal["rollouts", "solved", "mean", "last"]
TURNS_A_PAGE = 20


# Reading an address


class RunQuery(Struct):
    name: str | None = None
    page: int = 1


class UnfinishedQuery(Struct):
    page: int = 1


class CallsQuery(Struct):
    store: int = 0
    before: _Integer = _LARGEST  # a cursor


class RolloutQuery(Struct):
    id: str = ""
    attempt: str = ""
    era: _Integer | None = None
    store: int = 0
    cursor: _Integer = 0  # of a call with no rollout
    conversation: str | None = None
    page: int = 1
    turn: int | None = None
    q: str = ""  # a text to mark in the replies


class ImageQuery(Struct):
    sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    background: Annotated[str, Meta(pattern=r"\A([0-9a-f]{6}|none)\Z")] = "ffffff"

    @property
    def image(self) -> Image:
        if self.background == "none":
            return Image(self.sha256, background=None)
        red, green, blue = bytes.fromhex(self.background)
        return Image(self.sha256, background=(red, green, blue))


class _ListQuery(Struct, frozen=True):
    """Of a page whose links lead to itself, with other values."""

    path: ClassVar[str]

    def url(self, **changes: object) -> str:
        """This address with some values changed. It leads to page 1, unless `page` is one."""
        values = asdict(self) | {"page": 1} | changes
        defaults = {field.name: field.default for field in fields(self)}
        stated = {name: value for name, value in values.items() if value != defaults[name]}
        return url(self.path, **stated)


class SearchQuery(_ListQuery, frozen=True):
    path = "/search"

    q: str = ""
    run: str | None = None  # None is any
    step: _Integer | None = None
    mode: Literal["train", "val", "judge"] | None = None
    page: int = 1


class TasksQuery(_ListQuery, frozen=True):
    path = "/tasks"

    run: str | None = None
    mode: Literal["train", "val"] | None = None
    solved: _Reward = 1.0
    show: Literal["all", "never", "sometimes", "always"] = "all"
    id: str = ""  # a part of it
    sort: TaskColumn = "mean"
    order: Literal["up", "down"] = "up"
    page: int = 1

    def sorted_by(self, column: TaskColumn) -> str:
        is_up = (self.sort, self.order) == (column, "up")
        return self.url(sort=column, order="down" if is_up else "up")


class TaskQuery(_ListQuery, frozen=True):
    path = "/task"

    run: str | None = None
    id: str = ""
    prompt: int | None = None  # see `TaskKey`
    solved: _Reward = 1.0
    page: int = 1


class CompareQuery(_ListQuery, frozen=True):
    path = "/compare"

    run: str | None = None
    step: _Integer | None = None
    left: str = ""
    left_attempt: str = ""
    right: str = ""
    right_attempt: str = ""
    page: int = 1


class StepQuery(_ListQuery, frozen=True):
    path = "/step"

    run: str | None = None
    step: _Integer | None = None
    mode: Literal["train", "val", "discarded"] | None = None
    group: str | None = None
    reason: str | None = None
    note: str | None = None
    outcome: str | None = None
    min: float | None = None  # of the reward
    max: float | None = None
    by: Literal["group", "rollout"] = "group"
    sort: SortColumn = "reward"
    order: Literal["up", "down"] = "up"
    page: int = 1

    @property
    def key(self) -> StepKey:
        return StepKey(self.run, self.step)

    @property
    def has_filter(self) -> bool:
        filters = (self.group, self.reason, self.note, self.outcome, self.min, self.max)
        return any(value is not None for value in filters)

    def sorted_by(self, column: SortColumn) -> str:
        """The URL that sorts all rollouts by a column, or the other way if they already are."""
        order = "up" if column in ("reward", "advantage") else "down"
        if (self.by, self.sort) == ("rollout", column):
            order = "down" if self.order == "up" else "up"
        return self.url(by="rollout", sort=column, order=order)


def parse_query(query: Mapping[str, str], shape: type[T]) -> T:
    """A form sends its empty fields too, and those count as not given."""
    given = {name: value for name, value in query.items() if value}
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`")
        raise HttpError(400, f"This address has a wrong value: {problem}.") from None


# Writing one


def url(path: str, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def of_run(run: str | None, page: int | None = None) -> str:
    return url("/run", name=run, page=page)


def of_step(key: StepKey, **query: object) -> str:
    return url("/step", run=key.run, step=key.step, **query)


def of_group(key: StepKey, member: RolloutSummary) -> str:
    return of_step(key, mode="val" if member.mode == "val" else None, group=member.group_id)


def of_rollout(ref: RolloutRef, **query: object) -> str:
    """The address stays the same from the first call on, through the finish and a discard."""
    if ref.call_cursor:
        return url("/call", id=ref.key.rollout_id, cursor=ref.call_cursor, **query)
    rollout_id, attempt, era = ref.key
    return url("/rollout", id=rollout_id, attempt=attempt, era=era, store=ref.store, **query)


def of_turn(ref: RolloutRef, number: int, **query: object) -> str:
    """Among the other turns."""
    page = (number - 1) // TURNS_A_PAGE + 1
    return f"{of_rollout(ref, page=page if page > 1 else None, **query)}#turn-{number}"


def of_image(image: Image) -> str:
    background = "none" if image.background is None else bytes(image.background).hex()
    return url("/image", sha256=image.file, background=background)


def of_task(run: str | None, task: TaskKey, solved: float) -> str:
    return TaskQuery(run, task.name, task.prompt, solved).url()


def of_comparison(key: StepKey, left: _Named, right: _Named) -> str:
    left_side = (left.rollout_id, left.attempt_id or "")
    return CompareQuery(*key, *left_side, right.rollout_id, right.attempt_id or "").url()


def of_summary(summary: RolloutSummary) -> str:
    return url(
        "/rollout",
        id=summary.rollout_id,
        attempt=summary.attempt_id,
        era=summary.era,
        store=summary.location.store,
    )
