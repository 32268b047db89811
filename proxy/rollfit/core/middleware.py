"""What the gateway and `rollfit.middleware`, which runs inside vLLM, say to each other.

A server that has the middleware answers `GET /rollfit_middleware`:

    {"version": "0.3.0", "fields": ["prompt_ids", "reply_ids", "reply_logprobs", ...]}

A chat may then have the field `rollfit`:

    {"messages": [...], "rollfit": {"prompt_ids": [1, 2], "reply_ids": [3], "reply_logprobs": [-2]}}

The answer is that of one whole call. It has that prompt, and its reply begins with those ids and
logprobs, which count in its limits and its usage. A stream gives them again, one in each event.
A reply that cannot go on exactly, such as one under a grammar, gets a 400.

A chat or a completion may also say which routed experts it needs, and gets them in a stream too:

    {"messages": [...], "rollfit": {"routes": {"start": 0, "known_ids": [1, 2, 3]}}}

A server without the middleware ignores the field, so each reply is compared with what was sent.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from rollfit.core.errors import HttpError
from rollfit.core.wire import Json

NAME = "rollfit.middleware.Middleware"
FLAG = f"--middleware {NAME}"
PATH = "/rollfit_middleware"
FIELD = "rollfit"
ROUTES = "routes"  # a key in it
VERLS_ADAPTER = "123"  # verl's name and number for its LoRA adapter, which the middleware lists

_Id = Annotated[int, Meta(ge=0)]


class Fields(Struct, frozen=True, forbid_unknown_fields=True):
    """What a chat's `rollfit` may hold, beside its `routes`."""

    # These are run in place of the messages.
    prompt_ids: Annotated[list[_Id], Meta(min_length=1)] | None = None
    # What an earlier send sampled before it was aborted. Each id has one logprob.
    reply_ids: list[_Id] = []
    reply_logprobs: list[float] = []
    # Give the logprobs as the one array `token_logprobs`, as a completion has them.
    bare_logprobs: bool = False


class RoutesWanted(Struct, frozen=True, forbid_unknown_fields=True):
    """They begin at `start` or where the prompt parts from `known_ids`, whichever is later.

    That is at the latest the last token before the first new one.
    """

    start: _Id = 0
    known_ids: list[_Id] = []


_KEYS = (*Fields.__struct_fields__, ROUTES)


class Announcement(Struct, frozen=True):
    version: str  # of the rollfit that is installed beside vLLM
    fields: tuple[str, ...] = _KEYS


def is_announced(answer: bytes) -> bool:
    """Whether this answer to the GET is from a middleware that takes all of these fields."""
    try:
        fields = msgspec.json.decode(answer)["fields"]
        return set(fields) >= set(_KEYS)
    except (msgspec.DecodeError, KeyError, TypeError):
        return False


def with_prompt_ids(body: Json, ids: Raw) -> Json:
    """The chat, with this JSON array of ids as its prompt."""
    return body | {FIELD: body.get(FIELD, {}) | {"prompt_ids": ids}}


def with_reply_so_far(body: Json, ids: Sequence[int], logprobs: Sequence[float]) -> Json:
    """The chat, with a reply that goes on from these tokens."""
    so_far = {"reply_ids": ids, "reply_logprobs": logprobs}
    return body | {FIELD: body.get(FIELD, {}) | so_far}


def with_routes(body: Json, start: int, known_ids: bytes) -> Json:
    """The call, asking for routes as `RoutesWanted` says. `known_ids` is a JSON array."""
    wanted = {"start": start, "known_ids": Raw(known_ids)}
    return body | {FIELD: body.get(FIELD, {}) | {ROUTES: wanted}}


def with_bare_logprobs(body: Json) -> Json:
    return body | {FIELD: body.get(FIELD, {}) | {"bare_logprobs": True}}


def refuse_if_from_agent(document: Json) -> None:
    """An agent could choose the tokens that it is trained on. Raises HttpError."""
    extra = document.get("extra_body")  # LiteLLM, as an upstream, passes its fields on
    if FIELD in document or (isinstance(extra, dict) and FIELD in extra):
        message = f"Only the gateway may send the field `{FIELD}`. Leave it out."
        raise HttpError(400, message, param=FIELD)
