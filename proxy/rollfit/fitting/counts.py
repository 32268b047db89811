"""What a counter can say about the length of a prompt."""

from enum import Enum
from typing import Final, TypeGuard


class TooMany(Enum):
    """The server would only say that the prompt is huge. It is over every limit."""

    TOO_MANY = "too many"


TOO_MANY: Final = TooMany.TOO_MANY

Count = int | TooMany


def exact(count: Count | None) -> int | None:
    """The number of tokens, if the count gives one."""
    if count is TOO_MANY:
        return None
    return count


def is_within(count: Count | None, limit: int | None) -> TypeGuard[int]:
    """Whether the count is known to be at most `limit`. Any exact count is within no limit."""
    if not isinstance(count, int):
        return False
    return limit is None or count <= limit
