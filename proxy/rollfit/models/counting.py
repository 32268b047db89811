"""The two ways to count a prompt: with the model's tokenizer, or by a replica's /tokenize."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from rollfit.core import abandoning
from rollfit.core.errors import UncountableError
from rollfit.core.images import images_in
from rollfit.core.request import Form, ModelRequest
from rollfit.core.wire import Json
from rollfit.engines.base import CannotCountError, Engine, Post
from rollfit.engines.routes import given
from rollfit.fitting.counts import Count, exact
from rollfit.fitting.texts import Measure
from rollfit.models.model import Model
from rollfit.models.vision import CountProbe, ImageTokens, probe_of
from rollfit.prompts.pieces import ANY_WINDOW
from rollfit.telemetry.log import logger
from rollfit.upstream.answers import UpstreamError
from rollfit.upstream.client import Upstream
from rollfit.upstream.patience import Patience
from rollfit.upstream.replicas import Replica

_SILENT_SECONDS = 10  # in which it gives no count at all, and as long again for each megabyte
_MOST_SECONDS = 120


def count_locally(model: Model, form: Form, images: ImageTokens, body: Json) -> Count | None:
    """It stops once the count is past the window. None if it cannot be counted here."""
    abandoning.check()
    counter = model.counter
    if counter is None:
        return None
    try:
        if form == "chat":
            return counter.count_chat(body, window_of(model), images.of)
        return counter.count_prompt(body["prompt"], body, window_of(model))
    except UncountableError:
        return None


async def measure_images(model: Model, body: Json, count: CountProbe) -> ImageTokens:
    """Asks the server only about sizes that it has not yet counted."""
    images = images_in(body.get("messages"))
    if not images:
        return ImageTokens()
    fields = given(body, model.engine.image_fields)
    own_tokens = 0  # where nothing is counted here, the sizes only choose cuts, and may be rough
    if model.counter:
        with suppress(UncountableError):
            probe = probe_of(images[0], fields)
            own_tokens = exact(model.counter.count_chat(probe, measure_image=lambda _: 0)) or 0
    return await model.vision.measure(images, fields, count, own_tokens)


def measure_of(model: Model) -> Measure | None:
    if counter := model.counter:
        return partial(counter.count_text, window=window_of(model))
    return None


def window_of(model: Model) -> int:
    return model.budget.window or ANY_WINDOW


async def count_by_replica(
    upstream: Upstream, replica: Replica, engine: Engine, post: Post
) -> Count | None:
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


async def test_counting(
    upstream: Upstream,
    replica: Replica,
    engine: Engine,
    request: ModelRequest,
    headers: Mapping[str, str],
) -> None:
    """With a request that is known to be sound, any failure is the replica's."""
    post = engine.encode_count(request, headers)
    try:
        await count_by_replica(upstream, replica, engine, post)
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
