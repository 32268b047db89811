"""The rollout hooks for Agent Lightning 1.0."""

import logging
from collections.abc import Iterator
from typing import Any

from agentlightning.hooks import RolloutHooks, TraceWriter
from agentlightning.schemas import DEFAULT_ATTEMPT_ID, Rollout

from rollfit.training.client import Client
from rollfit.training.options import finite
from rollfit.training.trainers.agl_attempt import (
    Attempt,
    check_client,
    read_attempt,
    verdict_options,
)

logger = logging.getLogger("rollfit.training.agl1")  # the public path, which users configure


class Hooks(RolloutHooks):  # type: ignore[misc]
    """Gives the overflow and failure rewards, and logs where the trainer goes wrong in silence.

    Subclass it in the file that `agentlightning.hooks` names, as `agl1.Hooks`: that file may hold
    only one hooks class, imported ones included. `client` lists every gateway that the agents use.
    """

    def __init__(
        self, client: Client, *, overflow_reward: float, failure_reward: float | None = None
    ) -> None:
        check_client(client)
        self._client = client
        self._options = verdict_options(
            overflow_reward=finite(overflow_reward, "overflow_reward"),
            failure_reward=failure_reward,
        )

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
        stand_in = 0.0 if rewarded else None  # only whether there is one matters
        attempt = read_attempt(
            self._client, rollout.rollout_id, attempt_id, self._options, reward=stand_in
        )
        standing = attempt.standing
        if standing.given_reward and standing.reward is not None:
            reason = standing.refusal or "no_reward"
            reward = {"value": float(standing.reward), "source": "rollfit", "reason": reason}
            store.add_event(rollout.rollout_id, attempt_id, "reward", reward)
        if not attempt.is_validation:
            for warning in _warnings(attempt):
                logger.warning("Rollout %s %s.", rollout.rollout_id, warning)


def _warnings(attempt: Attempt) -> Iterator[str]:
    """A hook can add events and remove none, so it can only tell what the verdicts are."""
    refusal = attempt.standing.refusal
    if refusal and not attempt.calls:
        yield f"has no real turn ({refusal}), so its reward leaves its group"
    elif attempt.standing.server_fault:
        yield f"was ended by a server fault ({refusal}), and the trainer keeps it in its group"
    if any("repeated_prompt" in call.notes for call in attempt.calls.values()):
        yield "had turns cut to the same prompt, of which the trainer keeps only the last"
    # The trainer keeps only the last call with a prompt, and no call that failed.
    reasons = {verdict.reason for verdict in attempt.verdicts.values()} - {"superseded", "fragment"}
    if reasons:
        named = ", ".join(sorted(reasons))
        yield f"has turns that should carry no loss ({named}), which the trainer cannot mask"
