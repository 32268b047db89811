"""Wire the routes to a gateway."""

import httpx
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rollfit.apis.chat import openai_error
from rollfit.core.errors import ConflictError, HttpError, RollfitError
from rollfit.gateway.service import Gateway
from rollfit.server import access, control, lifecycle, ops, reading
from rollfit.server.inference import InferenceRoutes
from rollfit.settings import Settings

_NO_ROUTE = (
    "rollfit has no such route. Agents use /v1/chat/completions, /v1/completions, /v1/responses, "
    "/v1/messages or /v1/models, also under /rollouts/{id}; check that the base URL ends in /v1."
)


def create_app(settings: Settings, transport: httpx.AsyncBaseTransport | None = None) -> FastAPI:
    """The application to serve on `settings.port`. `transport` replaces the network.

    Opens the store. Raises ConfigError or StoreError.
    """
    gateway = Gateway(settings, transport)
    app = FastAPI(lifespan=lambda _: gateway.running(), openapi_url=None)
    app.state.gateway = gateway
    app.state.admin_key = access.settle_admin_key(settings)
    for routes in (ops, lifecycle, reading, control):
        app.include_router(routes.router)
    app.add_middleware(InferenceRoutes, gateway=gateway, admin_key=app.state.admin_key)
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
