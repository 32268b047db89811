"""Have the server count a prompt."""

import asyncio
from collections.abc import Mapping

import msgspec

from rollfit.core import refusal
from rollfit.core.errors import RollfitError
from rollfit.core.wire import Json, dumps
from rollfit.fitting.budget import UNBOUNDED
from rollfit.upstream.client import ConnectionLostError, Upstream

_SECONDS = 120


class NoTokenizeRouteError(RollfitError):
    """This upstream cannot count at all."""


class _Tokenized(msgspec.Struct):
    count: int


async def count(
    upstream: Upstream, body: Json, headers: Mapping[str, str], rollout_id: str | None
) -> int | None:
    """None if the server refuses this request. Raises ConnectionLostError if the server fails."""
    try:
        request = upstream.request("/tokenize", dumps(body), headers, rollout_id)
        async with asyncio.timeout(_SECONDS), request as reply:
            data = await reply.read()
    except TimeoutError:
        raise ConnectionLostError(f"Upstream's /tokenize took over {_SECONDS} s.") from None
    if reply.status == 200:
        try:
            return msgspec.json.decode(data, type=_Tokenized).count
        except (msgspec.MsgspecError, UnicodeError):
            return None
    error = refusal.parse(reply.status, data)
    if reply.status in (404, 405, 501) and "does not exist" not in error.message:
        raise NoTokenizeRouteError
    if reply.status >= 500 or reply.status == 429:
        raise ConnectionLostError(f"{reply.url}/tokenize answered {reply.status}. See its log.")
    # From 0.35 /tokenize has a limit of its own, far above the window.
    return UNBOUNDED if refusal.reason(error, {}) == "prompt_too_long" else None
