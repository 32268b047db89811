"""The open routes, for probes and Prometheus."""

from fastapi import APIRouter, Request, Response

from rollfit.server.admin import json_reply
from rollfit.telemetry.metrics import CONTENT_TYPE

router = APIRouter()


@router.get("/health")
async def health() -> Response:
    return json_reply({"status": "ok"})


@router.get("/ready")
async def ready(request: Request) -> Response:
    problem = request.app.state.gateway.not_ready()
    return json_reply({"ready": problem is None, "reason": problem}, 503 if problem else 200)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(request.app.state.gateway.scrape(), media_type=CONTENT_TYPE)
