"""POST /tokenize, as far as engines have it alike."""

import msgspec

from rollfit.core.wire import Json
from rollfit.engines import errors
from rollfit.engines.base import CannotCountError
from rollfit.engines.listing import read


class _Tokenized(msgspec.Struct):
    count: int


def given(body: Json, names: tuple[str, ...]) -> Json:
    return {name: body[name] for name in names if body.get(name) not in (None, [])}


def decode_count(status: int, data: bytes) -> int | None:
    """None if the server refuses this request. Raises CannotCountError."""
    if status == 200:
        answer = read(data, _Tokenized)
        return answer.count if answer else None
    if status in (404, 405, 501) and "does not exist" not in errors.parse(status, data).message:
        raise CannotCountError
    return None
