"""The FastAPI application: the routes for probes and Prometheus, and those of control/."""

import httpx
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rollfit.apis.chat import openai_error
from rollfit.core.errors import ConflictError, HttpError, RollfitError
from rollfit.gateway.service import Gateway
from rollfit.server import access
from rollfit.server.control import reading, rollouts, steering
from rollfit.server.control.bodies import json_reply
from rollfit.settings import Settings
from rollfit.telemetry.metrics import CONTENT_TYPE

_NO_ROUTE = (
    "rollfit has no such route. Agents use /v1/chat/completions, /v1/completions, /v1/responses, "
    "/v1/messages or /v1/models, also under /rollouts/{id}; check that the base URL ends in /v1."
)

_probes = APIRouter()  # these need no key


@_probes.get("/health")
async def health() -> Response:
    return json_reply({"status": "ok"})


@_probes.get("/ready")
async def ready(request: Request) -> Response:
    problem = request.app.state.gateway.not_ready()
    return json_reply({"ready": problem is None, "reason": problem}, 503 if problem else 200)


@_probes.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(request.app.state.gateway.scrape(), media_type=CONTENT_TYPE)


def create_app(settings: Settings, transport: httpx.AsyncBaseTransport | None = None) -> FastAPI:
    """Make the gateway too, as `state.gateway`. `transport` replaces the network to upstream.

    Opens the store. Raises ConfigError or StoreError.
    """
    gateway = Gateway(settings, transport)
    app = FastAPI(lifespan=lambda _: gateway.running(), openapi_url=None)
    app.state.gateway = gateway
    app.state.admin_key = access.settle_admin_key(settings)
    for router in (_probes, rollouts.router, reading.router, steering.router):
        app.include_router(router)
    for kind in (RollfitError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_reply)
    return app


async def _error_reply(_: Request, raised: Exception) -> Response:
    match raised:
        case HttpError():
            error = raised
        case ConflictError():
            error = HttpError(409, str(raised))
        case RequestValidationError():
            problem = raised.errors()[0]
            error = HttpError(400, f"{problem['loc'][-1]}: {problem['msg']}.")
        case HTTPException(status_code=404):
            error = HttpError(404, _NO_ROUTE)
        case HTTPException():
            error = HttpError(raised.status_code, f"{raised.detail}.")
        case _:
            error = HttpError(503, str(raised))
    return Response(openai_error(error), error.status, media_type="application/json")
