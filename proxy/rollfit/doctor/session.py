"""The doctor's requests to rollfit. Whatever goes wrong in one becomes a failed check."""

import uuid
from typing import Any, TypeVar

import httpx
import msgspec

from rollfit.core.record import Call
from rollfit.core.wire import Json
from rollfit.doctor.finding import FailedCheckError

T = TypeVar("T")


class UpstreamStatus(msgspec.Struct):
    url: str
    up: bool


class ModelStatus(msgspec.Struct):
    name: str
    window: int | None
    server_version: str | None


class Status(msgspec.Struct):
    version: str
    paused: bool
    breaker_open: bool
    trainer: str
    max_prompt_tokens: int | None
    max_response_tokens: int | None
    on_overflow: str
    upstreams: list[UpstreamStatus]
    models: list[ModelStatus]


class _CallsPage(msgspec.Struct):
    calls: list[Call]


class Session:
    def __init__(self, http: httpx.Client, admin_key: str | None, api_key: str | None) -> None:
        self._http = http
        self._admin = _bearer(admin_key)
        self._agent = _bearer(api_key)

    def status(self) -> Status:
        return self._read(Status, "/rollfit/status")

    def chat(self, body: Json) -> Call:
        """Make a call and give its record. It is marked `val`, so nothing trains on it."""
        rollout_id = f"rollfit-doctor-{uuid.uuid4().hex[:12]}"
        headers = {**self._agent, "X-Rollout-Mode": "val", "X-Rollout-Id": rollout_id}
        reply = self._send("POST", "/v1/chat/completions", json=body, headers=headers)
        if reply.status_code in (401, 403):
            raise FailedCheckError(
                f"The call was refused with status {reply.status_code}.",
                "Pass --api-key the key that agents use. If vLLM has a key of its own, "
                "give it to `rollfit serve --upstream-key`.",
            )
        # Without `values=all`, an older reason would stand in for one that has its own remedy.
        page = self._read(_CallsPage, "/rollfit/calls", rollout_id=rollout_id, values="all")
        if not page.calls:
            raise FailedCheckError(
                f"The call got status {reply.status_code} and left no record.",
                "Check the store's disk and rollfit's log. --url must name one gateway, "
                "not a load balancer.",
            )
        return page.calls[-1]

    def _read(self, shape: type[T], path: str, **query: str) -> T:
        reply = self._send("GET", path, params=query, headers=self._admin)
        if reply.status_code in (401, 403):
            raise FailedCheckError(
                f"{path} was refused with status {reply.status_code}.",
                "Pass --admin-key. The gateway must have the same key in ROLLFIT_ADMIN_KEY.",
            )
        try:
            return msgspec.json.decode(reply.content, type=shape)
        except msgspec.DecodeError:
            raise FailedCheckError(
                f"{path} did not answer as rollfit does (status {reply.status_code}).",
                "Point --url at rollfit, not at vLLM. If it does, read rollfit's log.",
            ) from None

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            return self._http.request(method, path, **options)
        except httpx.ReadTimeout:
            raise FailedCheckError(
                f"{path} did not answer within {self._http.timeout.read:g} s.",
                "See whether vLLM is paused, asleep or busy, or raise --timeout.",
            ) from None
        except httpx.HTTPError as error:
            raise FailedCheckError(
                f"No answer from rollfit ({type(error).__name__}).",
                "Start `rollfit serve`, or point --url at it.",
            ) from None


def _bearer(key: str | None) -> dict[str, str]:
    if not key:
        return {}
    return {"Authorization": f"Bearer {key}"}
