"""The one error tree. Every message names the cause and the remedy."""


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
