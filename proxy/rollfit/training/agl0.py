"""The trace adapter for Agent Lightning 0.2 and 0.3."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, get_args

from agentlightning import Triplet, find_final_reward
from agentlightning.adapter import TracerTraceToTriplet, TraceToTripletBase

from rollfit.core.errors import ConfigError
from rollfit.core.placeholder import ID_PREFIXES
from rollfit.training.agl_attempt import Attempt, read_attempt
from rollfit.training.agl_trajectory import Turn, choose_rows
from rollfit.training.client import Client
from rollfit.training.errors import UntrainableError, check_drop_rate
from rollfit.training.options import CutTasks, finite

__all__ = ["Adapter"]

logger = logging.getLogger(__name__)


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
        if not isinstance(client, Client):
            raise ConfigError('Pass the gateways as rollfit.training.Client("http://HOST:8100").')
        if cut_tasks not in get_args(CutTasks):
            raise ConfigError(f"cut_tasks must be one of {get_args(CutTasks)}, not {cut_tasks!r}.")
        check_drop_rate({}, 0, max_drop_rate)
        self._client, self._inner = client, inner or TracerTraceToTriplet()
        self._overflow_reward = finite(overflow_reward, "overflow_reward")
        self._cut_tasks, self._split_at_cuts = cut_tasks, split_at_cuts
        try:
            aggregator = config.agentlightning.get("trace_aggregator", {})  # 0.2 has none
            self._merges = aggregator.get("level") == "trajectory"
            self._max_prompt_tokens: int = (
                aggregator.trajectory_max_prompt_length
                if self._merges
                else config.data.max_prompt_length
            )
            policy = config.actor_rollout_ref
            rollouts = config.data.train_batch_size * policy.rollout.n
            self._step = _Step(rollouts, policy.actor.ppo_mini_batch_size, max_drop_rate)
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
        turns = [triplet for triplet in triplets if _is_sample(triplet, attempt)]
        reason = attempt.refusal
        if reason is None and triplets and not turns:
            reason = "ids_missing" if attempt.calls else "no_calls"

        # The trainer takes the last reward among the triplets, whichever call it came with.
        rewards = [triplet.reward for triplet in triplets if triplet.reward is not None]
        reward = rewards[-1] if rewards else find_final_reward(source) if reason else None
        if reward is None and reason == "prompt_too_long":
            reward = self._overflow_reward

        if reward is None and reason:
            turns, rows = [], 0  # the trainer would make up a reward for somebody else's fault
        elif attempt.is_validation:
            rows = 0
        else:
            turns, rows, no_loss = self._for_training(turns, attempt)
            reason = reason or no_loss
        if reason:
            logger.warning("Rollout %s: %s; %d rows to train on.", rollout_id, reason, rows)
        if not attempt.is_validation:
            self._step.add(reason, rows)
        if reward is None and not turns:
            return []
        *earlier, last = turns or [self._flagged()]
        return [*earlier, last.model_copy(update={"reward": reward})]

    def _for_training(
        self, triplets: list[Triplet], attempt: Attempt
    ) -> tuple[list[Triplet], int, str | None]:
        """The triplets to hand over, the rows that will carry loss, and the reason if none will."""
        if not triplets:
            return [], 0, None
        replies = {call.response_id: call for call in attempt.calls}
        calls = [replies.get(triplet.metadata.get("response_id")) for triplet in triplets]
        if self._cut_tasks == "mask" and any(call and call.task_cut for call in calls):
            return [self._flagged()] * (1 if self._merges else len(triplets)), 0, "task_cut"
        turns = [
            Turn(position, *_ids(triplet), call is not None and call.outcome == "truncated")
            for position, (triplet, call) in enumerate(zip(triplets, calls, strict=True))
        ]
        if self._merges:
            rows = choose_rows(turns, self._max_prompt_tokens, split_at_cuts=self._split_at_cuts)
            triplets = [triplets[turn.position] for row in rows for turn in row]
            count = len(rows)
        else:
            count = sum(len(turn.prompt) <= self._max_prompt_tokens for turn in turns)
        return triplets or [self._flagged()], count, None if count else "too_wide"

    def _flagged(self) -> Triplet:
        """The trainer drops an overlong prompt's row, but only after the advantages.

        The reward needs one response token to sit on. Id 0 is in every vocabulary.
        """
        prompt = {"token_ids": [0] * (self._max_prompt_tokens + 1)}
        return Triplet(prompt=prompt, response={"token_ids": [0]}, metadata={"is_drop": True})


class _Step:
    """The last step's worth of rollouts. An adapter is not told where a step begins."""

    def __init__(self, rollouts: int, mini_batch_size: int, max_drop_rate: float) -> None:
        self._latest: deque[tuple[str | None, int]] = deque(maxlen=rollouts)
        self._size, self._least_rows, self._max_drop_rate = rollouts, mini_batch_size, max_drop_rate

    def add(self, reason: str | None, rows: int) -> None:
        self._latest.append((reason, rows))
        counts = Counter(reason for reason, _ in self._latest if reason)
        check_drop_rate(counts, self._size, self._max_drop_rate)
        total = sum(rows for _, rows in self._latest)
        if len(self._latest) == self._size and total < self._least_rows:
            problem = (
                f"The last {self._size} rollouts left {total} rows to train on, and the trainer "
                f"needs ppo_mini_batch_size={self._least_rows} for a step."
            )
            raise UntrainableError(problem, counts, self._size)


def _ids(triplet: Triplet) -> tuple[list[int], list[int]]:
    prompt, reply = (part.get("token_ids") or () for part in (triplet.prompt, triplet.response))
    return list(prompt), list(reply)


def _is_sample(triplet: Triplet, attempt: Attempt) -> bool:
    response_id = triplet.metadata.get("response_id")
    # By its prefix too, in case the gateway that sent it is not among the client's.
    is_placeholder = str(response_id).startswith(tuple(ID_PREFIXES.values()))
    return all(_ids(triplet)) and not is_placeholder and response_id not in attempt.left_out
