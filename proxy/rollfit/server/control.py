"""The /rollfit/ routes, for the trainer and the operator. Agents must not reach them."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from msgspec import Meta, Raw, Struct

from rollfit import __version__
from rollfit.core.address import base_url
from rollfit.core.errors import HttpError
from rollfit.core.record import Call, Rollout
from rollfit.core.released import call_in_released_values, rollout_in_released_values
from rollfit.core.request import MAX_ID_LENGTH, checked_id
from rollfit.core.wire import dumps
from rollfit.gateway.service import Gateway
from rollfit.server import access
from rollfit.server.intake import Admission, Intake
from rollfit.store.reader import Reader

T = TypeVar("T")
_MOST = 2**63 - 1
_PAGE_BYTES = 32 << 20
_BODY_BYTES = 1 << 20

Id = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]
Int = Annotated[int, Meta(ge=-_MOST, le=_MOST)]
After = Annotated[int, Query(ge=0, le=_MOST)]
Limit = Annotated[int, Query(ge=1)]
Values = Literal["all"] | None  # see core/released.py


class Finish(Struct, forbid_unknown_fields=True):
    reward: float | None = None
    group_id: Id | Int | None = None
    step: Int | None = None
    attempt_id: Id | Int | None = None


class Pause(Struct, forbid_unknown_fields=True):
    timeout: Annotated[float, Meta(ge=0, le=1e9)] = 60


class Resume(Struct, forbid_unknown_fields=True):
    weight_version: Id | Int | None = None


class Upstreams(Struct, forbid_unknown_fields=True):
    upstreams: Annotated[list[str], Meta(min_length=1)]


async def _gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    peer = request.client.host if request.client else None
    access.check_admin(gateway.settings, request.headers, peer)
    return gateway


Admin = Annotated[Gateway, Depends(_gateway)]
router = APIRouter(prefix="/rollfit")


@router.get("/calls")
async def calls(
    gateway: Admin,
    rollout_id: str | None = None,
    after: After = 0,
    limit: Limit = 100,
    values: Values = None,
) -> Response:
    def read(reader: Reader) -> Iterator[tuple[int, Call]]:
        for cursor, call in reader.calls(rollout_id or None, after):
            yield cursor, call if values else call_in_released_values(call)

    return await _page(gateway, "calls", read, after, limit)


@router.get("/rollouts")
async def rollouts(
    gateway: Admin,
    step: Annotated[int | None, Query(ge=-_MOST, le=_MOST)] = None,
    after: After = 0,
    limit: Limit = 100,
    values: Values = None,
) -> Response:
    def read(reader: Reader) -> Iterator[tuple[int, Rollout]]:
        for cursor, rollout in reader.rollouts(step, after):
            yield cursor, rollout if values else rollout_in_released_values(rollout)

    return await _page(gateway, "rollouts", read, after, limit)


@router.post("/rollouts/{rollout_id:path}/finish")
async def finish(gateway: Admin, rollout_id: str, request: Request) -> Response:
    body = await _body(request, Finish)
    if not checked_id("rollout id", rollout_id):
        raise HttpError(400, "The rollout id is empty. Put it in the path.")
    rollout = Rollout(
        rollout_id=rollout_id,
        attempt_id=None if body.attempt_id is None else str(body.attempt_id),
        group_id=None if body.group_id is None else str(body.group_id),
        step=body.step,
        reward=body.reward,
    )
    attempt_id, count = await gateway.recorder.write(lambda tables: tables.finish(rollout))
    return json_reply({"rollout_id": rollout_id, "attempt_id": attempt_id, "calls": count})


@router.post("/pause")
async def pause(gateway: Admin, request: Request) -> Response:
    gate = gateway.gate
    await gate.pause((await _body(request, Pause)).timeout)
    drained = gate.paused and not gate.in_flight
    return json_reply({"paused": gate.paused, "drained": drained, "in_flight": gate.in_flight})


@router.post("/resume")
async def resume(gateway: Admin, request: Request) -> Response:
    await gateway.resume((await _body(request, Resume)).weight_version)
    return json_reply({"paused": False, "weight_version": gateway.gate.weight_version})


@router.post("/breaker/reset")
async def reset_breaker(gateway: Admin) -> Response:
    gateway.refusals.reset()
    return json_reply({"breaker_open": False})


@router.get("/upstreams")
async def upstreams(gateway: Admin) -> Response:
    return json_reply({"upstreams": [replica.url for replica in gateway.upstream.replicas.all]})


@router.put("/upstreams")
async def replace_upstreams(gateway: Admin, request: Request) -> Response:
    body = await _body(request, Upstreams)
    try:
        urls = [base_url(url) for url in body.upstreams]
    except ValueError as error:
        raise HttpError(400, f"Each upstream {error}.", param="upstreams") from None
    gateway.upstream.replicas.replace(urls)
    await gateway.models.refresh(anew=True)
    return await upstreams(gateway)


@router.get("/status")
async def status(gateway: Admin) -> Response:
    shown = {"trainer", "max_prompt_tokens", "max_response_tokens", "truncate", "on_overflow"}
    models = [
        {
            "name": model.label,
            "window": model.budget.window,
            "counted_by": model.counted_by,
            "server_version": model.engine.version,
        }
        for model in gateway.models.known
    ]
    return json_reply(
        {
            "version": __version__,
            "paused": gateway.gate.paused,
            "weight_version": gateway.gate.weight_version,
            "breaker_open": gateway.refusals.breaker.is_open,
            **gateway.settings.model_dump(include=shown),
            "upstreams": [{"url": r.url, "up": r.up} for r in gateway.upstream.replicas.all],
            "models": models,
        }
    )


def json_reply(value: object, status: int = 200) -> Response:
    return Response(dumps(value), status, media_type="application/json")


async def _body(request: Request, shape: type[T]) -> T:
    with Admission(Intake(_BODY_BYTES, 1)) as admission:
        data = await admission.read(request.receive, request.headers)
    try:
        return msgspec.json.decode(data.strip() or b"{}", type=shape)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        fields = ", ".join(shape.__annotations__)
        message = f"{error}. Send a JSON object with any of: {fields}. Numbers must be finite."
        raise HttpError(400, message) from None


async def _page(
    gateway: Gateway,
    name: str,
    items: Callable[[Reader], Iterator[tuple[int, object]]],
    after: int,
    limit: int,
) -> Response:
    def read() -> Response:
        page, size, cursor = [], 0, after
        with Reader(gateway.settings.store) as reader:
            for cursor, item in items(reader):  # noqa: B007
                page.append(Raw(encoded := dumps(item)))
                size += len(encoded)
                if len(page) >= limit or size >= _PAGE_BYTES:
                    break
        return json_reply({name: page, "next": cursor})

    return await asyncio.to_thread(read)
