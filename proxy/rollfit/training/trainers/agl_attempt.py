"""What the gateways recorded of one of Agent Lightning's attempts, for the adapter and the hook."""

from dataclasses import dataclass

from rollfit.core.errors import ConfigError
from rollfit.core.record import Call, Rollout
from rollfit.training.client import Client
from rollfit.training.samples.members import is_validation, refusal_of, without_superseded


@dataclass(frozen=True)
class Attempt:
    calls: list[Call]  # without the superseded, and without a training rollout's judge calls
    left_out: frozenset[str | None]  # the response ids of all calls that are not its real turns
    refusal: str | None  # the drop that shaped it
    is_validation: bool


def check_client(client: object) -> None:
    if not isinstance(client, Client):
        raise ConfigError('Pass the gateways as rollfit.training.Client("http://HOST:8100").')


def read_attempt(client: Client, rollout_id: str, attempt_id: str) -> Attempt:
    recorded = [call for call in client.calls(rollout_id) if call.attempt_id in (attempt_id, None)]
    validation = is_validation(Rollout(rollout_id=rollout_id, calls=recorded))
    calls = without_superseded(recorded)
    if not validation:
        calls = [call for call in calls if call.mode == "train"]
    answered = frozenset(call.response_id for call in recorded) - {None}
    real = {call.response_id for call in calls if not call.is_drop}
    return Attempt(calls, answered - real, refusal_of(calls), validation)
