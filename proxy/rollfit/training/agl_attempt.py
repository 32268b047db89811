"""What the gateways recorded of one of Agent Lightning's attempts, for the adapter and the hook."""

from dataclasses import dataclass

from rollfit.core.record import Call
from rollfit.training.client import Client
from rollfit.training.members import refusal_of


@dataclass(frozen=True)
class Attempt:
    calls: list[Call]  # without the superseded, and without a training rollout's judge calls
    left_out: frozenset[str | None]  # the response ids of all calls that are not its samples
    refusal: str | None  # the drop that shaped it
    is_validation: bool


def read_attempt(client: Client, rollout_id: str, attempt_id: str) -> Attempt:
    recorded = [call for call in client.calls(rollout_id) if call.attempt_id in (attempt_id, None)]
    is_validation = {call.mode for call in recorded} == {"val"}
    superseded = {call.retry_of for call in recorded}
    calls = [
        call
        for call in recorded
        if call.id not in superseded and (is_validation or call.mode == "train")
    ]
    samples = {call.response_id for call in calls if not call.is_drop}
    left_out = frozenset(call.response_id for call in recorded) - samples - {None}
    return Attempt(calls, left_out, refusal_of(calls), is_validation)
