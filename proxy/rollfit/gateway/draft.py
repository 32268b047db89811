"""A call while it runs, and the record that it becomes."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Literal, Protocol

from rollfit.apis.base import Api
from rollfit.core import refusal
from rollfit.core.capture import Capture
from rollfit.core.errors import HttpError, RollfitError
from rollfit.core.record import Call, DropReason, Mode, Note, Profile, Timing
from rollfit.core.request import flag, prompt_count
from rollfit.core.wire import Json, valid_text
from rollfit.fitting.budget import UNBOUNDED, Budget
from rollfit.fitting.exchanges import chars_by_source
from rollfit.fitting.fit import Fit


class Responder(Protocol):
    """The agent's side of a call."""

    async def reply(self, status: int, headers: dict[str, str], body: bytes) -> None: ...

    async def start_stream(self, headers: dict[str, str]) -> None: ...

    async def send(self, data: bytes, *, last: bool = False) -> None: ...


class DropError(RollfitError):
    """The call ends with no sample. `refused` marks a 400 that a placeholder may stand in for."""

    def __init__(self, reason: DropReason, error: HttpError, *, refused: bool = False) -> None:
        super().__init__(error.message)
        self.reason, self.error, self.refused = reason, error, refused


@dataclass(slots=True, eq=False)
class Draft:
    api: Api
    path: str  # upstream's
    headers: dict[str, str]  # for upstream
    profile: Profile = "generic"
    rollout_id: str | None = None
    attempt_id: str | None = None
    mode: Mode = "train"
    data: bytes = b""  # until it is parsed
    size: int = 0  # of the body, or as declared if it was refused unread

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started_at: float = field(default_factory=time.time)
    started: float = field(default_factory=time.perf_counter)
    request: Json = field(default_factory=dict)  # as asked
    body: Json = field(default_factory=dict)  # the same, in upstream's shape
    checksum: int = 0
    non_finite: bool = False  # the body may hold NaN or Infinity, which vLLM accepts
    retry_count: int = 0
    retry_of: str | None = None
    model_label: str = "unknown"
    budget: Budget | None = None
    fit: Fit | None = None
    counted_by: Literal["local", "server"] | None = None
    sent: bool = False
    upstream: str | None = None
    weight_version: str | int | None = None
    capture: Capture | None = None
    notes: set[Note] = field(default_factory=set)
    upstream_seconds: float = 0.0
    paused_seconds: float = 0.0
    first_token: float | None = None
    streaming: bool = False  # the status and headers have gone out
    client_left: bool = False
    call: Call | None = None  # once recorded

    @property
    def rollout(self) -> tuple[str, str | None]:
        """A call with no rollout id is its own rollout."""
        return self.rollout_id or self.id, self.attempt_id

    @property
    def digest_unread(self) -> int:
        """The digest that this body got if it was once refused before it was read."""
        return (self.size & 0x7FFFFFFF) << 32

    @property
    def digest(self) -> int:
        return self.digest_unread | self.checksum

    @property
    def model(self) -> str | None:
        name = self.request.get("model")
        return valid_text(name[:256]) if isinstance(name, str) and name else None

    @property
    def original_tokens(self) -> int | None:
        total = sum(self.fit.original) if self.fit else 0
        return total if 0 < total < UNBOUNDED else None

    @property
    def forwarded(self) -> list[int]:
        """Each forwarded prompt's length: the server's own figure once it has given one."""
        counted = self.fit.forwarded if self.fit and self.sent else []
        stated = self.capture.usage.prompt_tokens if self.capture and self.sent else None
        single = prompt_count(self.body, self.api.endpoint) == 1
        return [stated] if stated and single else counted

    def reply_headers(self, drop: DropError | None = None) -> dict[str, str]:
        outcome = "dropped" if drop or not self.fit else self.fit.outcome
        headers = {"x-request-id": self.id, "x-rollfit-outcome": outcome}
        if self.api.name == "messages":
            headers["request-id"] = self.id
        if self.fit and self.fit.forwarded:
            headers["x-rollfit-prompt-tokens"] = str(sum(self.fit.forwarded))
        if drop:
            headers["x-rollfit-drop-reason"] = drop.reason
            if drop.error.retry_after:
                headers["retry-after"] = drop.error.retry_after
        return headers

    def record(self, status: int, drop: DropError | None, *, placeholder: bool) -> Call:
        fit, capture, budget = self.fit, self.capture, self.budget
        sent = fit if self.sent else None
        window = budget.window if budget else UNBOUNDED
        prompts = self.forwarded
        choices = []
        if capture:
            unknown = [0] * prompt_count(self.body, self.api.endpoint)
            rooms = [window - tokens for tokens in prompts or unknown]
            limit = sent.limit if sent else None
            choices = capture.choices(rooms, None if placeholder else limit)
        total = time.perf_counter() - self.started
        return Call(
            id=self.id,
            rollout_id=self.rollout_id,
            attempt_id=self.attempt_id,
            mode=self.mode,
            api=self.api.name,
            stream=flag(self.body, "stream"),
            model=self.model,
            weight_version=self.weight_version,
            retry_of=self.retry_of,
            response_id=capture.response_id if capture else None,
            upstream=self.upstream,
            status=status,
            outcome="dropped" if drop or not fit else fit.outcome,
            is_drop=drop is not None,
            drop_reason=drop.reason if drop else None,
            message=refusal.cause(drop.error.message) if drop else None,
            placeholder=placeholder,
            task_cut=bool(sent and sent.task_cut),
            cut=sent.cut if sent else None,
            notes=sorted(self.notes),
            window=window if window < UNBOUNDED else None,
            prompt_cap=budget.prompt_cap if budget else None,
            response_cap=budget.response_cap if budget else None,
            counted_by=self.counted_by,
            prompt_tokens_original=self.original_tokens,
            prompt_tokens=sum(prompts) or None,
            reply_tokens=capture.reply_tokens if capture and not placeholder else 0,
            max_tokens_requested=fit.limit.requested if fit else None,
            max_tokens=sent.limit.tokens if sent else None,
            prompt_chars=chars_by_source(self.body),
            choices=choices,
            timing=Timing(
                started_at=self.started_at,
                total=total,
                upstream=self.upstream_seconds,
                paused=self.paused_seconds,
                overhead=max(0.0, total - self.upstream_seconds - self.paused_seconds),
                first_token=self.first_token,
            ),
        )
