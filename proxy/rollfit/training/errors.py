"""The errors of the trainer's side, and its warnings.

`UntrainableError` is in samples/checks.py, beside the checks that raise it.
"""

import logging
import warnings

from rollfit.core.errors import ConfigError, RollfitError

log = logging.getLogger("rollfit.training")


class EnvironmentFault(RollfitError):
    """For an agent's code to raise: its environment failed, and the policy had no part in that.

    The rollout is in no group, and a plug-in plays its task again.
    """


class GatewayError(RollfitError):
    """A gateway could not be reached, or refused a request of the training client."""


class TurnRewardsError(ConfigError):
    """A rollout's turn rewards did not match its turns, so it was finished without them."""


class LogprobError(RollfitError):
    """The trainer's logprobs are not the server's. `cause` names the likely reason."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message, cause)
        self.cause = cause

    def __str__(self) -> str:
        return str(self.args[0])


def is_environment_fault(raised: BaseException | None) -> bool:
    """Also if it was raised in a task group, which wraps it."""
    if isinstance(raised, BaseExceptionGroup):
        return raised.subgroup(EnvironmentFault) is not None
    return isinstance(raised, EnvironmentFault)


def alert(message: str) -> None:
    """Tell the trainer of something that is no error, but that may spoil its run.

    It is both logged and warned, since trainers often silence one of the two.
    """
    log.warning(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)
