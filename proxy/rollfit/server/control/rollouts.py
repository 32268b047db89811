"""The routes by which a trainer opens, finishes and discards rollouts, and records its steps."""

import secrets
import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from starlette.convertors import PathConvertor, register_url_convertor

from rollfit.core.errors import HttpError
from rollfit.core.record import LARGEST_REWARD, Opening, Rollout, RolloutEnding, RolloutMode
from rollfit.core.request import checked_id, has_control_character
from rollfit.core.sampling import checked_pin
from rollfit.core.step import Salt, Taken
from rollfit.core.wire import Json, dumps
from rollfit.server.control.bodies import (
    LARGEST,
    MOST_METADATA_BYTES,
    Admin,
    Id,
    Int,
    Name,
    json_reply,
    read_body,
)

_MOST_STEP_BYTES = 64 << 20  # the record of a step names each of its rollouts
Reward = Annotated[float, Meta(ge=-LARGEST_REWARD, le=LARGEST_REWARD)]  # as a batch holds it
Limit = Annotated[int, Meta(ge=1, le=LARGEST)]
ScoreName = Annotated[str, Meta(min_length=1, max_length=64)]
Scores = Annotated[dict[ScoreName, Reward], Meta(max_length=64)]
TurnRewards = Annotated[list[Reward | None], Meta(max_length=16_384)]


class OpenBody(Struct, forbid_unknown_fields=True):
    rollout_id: Annotated[str, Meta(min_length=1)] | None = None
    run: Name | None = None
    step: Int | None = None
    group_id: Id | Int | None = None
    task_id: Id | Int | None = None
    mode: RolloutMode | None = None
    model: Name | None = None
    sampling: Json | None = None
    max_calls: Limit | None = None
    max_sampled_tokens: Limit | None = None
    metadata: Json | None = None


class FinishBody(Struct, forbid_unknown_fields=True):
    reward: Reward | None = None
    group_id: Id | Int | None = None
    step: Int | None = None
    attempt_id: Id | Int | None = None
    run: Name | None = None
    mode: RolloutMode | None = None
    scores: Scores | None = None
    turn_rewards: TurnRewards | None = None
    metadata: Json | None = None
    ending: RolloutEnding | None = None
    # The caller says that it opened this rollout. If it is not open now, it has been discarded.
    opened: bool = False


class DiscardBody(Struct, forbid_unknown_fields=True):
    from_step: Int
    run: Name | None = None
    cache_salt: Salt | None = None


class StepBody(Struct, forbid_unknown_fields=True):
    taken: Taken
    run: Name | None = None
    step: Int | None = None


class _AnyText(PathConvertor):
    regex = "(?s:.*)"  # `path` would stop at a newline, which an agent's base URL may hold


register_url_convertor("any_text", _AnyText())
router = APIRouter(prefix="/rollfit")


@router.post("/rollouts")
async def open_rollout(gateway: Admin, request: Request) -> Response:
    body = await read_body(request, OpenBody)
    opening = Opening(
        rollout_id=checked_id("rollout id", body.rollout_id) or secrets.token_hex(16),
        run=body.run and _checked_name("run", body.run),
        step=body.step,
        group_id=_as_text(body.group_id),
        task_id=_as_text(body.task_id),
        mode=body.mode or "train",
        model=body.model,
        sampling=_pin(body.sampling),
        max_calls=body.max_calls,
        max_sampled_tokens=body.max_sampled_tokens,
        metadata=_metadata(body.metadata),
        at=time.time(),
    )
    await gateway.open(opening)
    return json_reply({"rollout_id": opening.rollout_id})


@router.post("/rollouts/{rollout_id:any_text}/finish")
async def finish(gateway: Admin, rollout_id: str, request: Request) -> Response:
    body = await read_body(request, FinishBody)
    if not checked_id("rollout id", rollout_id):
        raise HttpError(400, "The rollout id is empty. Put it in the path.")
    if abs(sum(filter(None, [body.reward, *(body.turn_rewards or ())]))) > LARGEST_REWARD:
        message = "`reward` and `turn_rewards` add up to more than float32 holds. Scale them down."
        raise HttpError(400, message, param="turn_rewards")
    scores = body.scores or {}
    rollout = Rollout(
        rollout_id=rollout_id,
        attempt_id=_as_text(body.attempt_id),
        group_id=_as_text(body.group_id),
        step=body.step,
        reward=body.reward,
        run=body.run and _checked_name("run", body.run),
        mode=body.mode,
        scores={_checked_name("scores", name): score for name, score in scores.items()},
        turn_rewards=body.turn_rewards or [],
        metadata=_metadata(body.metadata),
        ending=body.ending,
    )
    finished = await gateway.finish(rollout, was_opened=body.opened)
    return json_reply(
        {"rollout_id": rollout_id, "attempt_id": finished.attempt_id, "calls": finished.calls}
    )


@router.get("/rollouts/{rollout_id:any_text}/progress")
async def progress(gateway: Admin, rollout_id: str) -> Response:
    return json_reply(await gateway.progress(rollout_id))


@router.post("/step")
async def record_step(gateway: Admin, request: Request) -> Response:
    body = await read_body(request, StepBody, most_bytes=_MOST_STEP_BYTES)
    await gateway.record_step(body.run, body.step, body.taken)
    return json_reply({})


@router.post("/discard")
async def discard(gateway: Admin, request: Request) -> Response:
    body = await read_body(request, DiscardBody)
    discarded = await gateway.discard(body.run, body.from_step, body.cache_salt)
    return json_reply(
        {
            "finished": discarded.finished,
            "unfinished": discarded.unfinished,
            "cache_salt": gateway.gates.of(body.run).weights.cache_salt,
        }
    )


def _as_text(value: str | int | None) -> str | None:
    if value is None:
        return None
    return str(value)


def _checked_name(field: str, name: str) -> str:
    if has_control_character(name):
        raise HttpError(400, f"`{field}` has a control character. Leave it out.", param=field)
    return name


def _pin(sampling: Json | None) -> Json | None:
    if sampling is None:
        return None
    try:
        return checked_pin(sampling)
    except ValueError as error:
        raise HttpError(400, f"`sampling`: {error}.", param="sampling") from None


def _metadata(metadata: Json | None) -> Json:
    size = len(dumps(metadata))
    if size > MOST_METADATA_BYTES:
        problem = f"has {size} bytes of JSON, and may have {MOST_METADATA_BYTES}"
        raise HttpError(400, f"`metadata` {problem}. Keep the rest elsewhere.", param="metadata")
    try:
        msgspec.msgpack.encode(metadata)
    except OverflowError:
        message = "`metadata` has a whole number beyond 64 bits. Send it as text."
        raise HttpError(400, message, param="metadata") from None
    return metadata or {}
