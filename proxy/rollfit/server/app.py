"""The FastAPI application: the routes for probes and Prometheus, and those of control/."""

import httpx
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollfit import __version__, versions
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
    app.add_middleware(_VersionCheck)
    for kind in (RollfitError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_reply)
    return app


class _VersionCheck:
    """Refuses a client of another release, and names this one in each reply of a control route."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/rollfit/"):
            await self._app(scope, receive, send)
            return

        async def send_with_version(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[versions.HEADER] = __version__
            await send(message)

        respond = self._app
        client = _version_of_client(scope["method"], Headers(scope=scope))
        if client and (conflict := versions.conflict(client=client)):
            refusal = openai_error(HttpError(412, conflict))
            respond = Response(refusal, 412, media_type="application/json")
        await respond(scope, receive, send_with_version)


def _version_of_client(method: str, headers: Headers) -> str | None:
    """None for a program that is not rollfit's client, such as curl."""
    if version := headers.get(versions.HEADER):
        return version
    # Clients before 0.3 name no version. Their sign is a content type on a request with no body, so
    # they are refused as soon as they read, and can make no batch.
    is_httpx = headers.get("user-agent", "").startswith("python-httpx/")
    has_no_body = method == "GET" and "content-length" not in headers
    if is_httpx and has_no_body and "content-type" in headers:
        return "0.2 or older"
    return None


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
