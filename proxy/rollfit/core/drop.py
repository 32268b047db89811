"""Why a call ends with no sample. It is apart from errors.py, which `--help` has to import."""

from msgspec import Struct

from rollfit.core.errors import HttpError, RollfitError
from rollfit.core.record import DropReason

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
