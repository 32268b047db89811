"""Read a control request: check the admin key, and turn the JSON body into a typed struct."""

import json
from typing import Annotated, TypeVar

import msgspec
from fastapi import Depends, Request, Response
from msgspec import Meta, Struct

from rollfit.core import request as requests
from rollfit.core.errors import HttpError
from rollfit.core.request import MAX_ID_LENGTH
from rollfit.core.wire import Json, dumps
from rollfit.gateway.service import Gateway
from rollfit.server import access
from rollfit.server.intake import Admission, Intake

T = TypeVar("T", bound=Struct)

LARGEST = 2**63 - 1
MOST_METADATA_BYTES = 64 << 10
_MOST_BODY_BYTES = 1 << 20

Id = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]
Int = Annotated[int, Meta(ge=-LARGEST, le=LARGEST)]
Name = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]


async def _gateway(request: Request) -> Gateway:
    access.check_admin(request.app.state.admin_key, request.headers)
    gateway: Gateway = request.app.state.gateway
    return gateway


# A route that takes this parameter is given the gateway only if the request has the admin key.
Admin = Annotated[Gateway, Depends(_gateway)]


def json_reply(value: object, status: int = 200) -> Response:
    return Response(dumps(value), status, media_type="application/json")


async def read_body(request: Request, shape: type[T], most_bytes: int = _MOST_BODY_BYTES) -> T:
    """Raises HttpError, which names the field at fault."""
    data = await _read(request, shape, most_bytes)
    document, is_strict = requests.read(data.strip() or b"{}")
    if not is_strict:
        _check_strict(document)
    document = {name: _as_int_if_whole(value) for name, value in document.items()}
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        fields = ", ".join(shape.__struct_fields__)
        raise HttpError(400, f"{error}. Send a JSON object with any of: {fields}.") from None


def _as_int_if_whole(value: object) -> object:
    """Many programs write the step 3 as 3.0. A field that takes any number converts it back."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


async def _read(request: Request, shape: type[Struct], most_bytes: int) -> bytes:
    try:
        with Admission(Intake(most_bytes, 1)) as admission:
            return await admission.read(request.receive, request.headers)
    except HttpError as error:
        if error.status != 413:
            raise
    problem = f"The body is over {most_bytes} bytes."
    if "metadata" in shape.__struct_fields__:
        remedy = f"`metadata` may have {MOST_METADATA_BYTES}: keep the rest elsewhere."
        raise HttpError(400, f"{problem} {remedy}", param="metadata")
    raise HttpError(413, f"{problem} Send less.")


def _check_strict(document: Json) -> None:
    """Python's JSON allows NaN and lone surrogates, which the store cannot keep."""
    for name, value in document.items():
        try:
            json.dumps([name, value], allow_nan=False, ensure_ascii=False).encode()
        except ValueError:
            shown = ascii(name[:64])[1:-1]
            message = f"`{shown}` must hold only finite numbers and valid Unicode."
            raise HttpError(400, message, param=shown) from None
