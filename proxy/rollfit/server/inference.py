"""The routes for agents, as plain ASGI: it costs the least per call, and shows a disconnect."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from rollfit.apis.base import Api
from rollfit.apis.chat import CHAT, COMPLETIONS
from rollfit.apis.messages import MESSAGES
from rollfit.apis.responses import RESPONSES
from rollfit.core.errors import HttpError
from rollfit.core.request import checked_id
from rollfit.core.wire import dumps, whole_number
from rollfit.gateway.draft import Draft
from rollfit.gateway.sender import without_keys
from rollfit.gateway.service import Gateway
from rollfit.server import access, paths
from rollfit.server.intake import Admission, Intake
from rollfit.upstream.client import ConnectionLostError

_CALLS: dict[str, Api] = {
    "chat/completions": CHAT,
    "completions": COMPLETIONS,
    "responses": RESPONSES,
    "messages": MESSAGES,
}
_COUNT = "messages/count_tokens"
_UPSTREAM_NAMES = {"chat": "chat/completions", "completions": "completions"}


class AsgiResponder:
    def __init__(self, send: Send) -> None:
        self._send = send

    async def reply(self, status: int, headers: dict[str, str], body: bytes) -> None:
        sized = {"content-type": "application/json", "content-length": str(len(body))}
        await self._start(status, headers | sized)
        await self.send(body, last=True)

    async def start_stream(self, headers: dict[str, str]) -> None:
        kind = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        await self._start(200, headers | kind)

    async def send(self, data: bytes, *, last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})


class InferenceRoutes:
    """Middleware: it answers the listed paths, and leaves every other to the application."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._gateway, self._settings = app, gateway, gateway.settings
        self._intake = Intake(self._settings.max_body_bytes, self._settings.max_in_flight)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = None
        if scope["type"] == "http":
            route = paths.match(scope["raw_path"].partition(b"?")[0].decode("latin-1"))
        if route is None:
            await self._app(scope, receive, send)
            return
        headers = {
            name.decode(): value.decode(errors="replace") for name, value in scope["headers"]
        }
        api = _CALLS.get(route.name, MESSAGES if route.name == _COUNT else CHAT)
        out = AsgiResponder(send)
        try:
            access.check_agent(self._settings, headers)
            if scope["method"] != (method := "GET" if route.name == "models" else "POST"):
                raise HttpError(405, f"This route takes {method}.")
            path = f"{route.prefix}/{_UPSTREAM_NAMES[api.endpoint]}"
            draft = Draft(api, path, access.upstream_headers(self._settings, headers))
            with Admission(self._intake) as admission:
                if route.name in _CALLS:
                    await self._call(route, draft, headers, admission, receive, out)
                else:
                    draft.data = await admission.read(receive, headers)
                    await _until_disconnect(self._no_call(route, draft, out), draft, receive)
        except HttpError as error:
            retry = {"retry-after": error.retry_after} if error.retry_after else {}
            await out.reply(error.status, retry, api.error(error))

    async def _call(
        self,
        route: paths.Route,
        draft: Draft,
        headers: dict[str, str],
        admission: Admission,
        receive: Receive,
        out: AsgiResponder,
    ) -> None:
        draft.profile = self._gateway.profile(route.profile)
        draft.size = whole_number(headers.get("content-length")) or 0
        try:
            _identify(draft, route, headers)
            draft.data = await admission.read(receive, headers)
        except HttpError as rejection:
            await self._gateway.handle(draft, out, rejection)
        else:
            await _until_disconnect(self._gateway.handle(draft, out, None), draft, receive)

    async def _no_call(self, route: paths.Route, draft: Draft, out: AsgiResponder) -> None:
        """Counting, the model list and Agent Lightning's events: no record, and no pause."""
        if route.name == _COUNT:
            await out.reply(200, {}, dumps({"input_tokens": await self._gateway.count(draft)}))
            return
        body = None if route.name == "models" else draft.data
        path = f"{route.prefix}/{route.name}"
        try:
            request = self._gateway.upstream.request(path, body, draft.headers, route.rollout_id)
            async with request as reply:
                data = await reply.read()
        except ConnectionLostError as error:
            raise HttpError(502, str(error)) from None
        kept = {name: reply.headers[name] for name in ["retry-after"] if name in reply.headers}
        failed = reply.status >= 400
        await out.reply(reply.status, kept, without_keys(data, draft.headers) if failed else data)


def _identify(draft: Draft, route: paths.Route, headers: dict[str, str]) -> None:
    """The path wins over a header."""
    draft.rollout_id = checked_id("rollout id", route.rollout_id or headers.get("x-rollout-id"))
    draft.attempt_id = checked_id("attempt id", route.attempt_id or headers.get("x-attempt-id"))
    mode = headers.get("x-rollout-mode", "").lower() or "train"
    if mode not in ("train", "val"):
        raise HttpError(400, "X-Rollout-Mode must be `train` or `val`.")
    draft.mode = "val" if "val" in (mode, route.mode) else "train"
    draft.retry_count = max(0, whole_number(headers.get("x-stainless-retry-count")) or 0)


async def _until_disconnect(job: Coroutine[Any, Any, None], draft: Draft, receive: Receive) -> None:
    """Run `job`, and cancel it if the client leaves, which closes its upstream connection."""
    task = asyncio.current_task()
    assert task is not None

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        draft.client_left = True
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        await job
    except asyncio.CancelledError:
        if not draft.client_left or task.uncancel():
            raise
    finally:
        watcher.cancel()
