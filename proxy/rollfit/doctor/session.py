"""The doctor's requests to the gateway. Whatever goes wrong in one becomes a failed check."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple, TypeVar

import httpx
import msgspec

from rollfit import __version__, engines, versions
from rollfit.core.errors import RollfitError
from rollfit.core.record import Call
from rollfit.core.wire import Json
from rollfit.engines.base import Wording

T = TypeVar("T")
_RUN = "rollfit-doctor"
_POLL_SECONDS = 0.25


class Finding(NamedTuple):
    level: Literal["ok", "warn", "FAIL"]
    message: str
    remedy: str | None = None


class FailedCheckError(RollfitError):
    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(f"{message} {remedy}")
        self.finding = Finding("FAIL", message, remedy)


class UpstreamStatus(msgspec.Struct):
    url: str
    up: bool
    failing: bool = False
    middleware: bool = False


class Shortcoming(msgspec.Struct):
    message: str
    remedy: str


class ModelStatus(msgspec.Struct):
    name: str
    window: int | None
    server_version: str | None
    engine: str = "vllm"
    shortcomings: list[Shortcoming] = []
    token_in_obstacle: str | None = None
    counted_by: str | None = None
    is_loading: bool = False  # its tokenizer

    @property
    def wording(self) -> Wording:
        return engines.named(self.engine).wording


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
    require_open: bool = False
    token_in: bool | None = None  # None: for opened rollouts only
    sampling: Json | None = None  # the pin

    def model(self, name: str) -> ModelStatus | None:
        return next((model for model in self.models if model.name == name), None)


class _CallsPage(msgspec.Struct):
    calls: list[Call]


class _Listed(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None  # of an adapter


class _Listing(msgspec.Struct):
    data: list[_Listed]


class _Receipt(msgspec.Struct):
    rollout_id: str


class Session:
    def __init__(self, http: httpx.Client, admin_key: str | None, api_key: str | None) -> None:
        self._http = http
        self._admin = _bearer(admin_key) | {versions.HEADER: __version__}
        self._agent = _bearer(api_key)
        self._must_open = False

    def status(self) -> Status:
        status = self._ask(Status, "GET", "/rollfit/status")
        self._must_open = status.require_open
        return status

    def wait_for_tokenizer(self, name: str) -> ModelStatus | None:
        """The model's status once its tokenizer has loaded, or the timeout has run out."""
        deadline = time.monotonic() + (self._http.timeout.read or 0)
        while True:
            model = self.status().model(name)
            if model is None or not model.is_loading or time.monotonic() > deadline:
                return model
            time.sleep(_POLL_SECONDS)

    def chat(self, body: Json) -> Call:
        """Make a call and give its record. It is marked `val`, so nothing trains on it."""
        with self.rollout() as rollout_id:
            return self.chat_in(rollout_id, body)

    def chat_in(self, rollout_id: str, body: Json) -> Call:
        headers = self._as_agent(rollout_id)
        reply = self._send("POST", "/v1/chat/completions", json=body, headers=headers)
        if reply.status_code in (401, 403):
            raise FailedCheckError(
                f"The call was refused with status {reply.status_code}.",
                "Pass --api-key the key that agents use. If the server has a key of its own, "
                "give it to `rollfit serve --upstream-key`.",
            )
        page = self._ask(_CallsPage, "GET", "/rollfit/calls", params={"rollout_id": rollout_id})
        if not page.calls:
            raise FailedCheckError(
                f"The call got status {reply.status_code} and left no record.",
                "Check the store's disk and rollfit's log. --url must name one gateway, "
                "not a load balancer.",
            )
        return page.calls[-1]

    def base_model(self, name: str) -> str:
        """The folder or the Hub's name that upstream loaded. If it does not say, `name` itself."""
        try:
            with self.rollout() as rollout_id:
                reply = self._send("GET", "/v1/models", headers=self._as_agent(rollout_id))
            listing = msgspec.json.decode(reply.content, type=_Listing)
        except (FailedCheckError, msgspec.DecodeError):
            return name
        parents = {model.id: model.parent for model in listing.data}
        roots = {model.id: model.root for model in listing.data}
        return roots.get(parents.get(name) or name) or name

    def _as_agent(self, rollout_id: str) -> dict[str, str]:
        return {**self._agent, "X-Rollout-Mode": "val", "X-Rollout-Id": rollout_id}

    @contextmanager
    def rollout(self, *, opened: bool = False) -> Iterator[str]:
        """A new rollout id. If it is opened, it gets a run that no trainer reads."""
        rollout_id = f"{_RUN}-{uuid.uuid4().hex[:12]}"
        if not (opened or self._must_open):
            yield rollout_id
            return
        opening = {"rollout_id": rollout_id, "run": _RUN, "mode": "val"}
        self._ask(_Receipt, "POST", "/rollfit/rollouts", json=opening)
        try:
            yield rollout_id
        finally:
            with suppress(FailedCheckError):  # it would hide what became of the call
                self._ask(_Receipt, "POST", f"/rollfit/rollouts/{rollout_id}/finish", json={})

    def _ask(self, shape: type[T], method: str, path: str, **options: Any) -> T:
        reply = self._send(method, path, headers=self._admin, **options)
        if conflict := versions.conflict_in_reply(reply.status_code, reply.headers):
            raise FailedCheckError(conflict, "Point --url at a gateway of this release.")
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
                "Read rollfit's log, and that of any proxy in front of it.",
            ) from None

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            return self._http.request(method, path, **options)
        except httpx.ReadTimeout:
            raise FailedCheckError(
                f"{path} did not answer within {self._http.timeout.read:g} s.",
                "See whether the server is paused, asleep or busy, or raise --timeout.",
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
