"""The verdicts on one of Agent Lightning's attempts, for the adapter and the hook.

The trainer takes its ids from its own trace, so the records are read without their prompts' ids.
"""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from rollfit.core.errors import ConfigError
from rollfit.core.record import Call, Rollout
from rollfit.training.client import Client
from rollfit.training.options import BatchOptions
from rollfit.training.samples.episodes import read_episode
from rollfit.training.samples.members import is_validation
from rollfit.training.samples.standing import Standing, standings_of
from rollfit.training.samples.verdicts import VERDICTS, Verdict, rule_on

# The trace has the ids and the reward, and the trainer computes its own logprobs. Its gateway names
# no weight versions, and the callers deal with a server fault for the whole attempt.
_TABLE = [
    verdict
    for verdict in VERDICTS
    if verdict.reason not in ("ids_missing", "no_reward", "server_fault", "stale_weights")
]


@dataclass(frozen=True)
class Attempt:
    standing: Standing
    is_validation: bool
    calls: dict[str | None, Call]  # the policy's real turns, by their response id
    left_out: frozenset[str | None]  # the response ids of all other calls
    verdicts: dict[str | None, Verdict]  # on the replies that should carry no loss


def check_client(client: object) -> None:
    if not isinstance(client, Client):
        raise ConfigError('Pass the gateways as rollfit.training.Client("http://HOST:8100").')


def verdict_options(**options: Any) -> BatchOptions:
    """The trainer builds the rows itself, so the widths mean nothing."""
    return BatchOptions(max_prompt_tokens=1, max_response_tokens=1, logprobs=False, **options)


def read_attempt(
    client: Client,
    rollout_id: str,
    attempt_id: str,
    options: BatchOptions,
    *,
    reward: float | None,
    likely_model: str | None = None,
) -> Attempt:
    """Unless the options name the policy, it is `likely_model` if the attempt called that."""
    recorded = client.calls(rollout_id, ids=False)
    recorded = [call for call in recorded if call.attempt_id in (attempt_id, None)]
    recorded = [call for call in recorded if not call.discarded]
    validation = is_validation(Rollout(rollout_id=rollout_id, calls=recorded))
    if validation:  # it ends, and is rewarded, by the same rules
        recorded = [_as_training(call) for call in recorded]
    if options.model is None and any(call.model == likely_model for call in recorded):
        options = replace(options, model=likely_model)

    episode = read_episode(Rollout(rollout_id=rollout_id, reward=reward, calls=recorded))
    (standing,) = standings_of([episode], options)
    own = [episode.calls[position] for position in standing.strand_at]
    calls = {call.response_id: call for call in own if not call.is_drop}
    answered = frozenset(call.response_id for call in recorded) - {None}
    verdicts = {}
    for turn in episode.turns:
        is_traced = turn.choice is turn.call.choices[0]
        if is_traced and (verdict := rule_on(turn, standing, _TABLE).verdict):
            verdicts[turn.call.response_id] = verdict
    return Attempt(standing, validation, calls, answered - calls.keys(), verdicts)


def _as_training(call: Call) -> Call:
    if call.mode == "val":
        return msgspec.structs.replace(call, mode="train")
    return call
