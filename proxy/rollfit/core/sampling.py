"""How tokens are drawn: what a trainer may pin, and what a record keeps of it."""

import hashlib
import math
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from rollfit.core.wire import Json, dumps

# With these, a token is drawn from the model's own distribution. A pin sends them for what it
# leaves unnamed, since a server fills an absent field from the model's generation_config.json.
NEUTRAL: Json = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_LARGEST_WHOLE = 2**63 - 1
_LONGEST_TEXT = 256
_StopString = Annotated[str, Meta(min_length=1, max_length=_LONGEST_TEXT)]


class _Pin(Struct, forbid_unknown_fields=True):
    """Within the ranges that servers accept."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | UnsetType = UNSET
    top_p: Annotated[float, Meta(gt=0, le=1)] | UnsetType = UNSET
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | UnsetType = UNSET
    min_p: Annotated[float, Meta(ge=0, le=1)] | UnsetType = UNSET
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | UnsetType = UNSET
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | UnsetType = UNSET
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | UnsetType = UNSET
    seed: Annotated[int, Meta(ge=-_LARGEST_WHOLE, le=_LARGEST_WHOLE)] | UnsetType = UNSET
    stop: Annotated[list[_StopString], Meta(max_length=64)] | UnsetType = UNSET


def checked_pin(fields: object) -> Json:
    """The fields that a trainer named. A null one is unnamed. Raises ValueError."""
    if isinstance(fields, dict):
        fields = {name: value for name, value in fields.items() if value is not None}
    try:
        pin: Json = msgspec.to_builtins(msgspec.convert(fields, _Pin))
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}. Its fields are: {', '.join(_Pin.__struct_fields__)}") from None
    return pin


def pinned(body: Json, pin: Json, sampling_fields: Collection[str], keep_stop_field: str) -> Json:
    """The body with the pin in place of all that the agent said about sampling.

    The agent's own stop strings stay. It does not know the pin's, so it gets those in the text.
    """
    rest = {name: value for name, value in body.items() if name not in sampling_fields}
    forwarded = rest | NEUTRAL | pin
    if "stop" in pin:
        own = body.get("stop") or []
        own = own if isinstance(own, list) else [own]
        forwarded["stop"] = own + [stop for stop in pin["stop"] if stop not in own]
    if pin.get("stop"):
        forwarded[keep_stop_field] = True
    return forwarded


def derived_seed(*parts: object) -> int:
    """A seed whose draws have nothing to do with those of any other parts."""
    digest = hashlib.blake2b(dumps(parts), digest_size=4).digest()
    return int.from_bytes(digest) >> 1  # every server takes 31 bits


def as_recorded(body: Json, sampling_fields: Collection[str]) -> Json:
    """The sampling fields that a body sets."""
    return {name: _storable(body[name]) for name in sampling_fields if body.get(name) is not None}


def _storable(value: Any) -> Any:
    """A number as the server reads it. Anything else, such as a logit bias, as its JSON's start."""
    if isinstance(value, int) and abs(value) <= _LARGEST_WHOLE:
        return value
    if isinstance(value, (float, str)):
        try:
            if math.isfinite(number := float(value)):
                return number
        except ValueError:
            pass
    return dumps(value, valid_unicode=True).decode()[:_LONGEST_TEXT]


# What a record's sampling does to the distribution that tokens are drawn from

SamplingKind = Literal["neutral", "shaped", "greedy", "server_default"]


def shaping(sampling: Json) -> Json:
    """The fields that change the distribution. A top_k of 0 or -1 is off."""
    return {
        name: value
        for name, value in sampling.items()
        if name not in ("seed", "stop")
        and value != NEUTRAL.get(name, 0)
        and (name, value) != ("top_k", 0)
        and value not in ("{}", "[]")
    }


def kind_of(sampling: Json) -> SamplingKind:
    if sampling.get("temperature") == 0 or sampling.get("top_k") == 1:
        return "greedy"
    if "temperature" not in sampling:
        return "server_default"
    if shaping(sampling):
        return "shaped"
    return "neutral"
