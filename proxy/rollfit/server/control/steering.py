"""The routes that pause and resume the gateway, set its replicas, and show its state."""

import re
from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from rollfit import __version__
from rollfit.core.address import base_url
from rollfit.core.errors import HttpError
from rollfit.core.step import Salt
from rollfit.gateway.runs.gates import waiting_for
from rollfit.server.control.bodies import Admin, Id, Int, Name, json_reply, read_body

_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,18})(\.0+)?\s*")
_SHOWN_SETTINGS = {
    "trainer",
    "max_prompt_tokens",
    "max_response_tokens",
    "truncate",
    "on_overflow",
    "sampling",
    "require_open",
    "token_in",
    "routed_experts",
}


class PauseBody(Struct, forbid_unknown_fields=True):
    timeout: Annotated[float, Meta(ge=0, le=1e9)] = 60
    run: Name | None = None


class ResumeBody(Struct, forbid_unknown_fields=True):
    weight_version: Id | Int | None = None
    cache_salt: Salt | None = None
    run: Name | None = None


class UpstreamsBody(Struct, forbid_unknown_fields=True):
    upstreams: Annotated[list[str], Meta(min_length=1)]
    run: Name | None = None


router = APIRouter(prefix="/rollfit")


@router.post("/pause")
async def pause(gateway: Admin, request: Request) -> Response:
    body = await read_body(request, PauseBody)
    await gateway.pause(body.run, body.timeout)
    gates = gateway.gates.steered_by(body.run).values()
    is_paused = gateway.gates.of(body.run).paused
    in_flight = sum(gate.in_flight for gate in gates)
    answer: dict[str, object] = {
        "paused": is_paused,
        "drained": is_paused and not in_flight,
        "in_flight": in_flight,
    }
    if body.timeout and in_flight:
        answer["waiting_for"] = waiting_for(gates)
    return json_reply(answer)


@router.post("/resume")
async def resume(gateway: Admin, request: Request) -> Response:
    body = await read_body(request, ResumeBody)
    version = _as_number_if_digits(body.weight_version)
    was_paused = await gateway.resume(body.run, version, body.cache_salt)
    weights = gateway.gates.of(body.run).weights
    return json_reply(
        {
            "paused": False,
            "was_paused": was_paused,
            "weight_version": weights.version,
            "cache_salt": weights.cache_salt,
        }
    )


def _as_number_if_digits(version: str | int | None) -> str | int | None:
    """A shell or a file gives 7 as "7", and a version that is text would never be stale."""
    if isinstance(version, str) and (number := _WHOLE_NUMBER.fullmatch(version)):
        return int(number[1])
    return version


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
    await gateway.tenancy.name(body.run, urls)
    return await upstreams(gateway)


@router.get("/status")
async def status(gateway: Admin, run: str | None = None) -> Response:
    models = [
        {
            "name": model.name,
            "window": model.budget.window,
            "counted_by": model.counted_by,
            "is_loading": bool(model.loading and not model.loading.first_try.done()),
            "engine": model.engine.name,
            "server_version": model.engine.version,
            "shortcomings": [each._asdict() for each in model.engine.shortcomings()],
            "token_in_obstacle": gateway.token_in_obstacle(model),
        }
        for model in gateway.models.known
    ]
    replicas = gateway.upstream.replicas
    upstreams = [
        {
            "url": each.url,
            "up": each.up,
            "failing": each in replicas.failing,
            "restarted": each.has_restarted,
            "middleware": each.has_middleware,
        }
        for each in replicas.all
    ]
    own = gateway.gates.of(run)
    gates = gateway.gates.steered_by(run or None).values()
    return json_reply(
        {
            "version": __version__,
            "paused": own.paused,
            "paused_seconds": round(own.paused_seconds, 3),
            "held": sum(gate.held for gate in gates),
            "waiting_for": waiting_for(gates),
            "weight_version": own.weights.version,
            "breaker_open": gateway.refusals.breaker.is_open,
            **gateway.settings.model_dump(include=_SHOWN_SETTINGS),
            "upstreams": upstreams,
            "models": models,
        }
    )
