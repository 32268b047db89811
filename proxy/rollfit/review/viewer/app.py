"""The viewer's server: its routes, its headers and its templates."""

import asyncio
import json
import socket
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
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from rollfit.core.errors import ConfigError, HttpError, RollfitError
from rollfit.review.display.html import template_environment
from rollfit.review.reading.detokenizing import Detokenizers
from rollfit.review.reading.stores import Stores
from rollfit.review.viewer import (
    addresses,
    compare_page,
    pages,
    pictures,
    rollout_page,
    search_page,
    task_pages,
    visitors,
)
from rollfit.review.viewer.addresses import (
    CallsQuery,
    CompareQuery,
    ImageQuery,
    RolloutQuery,
    RunQuery,
    SearchQuery,
    StepQuery,
    TaskQuery,
    TasksQuery,
    UnfinishedQuery,
    parse_query,
)
from rollfit.review.viewer.cache import StepCache
from rollfit.review.viewer.pages import WebPage

_LOOPBACK = "127.0.0.1"
# A site may point its own name at loopback, but the browser then sends that name as the host.
# Any port is allowed, because `ssh -L` may forward from another.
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
# A browser shows an image alone in a page of its own making, which has inline styles.
_IMAGE_HEADERS = _HEADERS | {
    "content-security-policy": "default-src 'none'; img-src 'self'; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'"
}
_HERE = Path(__file__).parent
_STATIC_FILES = {
    "/style.css": (_HERE.parent / "display/style.css", "text/css"),
    "/viewer.js": (_HERE / "static/viewer.js", "text/javascript"),
    # A browser asks for this name on a page that names no icon, such as an image alone.
    "/favicon.ico": (_HERE / "static/icon.svg", "image/svg+xml"),
}


class _Site:
    def __init__(self, stores: Stores, detokenizers: Detokenizers) -> None:
        self.cache = StepCache(stores)
        self._detokenizers = detokenizers
        self._templates = _templates(stores)

    async def respond(self, request: Request) -> Response:
        if refusal := visitors.refusal(request):
            return PlainTextResponse(refusal, 403, _HEADERS)
        status = 200
        with self.cache.serving():
            try:
                self.cache.refresh()
                page = await self._page(request)
            except RollfitError as error:
                status = error.status if isinstance(error, HttpError) else 500
                page = WebPage("error.html", {"message": str(error)})
        if isinstance(page, bytes):
            return Response(page, headers=_IMAGE_HEADERS, media_type="image/png")
        if isinstance(page, str):
            return RedirectResponse(page, headers=_HEADERS)
        template = self._templates.get_template(page.template)
        html = template.render(
            page.values, losses=self._losses(), replaced=sorted(self.cache.stores.replaced)
        )
        return HTMLResponse(html, status, _HEADERS)

    def _losses(self) -> list[str]:
        stores = self.cache.stores
        losses = stores.losses()
        if any(browser.is_salvaged for browser in stores.browsers):
            losses.append("A damaged store's later records may show only once it is repaired.")
        return losses

    async def _page(self, request: Request) -> WebPage | bytes | str:
        """Or else a PNG, or the URL to go to instead."""
        cache, query = self.cache, request.query_params
        match request.url.path:
            case "/":
                return pages.run(cache, RunQuery(pages.latest_run(cache)))
            case "/run":
                return pages.run(cache, parse_query(query, RunQuery))
            case "/step":
                return pages.step(cache, parse_query(query, StepQuery))
            case "/unfinished":
                return pages.unfinished(cache, parse_query(query, UnfinishedQuery))
            case "/calls":
                return pages.calls(cache, parse_query(query, CallsQuery))
            case "/rollout":
                named = parse_query(query, RolloutQuery)
                return await rollout_page.rollout(cache, self._detokenizers, named)
            case "/call":
                named = parse_query(query, RolloutQuery)
                return await rollout_page.call(cache, self._detokenizers, named)
            case "/image":
                return await pictures.picture(cache.stores, parse_query(query, ImageQuery))
            case "/compare":
                pair = parse_query(query, CompareQuery)
                return await compare_page.compare(cache, self._detokenizers, pair)
            case "/search":
                terms = parse_query(query, SearchQuery)
                return search_page.search(cache, self._detokenizers, terms)
            case "/tasks":
                filters = parse_query(query, TasksQuery)
                return await task_pages.tasks(cache, self._detokenizers, filters)
            case "/task":
                task = parse_query(query, TaskQuery)
                return await task_pages.task(cache, self._detokenizers, task)
        raise HttpError(404, "There is no such page.")


def _templates(stores: Stores) -> jinja2.Environment:
    environment = template_environment("rollfit.review.viewer", "templates")
    environment.globals |= {
        "addresses": addresses,
        "verbatim": escape,  # for a hidden field, whose value is sent back and never shown
        "stores": [str(path) for path in stores.paths],
    }
    environment.filters["json"] = _json
    for name in environment.list_templates(["html"]):
        environment.get_template(name)  # now, and not while the first page waits
    return environment


def _json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value, enc_hook=list), ensure_ascii=False, indent=2)


def _static(file: Path, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = file.read_bytes()

    async def respond(_request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return respond


def create_app(stores: Stores, detokenizers: Detokenizers) -> Starlette:
    site = _Site(stores, detokenizers)

    @asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[None]:
        reading = asyncio.create_task(site.cache.keep_reading())
        yield
        reading.cancel()

    routes = [Route(path, _static(file, kind)) for path, (file, kind) in _STATIC_FILES.items()]
    return Starlette(
        routes=[*routes, Route("/{page:path}", site.respond)],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=_HOSTS, www_redirect=False)],
        lifespan=lifespan,
    )


def serve(stores: Stores, detokenizers: Detokenizers, port: int) -> None:
    app = create_app(stores, detokenizers)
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
