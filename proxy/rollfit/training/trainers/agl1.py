"""The rollout hooks for Agent Lightning 1.0."""

import logging
from collections.abc import Iterator
from typing import Any

from agentlightning.hooks import RolloutHooks, TraceWriter
from agentlightning.schemas import DEFAULT_ATTEMPT_ID, Rollout

from rollfit.training.client import Client
from rollfit.training.options import finite
from rollfit.training.trainers.agl_attempt import Attempt, check_client, read_attempt

logger = logging.getLogger("rollfit.training.agl1")  # the public path, which users configure


class Hooks(RolloutHooks):  # type: ignore[misc]
    """Gives the overflow reward, and logs what the trainer loses without a word.

    Subclass it in the file that `agentlightning.hooks` names, as `agl1.Hooks`: that file may hold
    only one hooks class, imported ones included. `client` lists every gateway that the agents use.
    """

    def __init__(self, client: Client, *, overflow_reward: float) -> None:
        check_client(client)
        self._client = client
        self._overflow_reward = finite(overflow_reward, "overflow_reward")

    def on_startup(self, store: Any | None = None) -> None:
        # The trainer swallows the other hooks' errors, so a wrong URL or key must show here.
        self._client.status()

    def on_succeeded(
        self, rollout: Rollout, events: dict[str, list[Any]], store: TraceWriter
    ) -> None:
        kinds = {event.event_type for each in events.values() for event in each}
        self._finish(rollout, store, rewarded="reward" in kinds)

    def on_failed(self, rollout: Rollout, store: TraceWriter) -> None:
        # This hook is shown no events, so a reward from before the agent died is overridden.
        self._finish(rollout, store, rewarded=False)

    def _finish(self, rollout: Rollout, store: TraceWriter, *, rewarded: bool) -> None:
        attempt_id = rollout.status.last_attempt_id or DEFAULT_ATTEMPT_ID
        attempt = read_attempt(self._client, rollout.rollout_id, attempt_id)
        if attempt.refusal == "prompt_too_long" and not rewarded:
            reward = {
                "value": self._overflow_reward,
                "source": "rollfit",
                "reason": attempt.refusal,
            }
            store.add_event(rollout.rollout_id, attempt_id, "reward", reward)
        if not attempt.is_validation:
            for warning in _warnings(attempt):
                logger.warning("Rollout %s %s.", rollout.rollout_id, warning)


def _warnings(attempt: Attempt) -> Iterator[str]:
    if attempt.refusal and all(call.is_drop for call in attempt.calls):
        yield f"has no real turn ({attempt.refusal}), so its reward leaves its group"
    if any("repeated_prompt" in call.notes for call in attempt.calls):
        yield "had turns cut to the same prompt, of which the trainer keeps only the last"
