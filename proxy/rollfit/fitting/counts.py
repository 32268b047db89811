"""What a counter can say about the length of a prompt."""

from dataclasses import dataclass
from typing import Final, TypeGuard


@dataclass(frozen=True, slots=True)
class TooMany:
    """The prompt was not counted to its end. It is over every limit."""

    at_least: int | None = None
    about: int | None = None  # if the rest is like the part that was counted


TOO_MANY: Final = TooMany()  # from a server that refused to count so much

Count = int | TooMany


def exact(count: Count | None) -> int | None:
    """The number of tokens, if the count gives one."""
    if isinstance(count, TooMany):
        return None
    return count


def at_least(count: Count) -> int | None:
    if isinstance(count, TooMany):
        return count.at_least
    return count


def about(count: Count | None) -> int | None:
    if isinstance(count, TooMany):
        return count.about
    return count


def plus(count: Count, other: Count) -> Count:
    """The count of two texts together."""
    if isinstance(count, int) and isinstance(other, int):
        return count + other
    return TooMany(
        at_least=(at_least(count) or 0) + (at_least(other) or 0),
        about=(about(count) or 0) + (about(other) or 0),
    )


def is_within(count: Count | None, limit: int | None) -> TypeGuard[int]:
    """Whether the count is known to be at most `limit`. Any exact count is within no limit."""
    if not isinstance(count, int):
        return False
    return limit is None or count <= limit
