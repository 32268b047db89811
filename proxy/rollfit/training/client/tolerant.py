"""Read a newer gateway's records, whose reasons, notes and modes this client may not know.

Such a word is kept as the text that it is. A field that is not known is left out.
"""

import functools
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Struct

_fields = functools.cache(msgspec.structs.fields)


def convert(value: Any, shape: Any) -> Any:
    """As `msgspec.convert`, except that a Literal takes any text."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError:
        shape = _without_none(shape)
        if get_origin(shape) is Literal and isinstance(value, str):
            return value
        if get_origin(shape) is list and isinstance(value, list):
            return [convert(item, *get_args(shape)) for item in value]
        if isinstance(shape, type) and issubclass(shape, Struct) and isinstance(value, dict | list):
            return _struct(value, shape)
        raise


def _struct(value: dict[str, Any] | list[Any], shape: type[Struct]) -> Struct:
    """A struct's own constructor checks no types."""
    if isinstance(value, list):
        if not shape.__struct_config__.array_like:
            raise msgspec.ValidationError("Expected `object`, got `array`")
        value = dict(zip(shape.__struct_fields__, value, strict=False))
    converted = {}
    for field in _fields(shape):
        if field.name in value:
            converted[field.name] = convert(value[field.name], field.type)
        elif field.required:
            raise msgspec.ValidationError(f"Object missing required field `{field.name}`")
    return shape(**converted)


def _without_none(shape: Any) -> Any:
    if get_origin(shape) in (Union, UnionType):
        others = [member for member in get_args(shape) if member is not NoneType]
        if len(others) == 1:
            return others[0]
    return shape
