"""The trace adapter for Agent Lightning 0.2 and 0.3."""

import logging
from collections.abc import Sequence
from typing import Any, get_args

from agentlightning import Triplet, find_final_reward
from agentlightning.adapter import TracerTraceToTriplet, TraceToTripletBase

from rollfit.core.errors import ConfigError
from rollfit.core.placeholder import ID_PREFIXES
from rollfit.training.client import Client
from rollfit.training.errors import check_drop_rate
from rollfit.training.options import CutTasks, check_one_of, finite
from rollfit.training.samples.members import why_no_turns
from rollfit.training.trainers.agl0.step import StepCheck
from rollfit.training.trainers.agl0.trajectory import TracedTurn, choose_rows
from rollfit.training.trainers.agl_attempt import Attempt, check_client, read_attempt

logger = logging.getLogger("rollfit.training.agl0")  # the public path, which users configure


class Adapter(TraceToTripletBase):  # type: ignore[misc]
    """For `Trainer(adapter=...)`: gives the trainer real turns only, and keeps every reward.

    `config` is the VERL algorithm's `.config`, and `client` lists every gateway that the agents
    use. `inner` turns spans into triplets first; the default is the trainer's own.
    """

    def __init__(
        self,
        config: Any,
        client: Client,
        *,
        overflow_reward: float,
        max_drop_rate: float = 0.5,
        cut_tasks: CutTasks = "mask",
        split_at_cuts: bool = False,
        inner: TraceToTripletBase | None = None,
    ) -> None:
        check_client(client)
        check_one_of(cut_tasks, "cut_tasks", get_args(CutTasks))
        check_drop_rate({}, 0, max_drop_rate)
        self._client = client
        self._inner = inner or TracerTraceToTriplet()
        self._overflow_reward = finite(overflow_reward, "overflow_reward")
        self._cut_tasks = cut_tasks
        self._split_at_cuts = split_at_cuts
        try:
            aggregator = config.agentlightning.get("trace_aggregator", {})  # 0.2 has none
            self._merges = aggregator.get("level") == "trajectory"
            if self._merges:
                self._max_prompt_tokens: int = aggregator.trajectory_max_prompt_length
            else:
                self._max_prompt_tokens = config.data.max_prompt_length
            policy = config.actor_rollout_ref
            rollouts = config.data.train_batch_size * policy.rollout.n
            self._step = StepCheck(rollouts, policy.actor.ppo_mini_batch_size, max_drop_rate)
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
        attempt = read_attempt(self._client, rollout_id, source[0].attempt_id)
        triplets = self._inner.adapt(source)
        real = [triplet for triplet in triplets if _is_real(triplet, attempt)]
        reason = attempt.refusal
        if reason is None and triplets and not real:
            reason = why_no_turns(attempt.calls)
        reward = self._reward(source, triplets, reason)

        rows = 0
        if reward is None and reason:
            kept = []  # the trainer would make up a reward for somebody else's fault
        elif attempt.is_validation:
            kept = real
        else:
            kept, rows, why_no_loss = self._for_training(real, attempt)
            reason = reason or why_no_loss
        if reason:
            logger.warning("Rollout %s: %s; %d rows to train on.", rollout_id, reason, rows)
        if not attempt.is_validation:
            self._step.add(reason, rows)
        if reward is None and not kept:
            return []
        *earlier, last = kept or [self._flagged()]
        return [*earlier, last.model_copy(update={"reward": reward})]

    def _reward(
        self, source: Sequence[Any], triplets: Sequence[Triplet], reason: str | None
    ) -> float | None:
        # The trainer takes the last reward among the triplets, whichever call it came with.
        rewards: list[float] = [each.reward for each in triplets if each.reward is not None]
        if rewards:
            return rewards[-1]
        if not reason:
            return None
        # A dropped call may have left no triplet for the agent's reward to sit on.
        reward: float | None = find_final_reward(source)
        if reward is None and reason == "prompt_too_long":
            return self._overflow_reward
        return reward

    def _for_training(
        self, triplets: list[Triplet], attempt: Attempt
    ) -> tuple[list[Triplet], int, str | None]:
        """The triplets to hand over, the rows that will carry loss, and the reason if none will."""
        if not triplets:
            return [], 0, None
        by_response = {call.response_id: call for call in attempt.calls}
        calls = [by_response.get(_response_id(triplet)) for triplet in triplets]
        task_cut = any(call.task_cut for call in calls if call)
        if task_cut and self._cut_tasks == "mask":
            # The rollout keeps its votes: the trainer counts a reward once for each row.
            if self._merges:
                return [self._flagged()], 0, "task_cut"
            return [self._flagged()] * len(triplets), 0, "task_cut"

        turns = []
        for position, (triplet, call) in enumerate(zip(triplets, calls, strict=True)):
            prompt, reply = _ids(triplet)
            truncated = call is not None and call.outcome == "truncated"
            turns.append(TracedTurn(position, prompt, reply, truncated))
        if self._merges:
            rows = choose_rows(turns, self._max_prompt_tokens, split_at_cuts=self._split_at_cuts)
            triplets = [triplets[turn.position] for row in rows for turn in row]
            count = len(rows)
        else:
            count = sum(len(turn.prompt) <= self._max_prompt_tokens for turn in turns)
        if not count:
            return triplets or [self._flagged()], 0, "too_wide"
        return triplets, count, None

    def _flagged(self) -> Triplet:
        """The trainer drops an overlong prompt's row, but only after the advantages.

        The reward needs one response token to sit on. Id 0 is in every vocabulary.
        """
        prompt = {"token_ids": [0] * (self._max_prompt_tokens + 1)}
        return Triplet(prompt=prompt, response={"token_ids": [0]}, metadata={"is_drop": True})


def _ids(triplet: Triplet) -> tuple[list[int], list[int]]:
    prompt = triplet.prompt.get("token_ids") or ()
    reply = triplet.response.get("token_ids") or ()
    return list(prompt), list(reply)


def _response_id(triplet: Triplet) -> Any:
    return triplet.metadata.get("response_id")


def _is_real(triplet: Triplet, attempt: Attempt) -> bool:
    response_id = _response_id(triplet)
    # By its prefix too, in case the gateway that sent it is not among the client's.
    is_placeholder = str(response_id).startswith(tuple(ID_PREFIXES.values()))
    if is_placeholder or response_id in attempt.left_out:
        return False
    prompt, reply = _ids(triplet)
    return bool(prompt and reply)
