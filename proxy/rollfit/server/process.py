"""Run the application as one process: its socket, its limits, and a drain on SIGTERM."""

import asyncio
import gc
import resource
import signal
import socket
from contextlib import suppress

import httpx
import uvicorn

from rollfit import __version__
from rollfit.core.errors import ConfigError
from rollfit.gateway.service import Gateway
from rollfit.server import stalls
from rollfit.server.app import create_app
from rollfit.server.inference import InferenceRoutes
from rollfit.settings import Settings
from rollfit.telemetry.log import logger

_BACKLOG = 8192
# Longer than any client's idle limit, so that it is never we who close a connection in reuse.
_KEEP_ALIVE_SECONDS = 620


class Server(uvicorn.Server):
    """A gateway and its routes, on a socket that is already bound to `settings.port`."""

    def __init__(
        self, settings: Settings, transport: httpx.AsyncBaseTransport | None = None
    ) -> None:
        """`transport` replaces the network to upstream. Raises ConfigError or StoreError."""
        app = create_app(settings, transport)
        self.gateway: Gateway = app.state.gateway
        config = uvicorn.Config(
            # It stands in front of FastAPI, so that calls pass none of FastAPI's middleware.
            InferenceRoutes(app, self.gateway, app.state.admin_key),
            loop="asyncio",  # a saturated uvloop is slow to accept connections
            http=stalls.WatchedConnection,
            ws="none",
            lifespan="on",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.drain_timeout,  # type: ignore[arg-type]
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="warning",
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        timeout = self.gateway.settings.stall_timeout
        watching = asyncio.create_task(stalls.watch(self.server_state.connections, timeout))
        try:
            await super().serve(sockets)
        finally:
            watching.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down, once %d calls have ended.", self.gateway.in_flight)
        self.gateway.gates.close()
        await super().shutdown(sockets)


def serve(settings: Settings) -> None:
    """Run a server as this whole process. Raises ConfigError or StoreError before it serves."""
    with listen(settings) as listener:
        settings = settings.model_copy(update={"port": listener.getsockname()[1]})  # for --port 0
        server = Server(settings)
        _raise_file_limit(settings.max_in_flight)
        # Calls allocate many small objects and leave few cycles; the default of 700 would have
        # the collector walk every history in flight over and over.
        gc.set_threshold(50_000, 20, 20)
        _announce(settings)
        # After the drain, uvicorn raises the signal again for the handler that it found. With this
        # one, a drained server exits with 0 and not by the signal.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        server.run([listener])


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # asyncio turns off Nagle's algorithm only on sockets that name their protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise ConfigError(
            f"cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None
    return listener


def _raise_file_limit(max_in_flight: int) -> None:
    """Each call holds two sockets, and a soft limit of 1,024 is common."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, 8 * max_in_flight) if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    if 0 <= soft < 2 * max_in_flight:
        logger.warning(
            "The open-file limit of %d allows about %d calls at once. Raise it with `ulimit -n`.",
            *(soft, soft // 2),
        )


def _announce(settings: Settings) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    logger.info(
        "rollfit %s on http://%s:%d/v1, in front of %s, recording to %s.",
        *(__version__, host, settings.port, ", ".join(settings.upstream), settings.store),
    )
    logger.info(
        "Budget: window %s, prompt cap %s, response cap %s, observation cap %s. "
        "Truncation: %s. Trainer profile: %s.",
        settings.max_model_len or "from the server",
        settings.max_prompt_tokens or "none",
        settings.max_response_tokens or "none",
        settings.max_observation_tokens or "none",
        settings.truncate or "by the trainer profile",
        settings.trainer,
    )
