"""Read a page's query, and cut a long list into pages."""

import math
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec

from rollfit.core.errors import HttpError

T = TypeVar("T")


def parsed(query: Mapping[str, str], shape: type[T]) -> T:
    """A form sends its empty fields too, and those count as not given."""
    given = {name: value for name, value in query.items() if value}
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`")
        raise HttpError(400, f"This address has a wrong value: {problem}.") from None


class Paged(NamedTuple, Generic[T]):
    items: Sequence[T]
    number: int  # from 1
    last: int
    total: int


def paged(items: Sequence[T], number: int, size: int) -> Paged[T]:
    last = max(math.ceil(len(items) / size), 1)
    number = min(max(number, 1), last)
    return Paged(items[(number - 1) * size : number * size], number, last, len(items))
