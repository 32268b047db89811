"""A rollout while it is played, and how it is finished when its block is left."""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from rollfit.core.errors import ConfigError, RollfitError
from rollfit.core.record import RolloutEnding, RolloutMode
from rollfit.training.client.commands import Commands
from rollfit.training.client.connection import BadRequestError
from rollfit.training.errors import TurnRewardsError, is_environment_fault, log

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
    """What `client.rollout()` gives its block. Its reward and the like are sent as that ends."""

    id: str
    base_url: str
    judge_url: str
    reward: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    turn_rewards: list[float | None] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    _commands: Commands = field(default_factory=Commands, repr=False, compare=False)

    def run(self, args: Any, **keywords: Any) -> subprocess.CompletedProcess[Any]:
        """Run a command against `base_url`, as `subprocess.run` would.

        It finds that URL in OpenAI's and Anthropic's variables, and none of rollfit's keys. All its
        processes are ended when it exits, at its `timeout`, or when the rollout ends.
        """
        return self._commands.run(args, self.base_url, **keywords)


def open_rollout(client: "Client", rollout_id: str | None, opening: OpenKeywords) -> OpenedRollout:
    rollout_id = client.open(rollout_id, **opening)
    return OpenedRollout(
        id=rollout_id,
        base_url=client.base_url(rollout_id),
        judge_url=client.base_url(rollout_id, mode="judge"),
        metadata=dict(opening.get("metadata") or {}),
        _commands=Commands(lambda: client.progress(rollout_id).paused_seconds),
    )


def leave(
    client: "Client", rollout: OpenedRollout, raised: BaseException | None, *, cancelled: bool
) -> None:
    """Finish the rollout. A failure to do so never takes the place of what its block raised."""
    rollout._commands.end()
    ending: RolloutEnding | None = None
    if is_environment_fault(raised):
        ending = "environment_fault"
        rollout.reward = None
    elif cancelled and rollout.reward is None:  # an agent that had its reward already was done
        ending = "cancelled"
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
    """Finish it with as much of its reward as is sound. Returns a sentence that says how much."""
    turn_rewards = None if ending else rollout.turn_rewards
    choices = {
        "its reward alone": (rollout.reward, turn_rewards),
        "its reward, less its turn rewards": (rollout.reward, None),
        "no reward": (None, None),
    }
    for name, (reward, of_turns) in choices.items():
        try:
            client.finish(rollout.id, reward, turn_rewards=of_turns, ending=ending, opened=True)
            return f"The rollout was finished with {name}."
        except TurnRewardsError:
            raise
        except RollfitError as error:
            failure = error
            if not isinstance(error, ConfigError | BadRequestError):
                break
    return f"The rollout could not be finished: {failure}"
