"""The one error tree, and why a call ends with no sample. Every message names the remedy."""

from msgspec import Struct

from rollfit.core.record import DropReason


class RollfitError(Exception):
    """Base of every error that rollfit raises on purpose."""


class ConfigError(RollfitError):
    """A flag, or a combination of flags, cannot work."""


class StoreError(RollfitError):
    """The store cannot be opened, read or written."""


class ConflictError(RollfitError):
    """A rollout was already opened or finished in another way, or its attempt is ambiguous."""


class UncountableError(RollfitError):
    """This request, or this tokenizer, cannot be counted locally."""


class HttpError(RollfitError):
    """An error reply, before an API has put it in its own envelope."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry_after = retry_after

    @property
    def headers(self) -> dict[str, str]:
        if self.retry_after:
            return {"retry-after": self.retry_after}
        if self.status == 409:  # which OpenAI's and Anthropic's SDKs would otherwise retry
            return {"x-should-retry": "false"}
        return {}


class PromptTooLongError(HttpError):
    """An overflow, as an agent is told of it. Its sizes are None if the window is not known."""

    def __init__(self, message: str, *, tokens: int | None, limit: int | None) -> None:
        super().__init__(400, message, code="context_length_exceeded", param="messages")
        self.tokens = tokens
        self.limit = limit


# Drops

_STATUS: dict[DropReason, int] = {
    "aborted": 503,
    "timeout": 504,
    "disconnected": 499,
    "gateway_fault": 500,
}


class Drop(Struct, frozen=True):
    """Why a call ends with no sample, and what its agent is told."""

    reason: DropReason
    error: HttpError  # for the agent
    cause: str  # for the record and the log: bounded, and with no echo of the prompt
    is_refusal: bool = False  # a 400, for which a placeholder may stand in


class DropError(RollfitError):
    def __init__(self, drop: Drop) -> None:
        super().__init__(drop.cause)
        self.drop = drop


LONGEST_CAUSE = 1000


def own_drop(reason: DropReason, error: HttpError, *, is_refusal: bool = False) -> Drop:
    """A drop whose error is in rollfit's own words."""
    return Drop(reason, error, error.message[:LONGEST_CAUSE], is_refusal)


def failure(reason: DropReason, message: str) -> Drop:
    """A drop with the usual status of its reason."""
    return own_drop(reason, HttpError(_STATUS.get(reason, 502), message))
