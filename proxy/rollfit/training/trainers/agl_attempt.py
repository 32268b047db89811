"""The verdicts on one of Agent Lightning's attempts, for the adapter and the hook.

The trainer takes its ids from its own trace, so the records are read without their prompts' ids.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from rollfit.core.errors import ConfigError
from rollfit.core.record import Call, Rollout
from rollfit.training.client import Client
from rollfit.training.options import BatchOptions, finite, trainers_sampling
from rollfit.training.samples.episodes import read_episode
from rollfit.training.samples.members import Member, is_validation
from rollfit.training.samples.standing import Standing, standings_of
from rollfit.training.samples.verdicts import VERDICTS, Verdict, rule_on

# The trace has the ids and the reward, and the trainer computes its own logprobs. Its gateway names
# no weight versions, and the callers deal with a server fault for the whole attempt.
_TABLE = [
    verdict
    for verdict in VERDICTS
    if verdict.reason not in ("ids_missing", "no_reward", "server_fault", "stale_weights")
]
_OPTIONS = (
    "failure_reward",
    "max_drop_rate",
    "server_faults",
    "cut_tasks",
    "conversations",
    "model",
    "other_models",
    "media",
    "impossible_logprobs",
    "unknown_tokens",
    "vocab_size",
    "forced_tokens",
    "sampling",
    "other_sampling",
    "restarted_replicas",
)
_SAMPLING = ("temperature", "top_p", "top_k")  # of verl's section `rollout`


@dataclass(frozen=True)
class Attempt:
    standing: Standing
    is_validation: bool
    calls: dict[str | None, Call]  # the policy's real turns, by their response id
    left_out: frozenset[str | None]  # the response ids of all other calls
    verdicts: dict[str | None, Verdict]  # on the replies that should carry no loss

    def as_member(self, reason: str | None) -> Member:
        """With no rows, for the checks of its step. `reason` is why it carries no loss."""
        episode = self.standing.episode
        untrained: Counter[str] = Counter()
        for turn in episode.turns:
            if verdict := self.verdicts.get(turn.call.response_id):
                untrained[verdict.reason] += turn.tokens + turn.hidden_tokens
        return Member(
            rollout=episode.rollout,
            calls=[],
            sampled=sum(turn.tokens + turn.hidden_tokens for turn in episode.turns),
            untrained=untrained,
            counts=Counter(),
            server_fault=self.standing.server_fault,
            staleness=0,
            reason=reason,
        )


def check_client(client: object) -> None:
    if not isinstance(client, Client):
        raise ConfigError('Pass the gateways as rollfit.training.Client("http://HOST:8100").')


def verdict_options(config: Any, overflow_reward: float, stated: Mapping[str, Any]) -> BatchOptions:
    """The trainer builds the rows itself, so the widths mean nothing."""
    if unknown := sorted(stated.keys() - set(_OPTIONS)):
        raise ConfigError(f"There is no option {unknown[0]}. It takes: {', '.join(_OPTIONS)}.")
    overflow_reward = finite(overflow_reward, "overflow_reward")
    if stated.get("failure_reward") is not None:
        finite(stated["failure_reward"], "failure_reward")  # and not "lowest"
    rollout = config.actor_rollout_ref.rollout
    defaults: dict[str, Any] = {
        "sampling": {name: rollout[name] for name in _SAMPLING},
        # One rollout does not show its step's lowest reward, but this is the user's lowest.
        "failure_reward": overflow_reward,
    }
    return BatchOptions(
        max_prompt_tokens=1,
        max_response_tokens=1,
        logprobs=False,
        overflow_reward=overflow_reward,
        **defaults | dict(stated),
    )


def read_attempt(
    client: Client,
    rollout_id: str,
    attempt_id: str,
    options: BatchOptions,
    *,
    reward: float | None,
    likely_model: str | None = None,
    overridden: bool = False,
) -> Attempt:
    """Unless the options name the policy, it is `likely_model` if the attempt called that.

    `overridden` says that the trainer's gateway replaces each call's model and temperature.
    """
    recorded = client.calls(rollout_id, ids=False)
    recorded = [call for call in recorded if call.attempt_id in (attempt_id, None)]
    recorded = [_as_served(call, options, overridden) for call in recorded if not call.discarded]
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


def _as_served(call: Call, options: BatchOptions, overridden: bool) -> Call:
    """verl makes the trainer's sampling the server's default, whatever the model's own is."""
    call = msgspec.structs.replace(call, default_sampling=trainers_sampling(options))
    if not overridden:
        return call
    sampling = {name: each for name, each in (call.sampling or {}).items() if name != "temperature"}
    model = options.model or "policy"
    return msgspec.structs.replace(
        call, sampling=sampling, model=model, base_model=None, model_requested=call.model
    )


def _as_training(call: Call) -> Call:
    if call.mode == "val":
        return msgspec.structs.replace(call, mode="train")
    return call
