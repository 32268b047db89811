"""Requests to the gateways' control routes: the key, retries through a restart, and errors."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec
import tenacity

from rollfit import __version__, versions
from rollfit.admin_key import find as find_admin_key
from rollfit.core import wire
from rollfit.core.errors import ConfigError, ConflictError, RollfitError
from rollfit.training import keys
from rollfit.training.errors import GatewayError

T = TypeVar("T")
AdminKey = str | Mapping[str, str] | None  # one for all gateways, or one by each one's URL

_RETRIED = {502, 503, 504}
_BACKOFF = tenacity.wait_exponential(multiplier=0.05, max=1.0)
_KEY_REMEDY = "Pass it as admin_key, or set ROLLFIT_ADMIN_KEY."
_REMEDIES = {401: _KEY_REMEDY, 403: _KEY_REMEDY}


class BadRequestError(GatewayError):
    """The gateway refused a value, and changed nothing."""


class _UnansweredError(Exception):
    """The gateway may be restarting, so the request is worth another try."""


class _RetryClock:
    """Counts the time for retries from the first failure.

    tenacity's own clock runs from the first try, but a request such as a pause may wait long before
    it fails.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None

    def has_run_out(self, _: tenacity.RetryCallState) -> bool:
        return self._left() <= 0

    def next_delay(self, state: tenacity.RetryCallState) -> float:
        return min(_BACKOFF(state), self._left())

    def _left(self) -> float:
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._seconds
        return self._deadline - now


class Connection:
    """Sends control requests. Each is safe to repeat, so all are retried. Thread-safe."""

    def __init__(
        self, admin_key: AdminKey = None, timeout: float = 60.0, retry_seconds: float = 120.0
    ) -> None:
        self._stated_key = None
        self._keys_by_url = {}
        self._refused: set[tuple[str, str | None]] = set()  # keys, by the gateway's address
        if isinstance(admin_key, Mapping):
            self._keys_by_url = {url: _checked(key) for url, key in admin_key.items()}
        elif admin_key:
            self._stated_key = _checked(admin_key)
        if not (timeout > 0 and retry_seconds >= 0):
            raise ConfigError("timeout must be above 0 seconds, and retry_seconds at least 0.")
        headers = {"content-type": "application/json", versions.HEADER: __version__}
        limits = httpx.Limits(max_connections=None)
        # No proxy from the environment: one set for downloads would be sent the admin key.
        self._http = httpx.Client(headers=headers, limits=limits, trust_env=False)
        self._timeout = timeout
        self._retry_seconds = retry_seconds
        self._closed = threading.Event()

    def request(
        self, method: str, url: str, shape: type[T], body: Any = None, *, wait: float = 0.0
    ) -> T:
        """`wait` is how long the gateway may hold the request on purpose."""
        content = None
        if body is not None:
            content = wire.dumps(body)
        response = self._try_until_answered(method, url, content, self._timeout + wait)
        if conflict := versions.conflict_in_reply(response.status_code, response.headers):
            raise GatewayError(f"{url}: {conflict}")
        if not response.is_success:
            raise _refusal(url, response)
        try:
            answer: T = msgspec.convert(_document(response), shape)
        except (ValueError, msgspec.MsgspecError) as error:
            raise GatewayError(f"{url} does not answer like rollfit: {error}.") from None
        return answer

    def key_for(self, url: str) -> str | None:
        """The stated key, else the first of the others that this gateway has not refused.

        They are looked up each time, since a gateway may start, and make its key, after its client.
        """
        if self._stated_key:
            return self._stated_key
        candidates = [
            keys.exported().get(keys.ADMIN),  # a plug-in may have hidden it
            find_admin_key(url),
            *(key for root, key in self._keys_by_url.items() if f"{url}/".startswith(f"{root}/")),
        ]
        known = [_checked(key) for key in candidates if key]
        untried = [key for key in known if (_address(url), key) not in self._refused]
        return next(iter(untried or known), None)

    def keys_for(self, urls: Sequence[str]) -> AdminKey:
        """What a copy of the client needs on another machine, which has no key files."""
        if self._stated_key:
            return self._stated_key
        return {url: key for url in urls if (key := self.key_for(url))} or None

    def copy(self) -> "Connection":
        """With the same keys and limits, and sockets of its own."""
        return Connection(self._stated_key or self._keys_by_url, self._timeout, self._retry_seconds)

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def _try_until_answered(
        self, method: str, url: str, content: bytes | None, timeout: float
    ) -> httpx.Response:
        clock = _RetryClock(self._retry_seconds)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_UnansweredError),
            wait=clock.next_delay,
            stop=clock.has_run_out,
            sleep=tenacity.sleep_using_event(self._closed),
            reraise=True,
        )
        try:
            return retrying(self._try_once, method, url, content, timeout)
        except _UnansweredError as cause:
            raise GatewayError(
                f"{url} did not answer within {self._retry_seconds:g} s of retries ({cause}). "
                "Start that gateway again on its store, or raise retry_seconds."
            ) from None

    def _try_once(
        self, method: str, url: str, content: bytes | None, timeout: float
    ) -> httpx.Response:
        if self._closed.is_set():
            raise GatewayError("The client is closed. Make a new one.")
        key = self.key_for(url)
        headers = {"authorization": f"Bearer {key}"} if key else {}
        try:
            response = self._http.request(
                method, url, content=content, headers=headers, timeout=timeout
            )
        except httpx.RequestError as error:
            raise _UnansweredError(f"{type(error).__name__}: {error}") from None
        if response.status_code in _RETRIED:
            raise _UnansweredError(f"{response.status_code}: {_message(response)}")
        if response.status_code == 401:
            self._refused.add((_address(url), key))
            if (_address(url), self.key_for(url)) not in self._refused:
                return self._try_once(method, url, content, timeout)
        return response


def _address(url: str) -> str:
    return urlsplit(url).netloc


def _checked(key: str) -> str:
    """httpx would quote a malformed header, key and all, in its error."""
    if not (key.isascii() and key.strip().isprintable()):
        raise ConfigError("The admin key must be printable ASCII.")
    return key.strip()


def _document(response: httpx.Response) -> Any:
    if response.headers.get("content-type") == "application/octet-stream":
        return response.content
    if response.headers.get("content-type") == "application/msgpack":
        return msgspec.msgpack.decode(response.content)
    return wire.loads(response.content)


def _refusal(url: str, response: httpx.Response) -> RollfitError:
    status = response.status_code
    message = _message(response)
    if status == 409:
        return ConflictError(message)
    problem = f"{url} answered {status}: {message} {_REMEDIES.get(status, '')}".strip()
    if status == 400:
        return BadRequestError(problem)
    return GatewayError(problem)


def _message(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.text[:200]


def on_all(urls: Sequence[str], job: Callable[[str], T]) -> list[T]:
    """Run `job` for all gateways at once, and return the results in their order.

    Every job runs to its end even if another fails, so that one lost gateway cannot leave the
    others paused.
    """
    if len(urls) == 1:
        return [job(urls[0])]
    pool = ThreadPoolExecutor(len(urls))
    futures = [pool.submit(job, url) for url in urls]
    pool.shutdown(wait=False)
    errors = [future.exception() for future in futures if future.exception()]
    if len(errors) > 1 and all(isinstance(error, GatewayError) for error in errors):
        raise GatewayError("\n".join(map(str, errors)))
    return [future.result() for future in futures]
