"""What one check found."""

from typing import Literal, NamedTuple

from rollfit.core.errors import RollfitError


class Finding(NamedTuple):
    level: Literal["ok", "warn", "FAIL"]
    message: str
    remedy: str | None = None


class FailedCheckError(RollfitError):
    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(f"{message} {remedy}")
        self.finding = Finding("FAIL", message, remedy)
