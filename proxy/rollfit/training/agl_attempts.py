"""What the adapter for Agent Lightning 0.x and the hooks for 1.0 share.

Both see one attempt at a time. `read_attempt` gives the verdicts on its turns, and `StepCheck`
stops a step that is not worth taking. The trainer takes its ids from its own trace, so the records
are read without their prompts' ids.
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
from rollfit.training.samples.checks import (
    UntrainableError,
    check_drop_rate,
    check_unstated_options,
    unasked_drops,
)
from rollfit.training.samples.facts import RolloutFacts, facts_of_batch
from rollfit.training.samples.packing import mode_of, pack
from rollfit.training.samples.scoring import ScoredRollout
from rollfit.training.samples.trajectory import read_trajectory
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
class JudgedAttempt:
    """One attempt at a rollout, with the verdicts on its replies."""

    facts: RolloutFacts
    is_validation: bool
    calls: dict[str | None, Call]  # the policy's real turns, by their response id
    left_out: frozenset[str | None]  # the response ids of all other calls
    verdicts: dict[str | None, Verdict]  # on the replies that should carry no loss

    def as_scored(self, reason: str | None) -> ScoredRollout:
        """What the checks of its step need, with no rows. `reason` is why it carries no loss."""
        trajectory = self.facts.trajectory
        untrained = Counter(resent=trajectory.wasted_tokens)
        for turn in trajectory.turns:
            if verdict := self.verdicts.get(turn.call.response_id):
                untrained[verdict.reason] += turn.tokens + turn.hidden_tokens
        return ScoredRollout(
            rollout=trajectory.rollout,
            calls=[],
            sampled=trajectory.sampled_tokens,
            untrained=untrained,
            counts=Counter(),
            server_fault=self.facts.server_fault,
            staleness=0,
            reason=reason,
        )


def check_client(client: object) -> None:
    if not isinstance(client, Client):
        raise ConfigError('Pass the gateways as rollfit.training.Client("http://HOST:8100").')


def verdict_options(config: Any, overflow_reward: float, stated: Mapping[str, Any]) -> BatchOptions:
    """The options for the verdicts. The trainer builds the rows itself, so widths are unused."""
    if unknown := sorted(stated.keys() - set(_OPTIONS)):
        raise ConfigError(f"There is no option {unknown[0]}. It takes: {', '.join(_OPTIONS)}.")
    if stated.get("media") == "images":
        raise ConfigError(
            "Agent Lightning builds its own rows, and takes no images from rollfit. To train on "
            "images, use rollfit's plug-in for verl."
        )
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
) -> JudgedAttempt:
    """Unless the options name the policy, it is `likely_model` if the attempt called that.

    `overridden` says that the trainer's gateway replaces each call's model and temperature.
    """
    recorded = client.calls(rollout_id, ids=False)
    recorded = [call for call in recorded if call.attempt_id in (attempt_id, None)]
    recorded = [_as_served(call, options, overridden) for call in recorded if not call.discarded]
    if options.model is None and any(call.model == likely_model for call in recorded):
        options = replace(options, model=likely_model)

    packed = pack(Rollout(rollout_id=rollout_id, reward=reward, calls=recorded))
    mode = mode_of(packed)
    trajectory = read_trajectory(packed, mode)
    (facts,) = facts_of_batch([trajectory], options)
    own = [trajectory.calls[position] for position in facts.conversation_at]
    calls = {call.response_id: call for call in own if not call.is_drop}
    answered = frozenset(call.response_id for call in recorded) - {None}
    verdicts = {}
    for turn in trajectory.turns:
        is_traced = turn.choice is turn.call.choices[0]
        if is_traced and (verdict := rule_on(turn, facts, _TABLE).verdict):
            verdicts[turn.call.response_id] = verdict
    return JudgedAttempt(facts, mode == "val", calls, answered - calls.keys(), verdicts)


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


class StepCheck:
    """A batch's checks, for an adapter that must count rollouts to know where a step ends."""

    def __init__(self, config: Any, options: BatchOptions, *, least_rows: int = 0) -> None:
        self._size: int = config.data.train_batch_size * config.actor_rollout_ref.rollout.n
        self._options = options
        self._least_rows = least_rows
        self.restart()

    def restart(self) -> None:
        """The next rollout is the first of a step."""
        self._rollouts: list[ScoredRollout] = []
        self._drops: Counter[str] = Counter()
        self._rows = 0
        self._tokens_cut_off = 0

    def add(self, scored: ScoredRollout, rows: int = 0, tokens_cut_off: int = 0) -> None:
        """`tokens_cut_off` are those that are lost because `split_at_cuts` is not stated."""
        if len(self._rollouts) == self._size:
            self.restart()
        self._rollouts.append(scored)
        self._drops += unasked_drops([scored], self._options)
        self._rows += rows
        self._tokens_cut_off += tokens_cut_off
        check_drop_rate(self._drops, self._size, self._options.max_drop_rate)
        if len(self._rollouts) == self._size:
            check_unstated_options(self._rollouts, self._options)
            self._check_cuts()
            self._check_rows()

    def _check_cuts(self) -> None:
        with_loss = sum(scored.sampled - scored.untrained.total() for scored in self._rollouts)
        if self._tokens_cut_off > with_loss * max(0.5, self._options.max_drop_rate):
            problem = (
                f"Cuts broke these rollouts into pieces, and {self._tokens_cut_off} of their "
                f"{with_loss} tokens with loss are outside each one's longest. Set "
                "split_at_cuts=True to train on every piece, which counts the reward once for "
                "each, or split_at_cuts=False to go on without them."
            )
            raise UntrainableError(problem, self._drops, self._size)

    def _check_rows(self) -> None:
        if self._rows < self._least_rows:
            problem = (
                f"The last {self._size} rollouts left {self._rows} rows to train on, and the "
                f"trainer needs ppo_mini_batch_size={self._least_rows} for a step."
            )
            raise UntrainableError(problem, self._drops, self._size)
