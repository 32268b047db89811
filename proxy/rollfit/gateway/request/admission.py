"""Hold a call to what the trainer has decided about its rollout."""

from msgspec.structs import replace

from rollfit.core.errors import HttpError
from rollfit.core.sampling import derived_seed
from rollfit.core.wire import Json
from rollfit.gateway.stages import Arrival, Identity
from rollfit.store.lifecycle import Opened


class NotOpenError(HttpError):
    def __init__(self) -> None:
        message = (
            "This gateway serves only rollouts that the trainer has opened (--require-open). "
            "Use the base URL of an opened rollout."
        )
        super().__init__(403, message, code="rollout_not_open")


def as_decided(arrival: Arrival, opened: Opened | None, default_pin: Json | None) -> Arrival:
    """With its rollout's mode, model and sampling, whatever the agent has said of them."""
    identity = arrival.identity
    pin = model = None
    if opened:
        opening = opened.opening
        mode = "judge" if identity.mode == "judge" else opening.mode
        identity = Identity(opening.rollout_id, None, mode, opened.era)
        arrival = replace(arrival, identity=identity, opening=opening)
        pin, model = opening.sampling, opening.model
    if identity.mode == "judge":
        return replace(arrival, opened_model=model)
    if pin is None and identity.mode == "train":
        pin = default_pin
    if pin and "seed" in pin and identity.rollout_id:
        pin = _with_own_seed(pin, identity)
    return replace(arrival, pin=pin, opened_model=model)


def _with_own_seed(pin: Json, identity: Identity) -> Json:
    """With one seed, all the rollouts of a group would be the same."""
    return pin | {"seed": derived_seed(pin["seed"], identity.rollout_id, identity.attempt_id)}


def objection(arrival: Arrival, opened: Opened | None) -> HttpError | None:
    """Why a call is not served. It is recorded as its rollout's all the same."""
    if opened is None:
        return None
    opening = opened.opening
    if opened.is_finished:
        message = "This rollout has finished, and takes no more calls. Stop its agent."
        return HttpError(409, message, code="rollout_finished")
    if any(mode != opening.mode for mode in arrival.claims.modes):
        return _contradiction(
            f"This rollout was opened as `{opening.mode}`, and a call cannot change that. Leave "
            "out X-Rollout-Mode and /val. A judge has a base URL of its own, /rollouts/ID/judge/v1."
        )
    if arrival.identity.attempt_id is not None:
        return _contradiction(
            "An opened rollout has no attempts. Leave out X-Attempt-Id and /attempts, and open "
            "each try as a rollout of its own."
        )
    if arrival.claims.rollout_id not in (None, opening.rollout_id):
        return _contradiction("X-Rollout-Id names another rollout than the path. Leave it out.")
    return None


def _contradiction(message: str) -> HttpError:
    return HttpError(400, message, code="contradicts_rollout")
