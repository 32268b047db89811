"""The routes by which a trainer reads calls and rollouts, a page at a time."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from msgspec import Raw

from rollfit.core.record import Call, Rollout
from rollfit.core.released import call_in_released_values, rollout_in_released_values
from rollfit.core.wire import dumps
from rollfit.gateway.service import Gateway
from rollfit.server.admin import LARGEST, Admin, json_reply
from rollfit.store.reader import Reader

_PAGE_BYTES = 32 << 20

After = Annotated[int, Query(ge=0, le=LARGEST)]
Limit = Annotated[int, Query(ge=1)]
Step = Annotated[int | None, Query(ge=-LARGEST, le=LARGEST)]
Values = Literal["all"] | None  # see core/released.py

router = APIRouter(prefix="/rollfit")


@router.get("/calls")
async def calls(
    gateway: Admin,
    rollout_id: str | None = None,
    after: After = 0,
    limit: Limit = 100,
    ids: bool = True,
    values: Values = None,
) -> Response:
    def read(reader: Reader) -> Iterator[tuple[int, Call]]:
        for cursor, call in reader.calls(rollout_id or None, after, ids):
            yield cursor, call if values else call_in_released_values(call)

    return await _page(gateway, "calls", read, after, limit)


@router.get("/rollouts")
async def rollouts(
    gateway: Admin,
    run: str | None = None,
    step: Step = None,
    after: After = 0,
    limit: Limit = 100,
    ids: bool = True,
    values: Values = None,
) -> Response:
    def read(reader: Reader) -> Iterator[tuple[int, Rollout]]:
        for cursor, rollout in reader.rollouts(step, after, run=run or None, ids=ids):
            yield cursor, rollout if values else rollout_in_released_values(rollout)

    return await _page(gateway, "rollouts", read, after, limit)


async def _page(
    gateway: Gateway,
    name: str,
    items: Callable[[Reader], Iterator[tuple[int, object]]],
    after: int,
    limit: int,
) -> Response:
    def read() -> Response:
        page = []
        size = 0
        last_cursor = after
        with Reader(gateway.settings.store) as reader:
            for cursor, item in items(reader):
                encoded = dumps(item)
                page.append(Raw(encoded))
                size += len(encoded)
                last_cursor = cursor
                if len(page) >= limit or size >= _PAGE_BYTES:
                    break
        return json_reply({name: page, "next": last_cursor})

    return await asyncio.to_thread(read)
