"""The trainer's client for one gateway or many."""

import hashlib
import heapq
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlencode

from msgspec import Struct

from rollfit.core import address
from rollfit.core.errors import ConfigError
from rollfit.core.record import Call, Rollout
from rollfit.training.batch import Batch, build_batch
from rollfit.training.connection import Connection
from rollfit.training.errors import GatewayError
from rollfit.training.options import BatchOptions, finite

T = TypeVar("T")

_LONGEST_ID = 256


class _Page(Struct):
    next: int
    rollouts: list[Rollout] = []
    calls: list[Call] = []


class _Finished(Struct):
    calls: int


class _Paused(Struct):
    drained: bool


class Client:
    """Places, finishes and reads rollouts. Safe to share among threads, and to pickle.

    A gateway that does not answer is retried for `retry_seconds`. After that the call raises
    GatewayError: it never returns what only the others had.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        admin_key: str | None = None,
        timeout: float = 60.0,
        retry_seconds: float = 120.0,
    ) -> None:
        self.urls = tuple(roots(urls, "gateway"))
        self.admin_key = admin_key or os.environ.get("ROLLFIT_ADMIN_KEY")
        self._limits: dict[str, Any] = {"timeout": timeout, "retry_seconds": retry_seconds}
        self._connection = Connection(self.admin_key, timeout, retry_seconds)

    def gateway(self, rollout_id: str) -> str:
        """The gateway of a rollout: the same in every process that has these URLs, in any order."""
        name = _segment(rollout_id)
        return max(self.urls, key=lambda url: hashlib.sha256(f"{url} {name}".encode()).digest())

    def base_url(self, rollout_id: str, attempt_id: str | None = None) -> str:
        """The `base_url` for the OpenAI client of the agent that plays this rollout."""
        attempt = "" if attempt_id is None else f"/attempts/{_segment(attempt_id)}"
        return f"{self.gateway(rollout_id)}/rollouts/{_segment(rollout_id)}{attempt}/v1"

    def finish(
        self,
        rollout_id: str,
        reward: float | None,
        *,
        group_id: str | None = None,
        step: int | None = None,
        attempt_id: str | None = None,
    ) -> int:
        """Close a rollout and return its number of calls. None is the reward of an agent that died.

        A repeat is fine. Another reward, group or step raises ConflictError.
        """
        body = {
            "reward": None if reward is None else finite(reward, "A reward"),
            "group_id": None if group_id is None else str(group_id),
            "step": _whole(step),
            "attempt_id": None if attempt_id is None else str(attempt_id),
        }
        url = f"{self.gateway(rollout_id)}/rollfit/rollouts/{_segment(rollout_id)}/finish"
        return self._connection.request("POST", url, _Finished, body).calls

    def read(
        self, after: Mapping[str, int] | None = None, *, step: int | None = None
    ) -> tuple[list[Rollout], dict[str, int]]:
        """The rollouts finished since the cursor `after`, oldest first, and the next cursor."""
        cursor, query = dict(after or {}), {} if step is None else {"step": _whole(step)}
        if unknown := cursor.keys() - set(self.urls):
            raise ConfigError(f"The cursor is of other gateways: {sorted(unknown)}. Start without.")

        def read_one(url: str) -> list[Rollout]:
            pages = list(self._pages(url, "rollouts", cursor.get(url, 0), query))
            cursor[url] = pages[-1].next if pages else cursor.get(url, 0)
            return [rollout for page in pages for rollout in page.rollouts]

        lists = self._on_all(read_one)
        return list(heapq.merge(*lists, key=lambda rollout: rollout.finished_at)), cursor

    def rollouts(self, step: int | None = None, *, expected: int = 0) -> list[Rollout]:
        """The finished rollouts of `step`, or all of them. Fewer than `expected` is an error."""
        found, _ = self.read(step=step)
        if len(found) < expected:
            raise GatewayError(
                f"The gateways hold {len(found)} of the {expected} rollouts expected. Finish every "
                "rollout under this step, and keep each gateway's store across restarts."
            )
        return found

    def calls(self, rollout_id: str) -> list[Call]:
        """Every call of a rollout, finished or not, from whichever gateways took them."""
        query = {"rollout_id": rollout_id}
        lists = self._on_all(
            lambda url: [
                call for page in self._pages(url, "calls", 0, query) for call in page.calls
            ]
        )
        return list(heapq.merge(*lists, key=lambda call: call.timing.started_at))

    def batch(self, step: int | None, options: BatchOptions, *, expected: int = 0) -> Batch:
        """One batch from all gateways. The drop rate and the timings are those of their sum."""
        return build_batch(self.rollouts(step, expected=expected), options)

    def pause(self, timeout: float = 60.0) -> bool:
        """Hold new calls everywhere. True if those in flight ended within `timeout` seconds."""
        body = {"timeout": finite(timeout, "timeout")}
        return all(each.drained for each in self._tell_all("POST", "pause", _Paused, body, timeout))

    def resume(self, weight_version: str | int | None = None) -> None:
        """Let calls go on everywhere. Their records name `weight_version`."""
        version = weight_version if isinstance(weight_version, str) else _whole(weight_version)
        self._tell_all("POST", "resume", dict, {"weight_version": version})

    def set_upstreams(self, upstreams: str | Sequence[str]) -> None:
        """Replace the vLLM servers behind every gateway."""
        self._tell_all("PUT", "upstreams", dict, {"upstreams": roots(upstreams, "upstream")})

    def status(self) -> dict[str, dict[str, Any]]:
        """Each gateway's `/rollfit/status`, by its URL."""
        return dict(zip(self.urls, self._tell_all("GET", "status", dict), strict=True))

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Client, admin_key=self.admin_key, **self._limits), (self.urls,)

    def _pages(self, url: str, route: str, after: int, query: Mapping[str, Any]) -> Iterator[_Page]:
        while True:
            search = urlencode({"after": after, **query}, errors="replace")
            page = self._connection.request("GET", f"{url}/rollfit/{route}?{search}", _Page)
            if not page.rollouts and not page.calls:
                return
            yield page
            after = page.next

    def _tell_all(
        self, method: str, route: str, reply: type[T], body: Any = None, wait: float = 0.0
    ) -> list[T]:
        request = self._connection.request
        return self._on_all(
            lambda url: request(method, f"{url}/rollfit/{route}", reply, body, wait=wait)
        )

    def _on_all(self, job: Callable[[str], T]) -> list[T]:
        """All at once, and to the end: one lost gateway must not leave the others paused."""
        if len(self.urls) == 1:
            return [job(self.urls[0])]
        pool = ThreadPoolExecutor(len(self.urls))
        futures = [pool.submit(job, url) for url in self.urls]
        pool.shutdown(wait=False)
        errors = [error for future in futures if (error := future.exception())]
        if len(errors) > 1 and all(isinstance(error, GatewayError) for error in errors):
            raise GatewayError("\n".join(map(str, errors)))
        return [future.result() for future in futures]


def roots(urls: str | Sequence[str], kind: str) -> list[str]:
    """One URL or several, each once, as its server's root."""
    try:
        found = [address.base_url(str(url)) for url in ([urls] if isinstance(urls, str) else urls)]
    except ValueError as error:
        raise ConfigError(f"The address of each {kind} {error}.") from None
    if not found:
        raise ConfigError(f"Give the URL of at least one {kind}.")
    return list(dict.fromkeys(found))


def _segment(name: str) -> str:
    """An id as one segment of a path."""
    text = str(name)
    if name is None or not 0 < len(text) <= _LONGEST_ID:
        raise ConfigError(f"An id needs 1 to {_LONGEST_ID} characters, unlike {name!r:.40}.")
    # HTTP clients resolve "." and ".." as they would in a file's path.
    return "%2E" * len(text) if text in (".", "..") else quote(text, safe="", errors="replace")


def _whole(number: int | None) -> int | None:
    """numpy's and torch's integers become plain ones."""
    try:
        return None if number is None else operator.index(number)
    except TypeError:
        raise ConfigError(f"A step or a version must be a whole number, not {number!r}.") from None
