"""The two who can count a prompt: the local tokenizer, and the server."""

import asyncio

from rollfit.core.errors import UncountableError
from rollfit.core.request import Form
from rollfit.core.wire import Json
from rollfit.engines.base import CannotCountError
from rollfit.fitting.counts import Count
from rollfit.gateway.models import Model
from rollfit.gateway.stages import Asked
from rollfit.prompts.local import LocalCounter
from rollfit.upstream.client import Upstream, UpstreamError

_SERVER_SECONDS = 120


def count_locally(counter: LocalCounter | None, form: Form, body: Json) -> int | None:
    if counter is None:
        return None
    try:
        if form == "chat":
            return counter.count_chat(body)
        return counter.count_prompt(body["prompt"], body)
    except UncountableError:
        return None


async def count_on_server(
    upstream: Upstream, asked: Asked, model: Model, body: Json
) -> Count | None:
    """None if the server will not count this. Raises UpstreamError if it fails."""
    if not model.server_counts:
        return None
    arrival = asked.arrival
    post = model.engine.encode_count(asked.request.with_body(body), arrival.headers)
    try:
        async with asyncio.timeout(_SERVER_SECONDS):
            answer = await upstream.fetch(*post, arrival.identity.rollout_id)
    except TimeoutError:
        raise UpstreamError(f"Upstream's {post.path} took over {_SERVER_SECONDS} s.") from None
    try:
        count = model.engine.decode_count(answer.status, answer.data)
    except CannotCountError:
        model.server_counts = False
        return None
    if answer.status >= 500 or answer.status == 429:
        raise UpstreamError(f"{answer.url}{post.path} answered {answer.status}. See its log.")
    return count
