"""The viewer's server: its routes, and what keeps other sites in the user's browser out."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import jinja2
import msgspec
import uvicorn
from markupsafe import escape
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from rollfit import __version__
from rollfit.core.errors import ConfigError, HttpError, RollfitError
from rollfit.review import templates, words
from rollfit.review.chart import reason_tone
from rollfit.review.decoding import Decoders
from rollfit.review.stores import Stores
from rollfit.viewer import links, pages, rollout_page, visitors
from rollfit.viewer.filters import Filters
from rollfit.viewer.library import Library
from rollfit.viewer.pages import CallsQuery, ListQuery, Page, RunQuery
from rollfit.viewer.query import parsed
from rollfit.viewer.rollout_page import RolloutQuery

_LOOPBACK = "127.0.0.1"
# A site that points its own name at loopback still sends that name. Any port will do, for `ssh -L`.
_HOSTS = [_LOOPBACK, "localhost"]
_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
_STATIC = {"viewer.css": "text/css", "viewer.js": "text/javascript", "icon.svg": "image/svg+xml"}


class _Site:
    def __init__(self, stores: Stores, decoders: Decoders) -> None:
        self.library = Library(stores)
        self._decoders = decoders
        self._templates = _templates(stores)

    async def respond(self, request: Request) -> Response:
        if _is_from_another_site(request):
            return PlainTextResponse("Other sites may only link to this page.", 403, _HEADERS)
        if _is_from_another_user(request):
            refusal = "This viewer is another user's. Connect as the user who has started it."
            return PlainTextResponse(refusal, 403, _HEADERS)
        status = 200
        with self.library.serving():
            try:
                self.library.refresh()
                page = await self._page(request)
            except RollfitError as error:
                status = error.status if isinstance(error, HttpError) else 500
                page = Page("error.html", {"message": str(error)})
        template = self._templates.get_template(page.template)
        return HTMLResponse(template.render(page.values, losses=self._losses()), status, _HEADERS)

    def _losses(self) -> list[str]:
        stores = self.library.stores
        if any(browser.is_salvaged for browser in stores.browsers):
            return [*stores.losses(), "A damaged store's later records show only after a restart."]
        return stores.losses()

    async def _page(self, request: Request) -> Page:
        library, query = self.library, request.query_params
        match request.url.path:
            case "/":
                return pages.overview(library, RunQuery(pages.latest_run(library)))
            case "/run":
                return pages.overview(library, parsed(query, RunQuery))
            case "/step":
                return pages.step(library, parsed(query, Filters))
            case "/unfinished":
                return pages.unfinished(library, parsed(query, ListQuery))
            case "/calls":
                return pages.calls(library, parsed(query, CallsQuery))
            case "/rollout":
                named = parsed(query, RolloutQuery)
                return await rollout_page.rollout(library, self._decoders, named)
            case "/call":
                return await rollout_page.call(library, self._decoders, parsed(query, RolloutQuery))
        raise HttpError(404, "There is no such page.")


def _is_from_another_user(request: Request) -> bool:
    _, own_port = request.scope["server"]  # the socket's, whatever the Host header says
    if request.client is None:  # it has left
        return True
    return visitors.is_another_user(request.client.port, own_port or 80)


def _is_from_another_site(request: Request) -> bool:
    """It could not read the answer, but could tell from its timing whether an id exists."""
    own_origin = f"http://{request.headers.get('host')}"
    if request.headers.get("origin", own_origin) != own_origin:
        return True
    is_own = request.headers.get("sec-fetch-site", "none") in ("same-origin", "none")
    return not is_own and request.headers.get("sec-fetch-dest") != "document"


def _templates(stores: Stores) -> jinja2.Environment:
    environment = templates.environment("rollfit.viewer", "templates")
    environment.globals |= {
        "words": words,
        "links": links,
        "verbatim": escape,  # for a hidden field, whose value is sent back and never shown
        "reason_tone": reason_tone,
        "stores": [str(path) for path in stores.paths],
        "version": __version__,
    }
    environment.filters |= {
        "commas": "{:,}".format,
        "json": _json,
        "time": lambda at: time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at)),
    }
    for name in environment.list_templates(["html"]):
        environment.get_template(name)  # now, and not while the first page waits
    return environment


def _json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), ensure_ascii=False, indent=2)


def _static(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (Path(__file__).parent / "static" / name).read_bytes()

    async def respond(_request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return respond


def create_app(stores: Stores, decoders: Decoders) -> Starlette:
    site = _Site(stores, decoders)

    @asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[None]:
        reading = asyncio.create_task(site.library.keep_reading())
        yield
        reading.cancel()

    routes = [Route(f"/{name}", _static(name, kind)) for name, kind in _STATIC.items()]
    return Starlette(
        routes=[*routes, Route("/{page:path}", site.respond)],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=_HOSTS, www_redirect=False)],
        lifespan=lifespan,
    )


def serve(stores: Stores, decoders: Decoders, port: int) -> None:
    app = create_app(stores, decoders)
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise ConfigError(
            f"cannot listen on port {port}: {cause}. Choose another --port."
        ) from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"The viewer is at http://{_LOOPBACK}:{listener.getsockname()[1]}/", flush=True)
        config = uvicorn.Config(
            app,
            ws="none",
            proxy_headers=False,  # or a header could change whose connection this seems to be
            server_header=False,
            access_log=False,
            log_level="warning",
        )
        uvicorn.Server(config).run([listener])
