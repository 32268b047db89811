"""The trace adapter for Agent Lightning 0.2 and 0.3."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from agentlightning import Triplet, find_final_reward
from agentlightning.adapter import TracerTraceToTriplet, TraceToTripletBase

from rollfit.core.errors import ConfigError
from rollfit.core.placeholder import ID_PREFIXES
from rollfit.training.agl0.rows import TracedTurn, choose_rows, sampled_tokens
from rollfit.training.agl_attempts import (
    JudgedAttempt,
    StepCheck,
    check_client,
    read_attempt,
    verdict_options,
)
from rollfit.training.client import Client
from rollfit.training.samples.scoring import is_drop, leaves_its_group, why_no_loss, why_no_turns

logger = logging.getLogger("rollfit.training.agl0")


class _Chosen(NamedTuple):
    triplets: list[Triplet]  # to hand over
    rows: int  # that will carry loss
    reason: str | None  # if none will
    tokens_cut_off: int = 0  # that `split_at_cuts`, which is not stated, would have kept


class Adapter(TraceToTripletBase):  # type: ignore[misc]
    """For `Trainer(adapter=...)`: gives the trainer real turns only, and keeps every reward.

    `config` is the VERL algorithm's `.config`, and `client` lists every gateway that the agents
    use. `inner` turns spans into triplets first; the default is the trainer's own. `options` are
    those of BatchOptions that need no more than one rollout's records.
    """

    def __init__(
        self,
        config: Any,
        client: Client,
        *,
        overflow_reward: float,
        split_at_cuts: bool | None = None,
        inner: TraceToTripletBase | None = None,
        **options: Any,
    ) -> None:
        check_client(client)
        self._client = client
        self._inner = inner or TracerTraceToTriplet()
        self._split_at_cuts = split_at_cuts
        try:
            aggregator = config.agentlightning.get("trace_aggregator", {})  # 0.2 has none
            self._merges = aggregator.get("level") == "trajectory"
            if self._merges:
                self._max_prompt_tokens: int = aggregator.trajectory_max_prompt_length
            else:
                self._max_prompt_tokens = config.data.max_prompt_length
            policy = config.actor_rollout_ref
            self._model: str = policy.model.path  # the name under which the trainer serves it
            self._options = verdict_options(config, overflow_reward, options)
            least_rows = policy.actor.ppo_mini_batch_size
            self._step = StepCheck(config, self._options, least_rows=least_rows)
        except AttributeError as error:
            raise ConfigError(
                "The adapter needs the trainer's whole configuration, defaults included: "
                "pass agentlightning.VERL(config).config."
            ) from error

    def adapt(self, source: Sequence[Any], /) -> list[Triplet]:
        """One attempt's triplets. Raises UntrainableError once its step is not worth taking."""
        if not source:
            return []
        rollout_id = source[0].rollout_id
        triplets = self._inner.adapt(source)
        own_reward = _own_reward(source, triplets)
        attempt = read_attempt(
            self._client,
            rollout_id,
            source[0].attempt_id,
            self._options,
            reward=own_reward,
            likely_model=self._model,
        )
        real = [triplet for triplet in triplets if _is_real(triplet, attempt)]
        reason = attempt.facts.refusal
        if reason is None and triplets and not real:
            reason = why_no_turns(attempt.facts)
        reward = attempt.facts.reward
        if not triplets and not reason and not attempt.facts.given_reward:
            reward = None  # the inner adapter found nothing to train in it
        if attempt.is_validation:
            self._step.restart()  # validation runs between steps
            kept = real
        else:
            kept, rows, why, tokens_cut_off = self._for_training(real, attempt)
            reason = reason or why
            if kept and reward is None:
                reason = reason or "no_reward"
            if attempt.facts.server_fault and leaves_its_group(attempt.facts):
                reward = None
            if reward is None and is_drop(reason):
                rows = 0
            if reason:
                logger.warning("Rollout %s: %s; %d rows to train on.", rollout_id, reason, rows)
            self._step.add(attempt.as_scored(reason), rows, tokens_cut_off)
        if reward is None and (is_drop(reason) or not kept):
            return []  # the trainer would make up a reward for somebody else's fault
        *earlier, last = kept or [self._flagged()]
        return [*earlier, last.model_copy(update={"reward": reward})]

    def _for_training(self, triplets: list[Triplet], attempt: JudgedAttempt) -> _Chosen:
        if not triplets:
            return _Chosen([], 0, None)
        verdicts = [attempt.verdicts.get(_response_id(triplet)) for triplet in triplets]
        found = [verdict for verdict in verdicts if verdict]
        triplets = [each for each, verdict in zip(triplets, verdicts, strict=True) if not verdict]
        masked = []
        if not self._merges:
            # A masked turn keeps its vote: the trainer counts a reward once for each row.
            masked = [self._flagged() for verdict in found if verdict.in_row]
        if not triplets:
            reason = why_no_loss([verdict.reason for verdict in found], attempt.facts)
            return _Chosen(masked or [self._flagged()], 0, reason)

        calls = [attempt.calls.get(_response_id(triplet)) for triplet in triplets]
        turns = []
        for position, (triplet, call) in enumerate(zip(triplets, calls, strict=True)):
            prompt, reply = _ids(triplet)
            truncated = call is not None and call.outcome == "truncated"
            turns.append(TracedTurn(position, prompt, reply, truncated))
        tokens_cut_off = 0
        if self._merges:
            width = self._max_prompt_tokens
            rows = choose_rows(turns, width, split_at_cuts=bool(self._split_at_cuts))
            if self._split_at_cuts is None:
                pieces = choose_rows(turns, width, split_at_cuts=True)
                tokens_cut_off = sum(map(sampled_tokens, pieces)) - sum(map(sampled_tokens, rows))
            triplets = [triplets[turn.position] for row in rows for turn in row]
            count = len(rows)
        else:
            count = sum(len(turn.prompt) <= self._max_prompt_tokens for turn in turns)
        if not count:
            return _Chosen((triplets + masked) or [self._flagged()], 0, "too_wide")
        return _Chosen(triplets + masked, count, None, tokens_cut_off)

    def _flagged(self) -> Triplet:
        """The trainer drops an overlong prompt's row, but only after the advantages.

        The reward needs one response token to sit on. Id 0 is in every vocabulary.
        """
        prompt = {"token_ids": [0] * (self._max_prompt_tokens + 1)}
        return Triplet(prompt=prompt, response={"token_ids": [0]}, metadata={"is_drop": True})


def _own_reward(source: Sequence[Any], triplets: Sequence[Triplet]) -> float | None:
    # The trainer takes the last reward among the triplets, whichever call it came with.
    rewards: list[float] = [each.reward for each in triplets if each.reward is not None]
    if rewards:
        return rewards[-1]
    # A dropped call may have left no triplet for the agent's reward to sit on.
    reward: float | None = find_final_reward(source)
    return reward


def _ids(triplet: Triplet) -> tuple[list[int], list[int]]:
    prompt = triplet.prompt.get("token_ids") or ()
    reply = triplet.response.get("token_ids") or ()
    return list(prompt), list(reply)


def _response_id(triplet: Triplet) -> Any:
    return triplet.metadata.get("response_id")


def _is_real(triplet: Triplet, attempt: JudgedAttempt) -> bool:
    response_id = _response_id(triplet)
    # By its prefix too, in case the gateway that sent it is not among the client's.
    is_placeholder = str(response_id).startswith(tuple(ID_PREFIXES.values()))
    if is_placeholder or response_id in attempt.left_out:
        return False
    prompt, reply = _ids(triplet)
    return bool(prompt and reply)
