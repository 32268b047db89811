"""Requests to the gateways' control routes: the key, retries through a restart, and errors."""

import threading
import time
from typing import Any, TypeVar

import httpx
import msgspec

from rollfit.core import wire
from rollfit.core.errors import ConfigError, ConflictError
from rollfit.training.errors import GatewayError

T = TypeVar("T")

_RETRIED = {502, 503, 504}
_KEY_REMEDY = "Pass the gateway's --admin-key as admin_key, or set ROLLFIT_ADMIN_KEY."
_REMEDIES = {401: _KEY_REMEDY, 403: _KEY_REMEDY, 404: "Is this rollfit's address, and not vLLM's?"}


class Connection:
    """Safe to share among threads. Every control request can be repeated, so all are retried."""

    def __init__(self, admin_key: str | None, timeout: float, retry_seconds: float) -> None:
        # httpx would quote a malformed header, key and all, in its error.
        if admin_key and not (admin_key.isascii() and admin_key.strip().isprintable()):
            raise ConfigError("The admin key must be printable ASCII.")
        if not (timeout > 0 and retry_seconds >= 0):
            raise ConfigError("timeout must be above 0 seconds, and retry_seconds at least 0.")
        headers = {"content-type": "application/json"}
        if admin_key:
            headers["authorization"] = f"Bearer {admin_key.strip()}"
        # No proxy from the environment: one set for downloads would be sent the admin key.
        limits = httpx.Limits(max_connections=None)
        self._http = httpx.Client(headers=headers, limits=limits, trust_env=False)
        self._timeout, self._retry_seconds = timeout, retry_seconds
        self._closed = threading.Event()

    def request(
        self, method: str, url: str, reply: type[T], body: Any = None, *, wait: float = 0.0
    ) -> T:
        """`wait` is how long the gateway may hold the request on purpose."""
        response = self._send(method, url, body, self._timeout + wait)
        if response.status_code == 409:
            raise ConflictError(_message(response))
        if not response.is_success:
            remedy = _REMEDIES.get(response.status_code, "")
            problem = f"{url} answered {response.status_code}: {_message(response)} {remedy}"
            raise GatewayError(problem.strip())
        try:
            return msgspec.convert(wire.loads(response.content), reply)
        except (ValueError, msgspec.ValidationError) as error:
            raise GatewayError(f"{url} does not answer like rollfit: {error}.") from None

    def _send(self, method: str, url: str, body: Any, timeout: float) -> httpx.Response:
        content = None if body is None else wire.dumps(body)
        deadline, delay = None, 0.05
        while not self._closed.is_set():
            try:
                response = self._http.request(method, url, content=content, timeout=timeout)
                if response.status_code not in _RETRIED:
                    return response
                cause = f"{response.status_code}: {_message(response)}"
            except httpx.RequestError as error:
                cause = f"{type(error).__name__}: {error}"
            deadline = deadline or time.monotonic() + self._retry_seconds
            if (left := deadline - time.monotonic()) <= 0:
                raise GatewayError(
                    f"{url} did not answer within {self._retry_seconds:g} s of retries ({cause}). "
                    "Start that gateway again on its store, or raise retry_seconds."
                )
            self._closed.wait(min(delay, left))
            delay = min(delay * 2, 1.0)
        raise GatewayError("The client is closed. Make a new one.")

    def close(self) -> None:
        self._closed.set()
        self._http.close()


def _message(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.text[:200]
