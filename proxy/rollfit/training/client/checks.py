"""Check what the trainer says against the gateways' records: its steps and its turn rewards."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout, RolloutMode
from rollfit.core.step import Soundness
from rollfit.core.wire import Json
from rollfit.training.client import reading
from rollfit.training.client.connection import Connection
from rollfit.training.errors import GatewayError
from rollfit.training.options import ANY_OPTIONS
from rollfit.training.samples.facts import facts_of_batch
from rollfit.training.samples.packing import mode_from, mode_of, pack
from rollfit.training.samples.scoring import check_turn_rewards
from rollfit.training.samples.trajectory import read_trajectory

_DISCARD = "call client.discard(from_step=...) before a step is played again"


class Expected(NamedTuple):
    """How many training rollouts a step must have. 0 means that the trainer did not say."""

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
    """Raise if a step mixes rollouts from before and after a restart, or has unfinished ones.

    Call it before reading the step, so that no rollout can finish unseen between the two.
    """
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


def counted(
    rollouts: Iterable[PackedRollout], step: int | None, expected: Expected
) -> Iterator[PackedRollout]:
    """Pass the rollouts on, and after the last one raise if their number is not as expected."""
    found = 0
    for packed in rollouts:
        found += _is_counted(packed.rollout, mode_of(packed))
        yield packed
    _check_number(found, step, expected)


def check_count(rollouts: Iterable[Rollout], step: int | None, expected: Expected) -> None:
    """The same check, for whole rollouts that have all been read."""
    found = sum(_is_counted(each, mode_from(each.mode, each.calls)) for each in rollouts)
    _check_number(found, step, expected)


def _is_counted(rollout: Rollout, mode: RolloutMode) -> bool:
    return mode == "train" and rollout.ending is None


def _check_number(found: int, step: int | None, expected: Expected) -> None:
    if found < max(expected):
        raise GatewayError(
            f"The gateways hold {found} of the {max(expected)} rollouts expected, not counting "
            "validation, cancelled ones and environment faults. Finish every rollout under this "
            "run and step, and keep each gateway's store across restarts."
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


def turn_rewards_problem(
    connection: Connection, url: str, rollout_id: str, finish: Json
) -> str | None:
    """Why the turn rewards in the body of this finish do not match the rollout's turns, or None.

    A finish is stored for good, so this is asked first.
    """
    calls = [
        call
        for call in reading.calls(connection, url, rollout_id, ids=False)
        if not call.discarded and finish.get("attempt_id") in (None, call.attempt_id or "")
    ]
    rollout = Rollout(
        rollout_id=rollout_id,
        calls=calls,
        reward=finish.get("reward"),
        turn_rewards=finish["turn_rewards"],
    )
    packed = pack(rollout)
    if mode_of(packed) != "train":
        return None
    trajectory = read_trajectory(packed)
    problems = []
    # The batch's options are not known yet, so any model that was called may be the policy.
    choices = [replace(ANY_OPTIONS, other_models="keep")]
    choices += [replace(ANY_OPTIONS, model=name) for name in _models(rollout)]
    for options in choices:
        try:
            check_turn_rewards(*facts_of_batch([trajectory], options))
            return None
        except ConfigError as error:
            problems.append(str(error))
    return problems[0]


def _models(rollout: Rollout) -> set[str]:
    return {call.model for call in rollout.calls if call.model and call.mode == "train"}
