"""The routes by which a trainer reads calls and rollouts, a page at a time, and their files."""

from collections.abc import Callable, Iterator
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Response
from msgspec import Raw, msgpack

from rollfit.core.errors import HttpError
from rollfit.core.record import Call, Rollout
from rollfit.core.wire import dumps
from rollfit.gateway.service import Gateway
from rollfit.server.control.bodies import LARGEST, Admin, json_reply
from rollfit.store.reader import Reader

_PAGE_BYTES = 32 << 20
_PACKED_PAGE_BYTES = 2 << 20  # a client holds two pages of each of its gateways
# A page that begins inside a rollout has to rebuild the latest prompt from all earlier calls. That
# is costly, so a rollout is split only when it has about twice the size of a million ids.
_PACKED_PART_BYTES = 8 << 20

After = Annotated[int, Query(ge=0, le=LARGEST)]
Limit = Annotated[int, Query(ge=1)]
Step = Annotated[int | None, Query(ge=-LARGEST, le=LARGEST)]
RolloutIds = Annotated[list[str] | None, Query(max_length=500)]
FileName = Annotated[str, Path(pattern="^[0-9a-f]{64}$")]

# An agent chose these bytes, so a browser may only save them.
_AS_DOWNLOAD = {
    "content-disposition": "attachment",
    "content-security-policy": "default-src 'none'; sandbox",
    "x-content-type-options": "nosniff",
}

router = APIRouter(prefix="/rollfit")


@router.get("/calls")
async def calls(
    gateway: Admin,
    rollout_id: str | None = None,
    after: After = 0,
    limit: Limit = 100,
    ids: bool = True,
) -> Response:
    def read(reader: Reader) -> Iterator[tuple[int, Call]]:
        return reader.calls(rollout_id or None, after, ids)

    return await _page(gateway, "calls", read, after, limit)


@router.get("/rollouts")
async def rollouts(
    gateway: Admin,
    run: str | None = None,
    step: Step = None,
    mode: Literal["val"] | None = None,
    after: After = 0,
    limit: Limit = 100,
    ids: bool = True,
) -> Response:
    def read(reader: Reader) -> Iterator[tuple[int, Rollout]]:
        return reader.rollouts(
            step, after, run=run or None, ids=ids, only_validation=bool(mode), for_training=True
        )

    return await _page(gateway, "rollouts", read, after, limit)


@router.get("/step")
async def soundness(gateway: Admin, run: str | None = None, step: Step = None) -> Response:
    return json_reply(await gateway.recorder.read(lambda it: it.soundness(run or None, step)))


@router.get("/packed")
async def packed(
    gateway: Admin,
    run: str | None = None,
    step: Step = None,
    rollout_id: RolloutIds = None,
    after: After = 0,
    from_call: After = 0,
) -> Response:
    """Finished rollouts in MessagePack, as core/packed.py has them.

    A page may end inside a rollout. The next is asked for with its `next` and `next_call`.
    """

    def read(reader: Reader) -> Response:
        page = []
        size = 0
        cursor = after
        next_call = 0
        for part in reader.packed(
            step,
            after,
            run=run or None,
            rollout_ids=rollout_id or (),
            from_call=from_call,
            most_bytes=_PACKED_PART_BYTES,
        ):
            encoded = msgpack.encode(part.packed)
            page.append(Raw(encoded))
            size += len(encoded)
            next_call = part.next_call
            if not next_call:
                cursor = part.cursor
            if size >= _PACKED_PAGE_BYTES:
                break
        body = {"rollouts": page, "next": cursor, "next_call": next_call, **_losses(reader)}
        return Response(msgpack.encode(body), media_type="application/msgpack")

    return await gateway.recorder.read(read)


@router.get("/files/{sha256}")
async def file(gateway: Admin, sha256: FileName) -> Response:
    data = await gateway.recorder.read(lambda reader: reader.file(sha256))
    if data is None:
        raise HttpError(
            404,
            "The store lacks this file. It goes with the last rollout that names it: read a "
            "step's rows within an hour, or raise --max-store-bytes.",
        )
    return Response(data, media_type="application/octet-stream", headers=_AS_DOWNLOAD)


async def _page(
    gateway: Gateway,
    name: str,
    items: Callable[[Reader], Iterator[tuple[int, object]]],
    after: int,
    limit: int,
) -> Response:
    def read(reader: Reader) -> Response:
        page = []
        size = 0
        last_cursor = after
        for cursor, item in items(reader):
            encoded = dumps(item)
            page.append(Raw(encoded))
            size += len(encoded)
            last_cursor = cursor
            if len(page) >= limit or size >= _PAGE_BYTES:
                break
        return json_reply({name: page, "next": last_cursor, **_losses(reader)})

    return await gateway.recorder.read(read)


def _losses(reader: Reader) -> dict[str, list[str]]:
    lines = reader.losses.lines()
    return {"lost": lines} if lines else {}
