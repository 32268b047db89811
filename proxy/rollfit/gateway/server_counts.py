"""Ask one replica's /tokenize, and keep track of whether that works."""

import asyncio
from collections.abc import Mapping

from rollfit.core.request import ModelRequest
from rollfit.engines.base import CannotCountError, Engine, Post
from rollfit.fitting.counts import Count
from rollfit.telemetry.log import logger
from rollfit.upstream.answers import UpstreamError
from rollfit.upstream.client import Upstream
from rollfit.upstream.patience import Patience
from rollfit.upstream.replicas import Replica

_SILENT_SECONDS = 10  # in which it gives no count at all, and as long again for each megabyte
_MOST_SECONDS = 120


async def count(upstream: Upstream, replica: Replica, engine: Engine, post: Post) -> Count | None:
    """None if the server will not count this. Raises CannotCountError or UpstreamError."""
    silence = _SILENT_SECONDS * (1 + len(post.data) / 1e6)
    try:
        async with asyncio.timeout(_MOST_SECONDS), Patience(silence, lambda: replica.counts_given):
            answer = await upstream.ask(replica, *post)
    except TimeoutError:
        _switch_off(replica, post, "does not answer")
        raise UpstreamError(f"{replica.url}{post.path} does not answer. See its log.") from None
    try:
        found = engine.decode_count(answer.status, answer.data)
    except CannotCountError:
        _switch_off(replica, post, f"answered {answer.status}")
        raise
    if answer.status >= 500 or answer.status == 429:
        replica.count_is_doubted = True
        raise UpstreamError(f"{replica.url}{post.path} answered {answer.status}. See its log.")
    replica.counts_given += 1
    return found


async def test(
    upstream: Upstream,
    replica: Replica,
    engine: Engine,
    request: ModelRequest,
    headers: Mapping[str, str],
) -> None:
    """With a request that is known to be sound, any failure is the replica's."""
    post = engine.encode_count(request, headers)
    try:
        await count(upstream, replica, engine, post)
    except (CannotCountError, UpstreamError):
        _switch_off(replica, post, "fails")
        return
    if not replica.counts:
        replica.counts = True
        logger.info("%s%s counts again.", replica.url, post.path)


def _switch_off(replica: Replica, post: Post, how: str) -> None:
    if replica.counts:
        replica.counts = False
        logger.warning(
            "%s%s %s, so this server counts no prompts for now. It will be asked again.",
            *(replica.url, post.path, how),
        )
