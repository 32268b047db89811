"""Compare a step's training rollouts with the number that the trainer played."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout
from rollfit.training.client.alerts import alert
from rollfit.training.errors import GatewayError
from rollfit.training.samples.episodes import mode_of

R = TypeVar("R", bound=Rollout | PackedRollout)


def counted(rollouts: Iterable[R], step: int | None, expected: int) -> Iterator[R]:
    """Passes them on. The check follows the last, and so precedes any use of them all."""
    found = 0
    for rollout in rollouts:
        found += mode_of(rollout) == "train"
        yield rollout
    if found < expected:
        raise GatewayError(
            f"The gateways hold {found} of the {expected} rollouts expected, not counting "
            "validation. Finish every rollout under this run and step, and keep each gateway's "
            "store across restarts."
        )
    if expected and found > expected:
        of_step = "" if step is None else f" of step {step}"
        alert(
            f"The gateways hold {found} training rollouts{of_step}, and {expected} were expected. "
            "If the trainer was restarted from a checkpoint, the others are from before, and will "
            "be trained on: call client.discard(from_step=...) before a step is played again. "
            "If another job shares the gateways, give each client its own `run`."
        )
