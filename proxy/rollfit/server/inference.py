"""The routes for agents. They are plain ASGI, which costs less per call than FastAPI does."""

import random
import time

from pydantic import SecretStr
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rollfit.apis import APIS
from rollfit.apis.base import Api
from rollfit.apis.chat import CHAT
from rollfit.apis.messages import MESSAGES
from rollfit.core.errors import HttpError, StoreError
from rollfit.core.wire import dumps, whole_number
from rollfit.gateway.service import Gateway
from rollfit.gateway.stages import Arrival
from rollfit.server import access, paths
from rollfit.server.agent import AsgiAgent
from rollfit.server.intake import Admission, Intake
from rollfit.server.paths import Identified, Route, identify
from rollfit.upstream.answers import UpstreamError, without_keys

_NO_PAGES = (
    "rollfit does not serve web pages, and this request has a foreign Origin or Host. Send it "
    "with the gateway's --api-key, or to the base URL of an opened rollout."
)


class InferenceRoutes:
    """Sees each request first. It refuses web pages, serves agents, and gives the rest to `app`."""

    def __init__(self, app: ASGIApp, gateway: Gateway, admin_key: SecretStr | None) -> None:
        self._app = app
        self._gateway = gateway
        self._settings = gateway.settings
        self._on_loopback = self._settings.on_loopback
        self._admin_key = admin_key
        self._ids = random.Random()  # seeded by the system once, and not for each call
        self._intake = Intake(self._settings.max_body_bytes, self._settings.max_in_flight)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        route = paths.match(scope["raw_path"].partition(b"?")[0].decode("latin-1"))
        headers = {
            name.decode(): value.decode(errors="replace") for name, value in scope["headers"]
        }
        is_page = access.is_from_a_page(headers, on_loopback=self._on_loopback)
        if is_page and not await self._knows_a_secret(route, headers):
            refusal = _api(route).error(HttpError(403, _NO_PAGES, code="foreign_origin"))
            await Response(refusal, 403, media_type="application/json")(scope, receive, send)
            return
        if route is None:
            await self._app(scope, receive, send)
            return
        with (
            Admission(self._intake) as admission,
            AsgiAgent(scope, receive, send, headers, admission) as agent,
        ):
            try:
                access.check_agent(self._settings, headers)
                _check_method(route, scope["method"])
                await self._serve(route, headers, agent)
            except HttpError as error:
                await agent.reply(error.status, error.headers, _api(route).error(error))
            except StoreError as error:
                await agent.reply(503, {}, _api(route).error(HttpError(503, str(error))))

    async def _knows_a_secret(self, route: Route | None, headers: dict[str, str]) -> bool:
        """An agent that runs in a browser has a key, or the id of an opened rollout."""
        if access.has_any_key(headers, self._settings.api_key, self._admin_key):
            return True
        if route is None:
            return False
        try:
            rollout_id = identify(route, headers).identity.rollout_id
            return await self._gateway.episodes.opened(rollout_id) is not None
        except (HttpError, StoreError):
            return False

    async def _serve(self, route: Route, headers: dict[str, str], agent: AsgiAgent) -> None:
        """A call is recorded, and waits out a pause. A count or a relayed request does neither."""
        identified = identify(route, headers)
        arrival = self._arrival(route, headers, identified)
        if route.name in APIS:
            agent.rejection = identified.error
            await self._gateway.handle(arrival, agent)
            return
        if self._settings.require_open:
            await self._gateway.episodes.opened(arrival.identity.rollout_id)
        if route.name == paths.COUNT_TOKENS:
            count = await self._gateway.count(arrival, await agent.read())
            await agent.reply(200, {}, dumps({"input_tokens": count}))
        else:
            await self._relay(route, arrival.headers, agent)

    def _arrival(self, route: Route, headers: dict[str, str], identified: Identified) -> Arrival:
        return Arrival(
            id=f"{self._ids.getrandbits(128):032x}",
            started_at=time.time(),
            started=time.perf_counter(),
            api=_api(route),
            profile=self._gateway.profile(route.profile),
            identity=identified.identity,
            claims=identified.claims,
            base_path=route.upstream_base_path,
            headers=access.upstream_headers(self._settings, headers),
            declared_size=whole_number(headers.get("content-length")) or 0,
            retry_count=max(0, whole_number(headers.get("x-stainless-retry-count")) or 0),
        )

    async def _relay(self, route: Route, headers: dict[str, str], agent: AsgiAgent) -> None:
        """Pass a request for the list of models, or for a trainer's own route, on to upstream."""
        data = await agent.read()
        body = None if route.name == paths.MODELS else data
        path = f"{route.upstream_base_path}/{route.name}"
        try:
            answer = await self._gateway.upstream.fetch(path, body, headers, route.rollout_id)
        except UpstreamError as error:
            raise HttpError(502, str(error)) from None
        if answer.status < 400:
            await agent.reply(answer.status, {}, answer.data)
            return
        retry = {"retry-after": answer.retry_after} if answer.retry_after else {}
        await agent.reply(answer.status, retry, without_keys(answer.data, headers))


def _api(route: Route | None) -> Api:
    """The API in whose format this route gives its errors."""
    if route is None:
        return CHAT
    if route.name == paths.COUNT_TOKENS:
        return MESSAGES
    return APIS.get(route.name, CHAT)


def _check_method(route: Route, method: str) -> None:
    expected = "GET" if route.name == paths.MODELS else "POST"
    if method != expected:
        raise HttpError(405, f"This route takes {expected}.")
