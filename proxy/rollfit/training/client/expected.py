"""Hold a step's training rollouts to those that the trainer played."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import NamedTuple, TypeVar

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.core.step import Soundness
from rollfit.training.errors import GatewayError
from rollfit.training.samples.episodes import head_of, mode_of

R = TypeVar("R", bound=Rollout | PackedRollout)

_DISCARD = "call client.discard(from_step=...) before a step is played again"


class Expected(NamedTuple):
    """0 states nothing."""

    exactly: int
    at_least: int


def expectation(expected: int, at_least: int) -> Expected:
    for name, number in {"expected": expected, "at_least": at_least}.items():
        if not isinstance(number, Integral) or number < 0:
            raise ConfigError(f"{name} must be a number of rollouts, not {number!r}.")
    if expected and at_least:
        raise ConfigError("Give expected or at_least, and not both.")
    return Expected(expected, at_least)


def check_sound(stores: Sequence[Soundness], step: int | None, expected: Expected) -> None:
    """Before the step is read, so that no rollout can finish unseen in between."""
    if any(store.is_mixed for store in stores):
        raise GatewayError(
            f"There are rollouts{_of(step)} from before and after the weight version went back. "
            f"After a restart from a checkpoint, {_DISCARD}."
        )
    unfinished = sum(store.unfinished for store in stores)
    if unfinished and not any(expected):
        raise GatewayError(
            f"{unfinished} training rollouts{_of(step)} were opened and have not finished. Wait "
            "for them, or say how many the step needs with expected or at_least. If they are those "
            f"of a trainer that died, {_DISCARD}."
        )


def counted(rollouts: Iterable[R], step: int | None, expected: Expected) -> Iterator[R]:
    """Passes them on. The check follows the last, and so precedes any use of them all."""
    found = 0
    for rollout in rollouts:
        found += mode_of(rollout) == "train" and head_of(rollout).ending is None
        yield rollout
    if found < max(expected):
        raise GatewayError(
            f"The gateways hold {found} of the {max(expected)} rollouts expected, not counting "
            "validation and those that were cancelled. Finish every rollout under this run and "
            "step, and keep each gateway's store across restarts."
        )
    if 0 < expected.exactly < found:
        raise GatewayError(
            f"The gateways hold {found} training rollouts{_of(step)}, and {expected.exactly} were "
            f"expected. After a restart from a checkpoint, {_DISCARD}. If another job shares the "
            "gateways, give each client its own `run`. If you play more than you need, give "
            "at_least in place of expected."
        )


def _of(step: int | None) -> str:
    return "" if step is None else f" of step {step}"
