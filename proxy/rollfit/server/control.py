"""The routes that pause and resume the gateway, set its replicas, and show its state."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from rollfit import __version__
from rollfit.core.address import base_url
from rollfit.core.errors import HttpError
from rollfit.gateway.pauses import waiting_for
from rollfit.server.admin import Admin, Id, Int, Salt, json_reply, read_body

_SHOWN_SETTINGS = {
    "trainer",
    "max_prompt_tokens",
    "max_response_tokens",
    "truncate",
    "on_overflow",
    "sampling",
    "require_open",
    "token_in",
}


class PauseBody(Struct, forbid_unknown_fields=True):
    timeout: Annotated[float, Meta(ge=0, le=1e9)] = 60


class ResumeBody(Struct, forbid_unknown_fields=True):
    weight_version: Id | Int | None = None
    cache_salt: Salt | None = None


class UpstreamsBody(Struct, forbid_unknown_fields=True):
    upstreams: Annotated[list[str], Meta(min_length=1)]


router = APIRouter(prefix="/rollfit")


@router.post("/pause")
async def pause(gateway: Admin, request: Request) -> Response:
    body = await read_body(request, PauseBody)
    await gateway.pause(body.timeout)
    gate = gateway.gate
    answer: dict[str, object] = {
        "paused": gate.paused,
        "drained": gate.paused and not gate.in_flight,
        "in_flight": gate.in_flight,
    }
    if body.timeout and gate.in_flight:
        answer["waiting_for"] = waiting_for(gate)
    return json_reply(answer)


@router.post("/resume")
async def resume(gateway: Admin, request: Request) -> Response:
    body = await read_body(request, ResumeBody)
    ended = await gateway.resume(body.weight_version, body.cache_salt)
    weights = gateway.gate.weights
    return json_reply(
        {
            "paused": False,
            "was_paused": ended.was_paused,
            "pause_lost": ended.pause_lost,
            "weight_version": weights.version,
            "cache_salt": weights.cache_salt,
        }
    )


@router.post("/breaker/reset")
async def reset_breaker(gateway: Admin) -> Response:
    gateway.refusals.reset()
    return json_reply({"breaker_open": False})


@router.get("/upstreams")
async def upstreams(gateway: Admin) -> Response:
    return json_reply({"upstreams": [replica.url for replica in gateway.upstream.replicas.all]})


@router.put("/upstreams")
async def replace_upstreams(gateway: Admin, request: Request) -> Response:
    body = await read_body(request, UpstreamsBody)
    try:
        urls = [base_url(url) for url in body.upstreams]
    except ValueError as error:
        raise HttpError(400, f"Each upstream {error}.", param="upstreams") from None
    gateway.upstream.replicas.replace(urls)
    await gateway.models.refresh(anew=True)
    return await upstreams(gateway)


@router.get("/status")
async def status(gateway: Admin) -> Response:
    models = [
        {
            "name": model.name,
            "window": model.budget.window,
            "counted_by": model.counted_by,
            "engine": model.engine.name,
            "server_version": model.engine.version,
            "shortcomings": [each._asdict() for each in model.engine.shortcomings()],
            "token_in_obstacle": gateway.token_in_obstacle(model),
        }
        for model in gateway.models.known
    ]
    replicas = gateway.upstream.replicas
    upstreams = [
        {"url": each.url, "up": each.up, "failing": each in replicas.failing}
        for each in replicas.all
    ]
    return json_reply(
        {
            "version": __version__,
            "paused": gateway.gate.paused,
            "paused_seconds": round(gateway.gate.paused_seconds, 3),
            "held": gateway.gate.held,
            "waiting_for": waiting_for(gateway.gate),
            "pause_lost": gateway.gate.pause_lost,
            "weight_version": gateway.gate.weights.version,
            "breaker_open": gateway.refusals.breaker.is_open,
            **gateway.settings.model_dump(include=_SHOWN_SETTINGS),
            "upstreams": upstreams,
            "models": models,
        }
    )
