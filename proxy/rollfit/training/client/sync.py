"""The blocking client. AsyncClient runs these same methods on threads."""

import hashlib
import heapq
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar
from urllib.parse import urlencode

from msgspec import Struct

from rollfit.core.errors import ConfigError
from rollfit.core.record import Call, Rollout
from rollfit.training.client.addresses import roots, segment
from rollfit.training.client.connection import Connection
from rollfit.training.errors import GatewayError
from rollfit.training.layouts.padded import Batch, build_batch
from rollfit.training.options import BatchOptions, finite

T = TypeVar("T")


class _RecordPage(Struct):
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
        name = segment(rollout_id)

        # Rendezvous hashing: a gateway that leaves the list moves no other gateway's rollouts.
        def weight(url: str) -> bytes:
            return hashlib.sha256(f"{url} {name}".encode()).digest()

        return max(self.urls, key=weight)

    def base_url(self, rollout_id: str, attempt_id: str | None = None) -> str:
        """The `base_url` for the OpenAI client of the agent that plays this rollout."""
        url = f"{self.gateway(rollout_id)}/rollouts/{segment(rollout_id)}"
        if attempt_id is not None:
            url += f"/attempts/{segment(attempt_id)}"
        return f"{url}/v1"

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
        if reward is not None:
            reward = finite(reward, "A reward")
        body = {
            "reward": reward,
            "group_id": _text(group_id),
            "step": _whole(step),
            "attempt_id": _text(attempt_id),
        }
        url = f"{self.gateway(rollout_id)}/rollfit/rollouts/{segment(rollout_id)}/finish"
        return self._connection.request("POST", url, _Finished, body).calls

    def read(
        self, after: Mapping[str, int] | None = None, *, step: int | None = None
    ) -> tuple[list[Rollout], dict[str, int]]:
        """The rollouts finished since the cursor `after`, oldest first, and the next cursor."""
        query = {}
        if step is not None:
            query["step"] = _whole(step)
        cursor = dict(after or {})
        if unknown := cursor.keys() - set(self.urls):
            raise ConfigError(f"The cursor is of other gateways: {sorted(unknown)}. Start without.")

        def read_one(url: str) -> list[Rollout]:
            found = []
            cursor.setdefault(url, 0)
            for page in self._pages(url, "rollouts", cursor[url], query):
                found += page.rollouts
                cursor[url] = page.next
            return found

        by_gateway = self._on_all(read_one)
        oldest_first = heapq.merge(*by_gateway, key=operator.attrgetter("finished_at"))
        return list(oldest_first), cursor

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

        def read_one(url: str) -> list[Call]:
            pages = self._pages(url, "calls", 0, {"rollout_id": rollout_id})
            return [call for page in pages for call in page.calls]

        by_gateway = self._on_all(read_one)
        oldest_first = heapq.merge(*by_gateway, key=operator.attrgetter("timing.started_at"))
        return list(oldest_first)

    def batch(self, step: int | None, options: BatchOptions, *, expected: int = 0) -> Batch:
        """One batch from all gateways. The drop rate and the timings are those of their sum."""
        return build_batch(self.rollouts(step, expected=expected), options)

    def pause(self, timeout: float = 60.0) -> bool:
        """Hold new calls everywhere. True if those in flight ended within `timeout` seconds."""
        body = {"timeout": finite(timeout, "timeout")}
        answers = self._ask_all("POST", "pause", _Paused, body, wait=timeout)
        return all(answer.drained for answer in answers)

    def resume(self, weight_version: str | int | None = None) -> None:
        """Let calls go on everywhere. Their records name `weight_version`."""
        if not isinstance(weight_version, str):
            weight_version = _whole(weight_version)
        self._ask_all("POST", "resume", dict, {"weight_version": weight_version})

    def set_upstreams(self, upstreams: str | Sequence[str]) -> None:
        """Replace the vLLM servers behind every gateway."""
        self._ask_all("PUT", "upstreams", dict, {"upstreams": roots(upstreams, "upstream")})

    def status(self) -> dict[str, dict[str, Any]]:
        """Each gateway's `/rollfit/status`, by its URL."""
        answers = self._ask_all("GET", "status", dict)
        return dict(zip(self.urls, answers, strict=True))

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = partial(Client, admin_key=self.admin_key, **self._limits)
        return rebuild, (self.urls,)

    def _pages(
        self, url: str, route: str, after: int, query: Mapping[str, Any]
    ) -> Iterator[_RecordPage]:
        while True:
            # Unless asked for all values, a gateway gives only those that older clients accept.
            search = urlencode({"after": after, "values": "all", **query}, errors="replace")
            page = self._connection.request("GET", f"{url}/rollfit/{route}?{search}", _RecordPage)
            if not page.rollouts and not page.calls:
                return
            yield page
            after = page.next

    def _ask_all(
        self, method: str, route: str, shape: type[T], body: Any = None, *, wait: float = 0.0
    ) -> list[T]:
        def ask_one(url: str) -> T:
            target = f"{url}/rollfit/{route}"
            return self._connection.request(method, target, shape, body, wait=wait)

        return self._on_all(ask_one)

    def _on_all(self, job: Callable[[str], T]) -> list[T]:
        """All at once, and to the end: one lost gateway must not leave the others paused."""
        if len(self.urls) == 1:
            return [job(self.urls[0])]
        pool = ThreadPoolExecutor(len(self.urls))
        futures = [pool.submit(job, url) for url in self.urls]
        pool.shutdown(wait=False)
        errors = [future.exception() for future in futures if future.exception()]
        if len(errors) > 1 and all(isinstance(error, GatewayError) for error in errors):
            raise GatewayError("\n".join(map(str, errors)))
        return [future.result() for future in futures]


def _text(name: object) -> str | None:
    if name is None:
        return None
    return str(name)


def _whole(number: int | None) -> int | None:
    """numpy's and torch's integers become plain ones."""
    if number is None:
        return None
    try:
        return operator.index(number)
    except TypeError:
        raise ConfigError(f"A step or a version must be a whole number, not {number!r}.") from None
