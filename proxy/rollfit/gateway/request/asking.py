"""From a body's bytes to what the agent asks of the model."""

import zlib

from msgspec.structs import replace

from rollfit.core import middleware, request, sampling
from rollfit.core.request import ModelRequest
from rollfit.engines.base import Engine
from rollfit.engines.requests import asks_for_one_call
from rollfit.episode.lineage import lineage_of
from rollfit.fitting.sources import chars_by_source
from rollfit.fitting.tasks import find_task
from rollfit.gateway.episode import Episode
from rollfit.gateway.episodes import Episodes
from rollfit.gateway.heavy import in_thread_if_heavy
from rollfit.gateway.request import grammars, histories, images
from rollfit.gateway.stages import Arrival, Asked, Received, digest_of_size
from rollfit.models.catalogue import Models


async def receive(data: bytes) -> Received:
    """Raises HttpError."""
    return await in_thread_if_heavy(len(data), _receive, data)


async def receive_turn(
    arrival: Arrival, data: bytes, episode: Episode, episodes: Episodes
) -> Received:
    """Like `receive`, but messages that the episode's last request had are not parsed again."""
    field = arrival.api.history_field
    if episode.key is None or arrival.identity.mode == "judge" or field is None:
        return await receive(data)
    parsed = await histories.parse(data, field, episodes.history_of(episode))
    if parsed is None:
        return await receive(data)
    episodes.keep_history(episode, parsed.history)
    return Received(parsed.document, True, len(data), _digest(data), parsed.known_bytes)


def _receive(data: bytes) -> Received:
    document, is_strict = request.read(data)
    return Received(document, is_strict, len(data), _digest(data))


def _digest(data: bytes) -> int:
    return digest_of_size(len(data)) | zlib.crc32(data)


async def translate(arrival: Arrival, received: Received, engine: Engine) -> Asked:
    """Raises HttpError."""
    return await in_thread_if_heavy(received.weight, _translate, arrival, received, engine)


def _translate(arrival: Arrival, received: Received, engine: Engine) -> Asked:
    api = arrival.api
    document = received.document
    middleware.refuse_if_from_agent(document)
    body, notes = api.read(document, engine.own_fields)
    if body is not document:
        body = engine.in_own_words(body)
    images.check_files(body)
    if unnamed := images.without_uuids(body):
        body, notes = unnamed, (*notes, "uuid_left_out")
    takes_one_call = False
    if arrival.pin is not None:
        body = sampling.pinned(body, arrival.pin, engine.sampling_fields, engine.keep_stop_field)
        if lenient := grammars.without_optional(body, engine):
            takes_one_call = asks_for_one_call(body)
            body, notes = lenient, (*notes, "grammar_left_out")
    model_request = ModelRequest(api.form, body, received.is_strict_json)
    return Asked(
        arrival,
        received,
        model_request,
        received.model_name,
        notes,
        takes_one_call=takes_one_call,
        lineage=lineage_of(body),
        prompt_chars=chars_by_source(body, is_as_asked=True),
    )


def for_its_model(asked: Asked, models: Models) -> Asked:
    """Replace a model name that is built into a harness with the one that the trainer opened."""
    name = asked.arrival.opened_model
    is_judge = asked.arrival.identity.mode == "judge"
    stands_in = models.stands_in_for_judge if is_judge else models.stands_in_for
    if name is None or not stands_in(name, asked.model_name):
        return asked
    return replace(
        asked,
        request=asked.request.with_body(asked.request.body | {"model": name}),
        model_name=name,
        notes=(*asked.notes, "model_replaced"),
    )


async def in_episode(asked: Asked, episode: Episode) -> Asked:
    """Add the call's parent and task. A judge needs neither, since its prompt is never cut."""
    mode = asked.arrival.identity.mode
    if episode.key is None or mode == "judge" or asked.request.form != "chat":
        return asked
    parent = episode.parent_by_reply(mode, asked.lineage)
    # A request whose last reply was sampled here is no first call, however it begins.
    parents_task = None if parent is None else episode.calls[parent].task
    messages, known = asked.request.body.get("messages"), list(episode.tasks)
    task = await in_thread_if_heavy(asked.received.weight, find_task, messages, known, parents_task)
    if task is not None:
        episode.use_task(task)
    return replace(asked, parent=parent, task=task)
