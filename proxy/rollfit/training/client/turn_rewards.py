"""Check a rollout's turn rewards against its calls, before they are stored for good."""

from dataclasses import replace

from rollfit.core.errors import ConfigError
from rollfit.core.record import Rollout
from rollfit.core.wire import Json
from rollfit.training.client import reading
from rollfit.training.client.connection import Connection
from rollfit.training.options import BatchOptions
from rollfit.training.samples.episodes import mode_of, read_episode
from rollfit.training.samples.members import check_turn_rewards
from rollfit.training.samples.standing import standings_of

_ANY = BatchOptions(max_prompt_tokens=1, max_response_tokens=1)


def misfit(connection: Connection, url: str, rollout_id: str, finish: Json) -> str | None:
    """What is wrong with the turn rewards in the body of this finish."""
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
    if mode_of(rollout) != "train":
        return None
    episode = read_episode(rollout)
    problems = []
    # The batch's options are not known yet, so any model that was called may be the policy.
    choices = [replace(_ANY, other_models="keep")]
    choices += [replace(_ANY, model=name) for name in _models(rollout)]
    for options in choices:
        try:
            check_turn_rewards(*standings_of([episode], options))
            return None
        except ConfigError as error:
            problems.append(str(error))
    return problems[0]


def _models(rollout: Rollout) -> set[str]:
    return {call.model for call in rollout.calls if call.model and call.mode == "train"}
