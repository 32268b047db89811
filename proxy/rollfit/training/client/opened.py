"""A rollout while it is played, and how it is finished when its block is left."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from rollfit.core.errors import ConfigError, RollfitError
from rollfit.core.record import RolloutEnding, RolloutMode
from rollfit.training.client.connection import BadRequestError
from rollfit.training.errors import TurnRewardsError, log

if TYPE_CHECKING:
    from rollfit.training.client.sync import Client


class OpenKeywords(TypedDict, total=False):
    """The keywords of `Client.open`."""

    group_id: str | None
    step: int | None
    task_id: str | None
    mode: RolloutMode | None
    model: str | None
    sampling: Mapping[str, Any] | None
    max_calls: int | None
    max_sampled_tokens: int | None
    metadata: Mapping[str, Any] | None


@dataclass(slots=True)  # so that a misspelt `rollout.rewrad = 1` is an error
class OpenedRollout:
    """What `client.rollout()` gives its block. The last four fields are sent as the block ends."""

    id: str
    base_url: str
    judge_url: str
    reward: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    turn_rewards: list[float | None] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)


def open_rollout(client: "Client", rollout_id: str | None, opening: OpenKeywords) -> OpenedRollout:
    rollout_id = client.open(rollout_id, **opening)
    return OpenedRollout(
        id=rollout_id,
        base_url=client.base_url(rollout_id),
        judge_url=client.base_url(rollout_id, mode="judge"),
        metadata=dict(opening.get("metadata") or {}),
    )


def leave(
    client: "Client", rollout: OpenedRollout, raised: BaseException | None, *, cancelled: bool
) -> None:
    """Finish the rollout. A failure to do so never takes the place of what its block raised."""
    # An agent that had its reward already was done.
    ending: RolloutEnding | None = "cancelled" if cancelled and rollout.reward is None else None
    try:
        _finish_with_what_is_sound(client, rollout, ending)
    except Exception as error:
        problem = f"While finishing rollout {rollout.id!r}: {error}"
        log.error(problem)  # a task that is cancelled shows no exception
        if raised is None:
            raise
        raised.add_note(problem)


def _finish_with_what_is_sound(
    client: "Client", rollout: OpenedRollout, ending: RolloutEnding | None
) -> None:
    """Finish the rollout even if a value is refused, so that its group still has it. Then raise."""
    try:
        client.finish(
            rollout.id,
            rollout.reward,
            scores=rollout.scores,
            turn_rewards=None if ending else rollout.turn_rewards,
            ending=ending,
            metadata=rollout.metadata,
            opened=True,
        )
    except TurnRewardsError:
        raise  # `finish` has done all that it could
    except (ConfigError, BadRequestError) as refusal:
        raise type(refusal)(f"{refusal} {_finish_with_less(client, rollout, ending)}") from None


def _finish_with_less(
    client: "Client", rollout: OpenedRollout, ending: RolloutEnding | None
) -> str:
    """Finish it with the reward alone, or else with none. Returns a sentence that says which."""
    try:
        try:
            client.finish(rollout.id, rollout.reward, ending=ending, opened=True)
        except ConfigError:
            client.finish(rollout.id, None, opened=True)
            return "The rollout was finished with no reward."
    except RollfitError as error:
        return f"The rollout could not be finished: {error}"
    return "The rollout was finished with its reward alone."
