"""The breaker: a run that loses most of its rollouts must ask for a person."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from statistics import median_low
from typing import NamedTuple

from rollfit.gateway.episode import Loss

_WATCHED = 512  # rollouts
_FEWEST_JUDGED = 128

_REMEDIES: dict[Loss, str] = {
    "prompt_too_long": "raise the server's window and rollfit's --max-prompt-tokens, "
    "allow cuts with --truncate all, or shorten the system prompt and tool schemas",
    "task_cut": "raise the server's window and rollfit's --max-prompt-tokens, "
    "or filter overlong tasks out of the data",
    "bad_request": "fix the agent's requests; --on-bad-request error shows it each cause",
    "misconfigured": "restart the server with the flag that the calls' messages name",
}


class _Lost(NamedTuple):
    loss: Loss
    prompt_tokens: int | None


class Breaker:
    """Watches the latest training rollouts, and closes again at half the rate that opens it.

    Rollouts count as they arrive. A refusal is instant and a healthy call is slow, so counting
    them as they end would see a burst of refusals at the start of every step.
    """

    def __init__(self, max_rate: float) -> None:
        self.is_open = False
        self._max_rate = max_rate
        self._rollouts: OrderedDict[Hashable, _Lost | None] = OrderedDict()
        self._lost = 0

    def arrive(self, rollout: Hashable) -> None:
        if rollout not in self._rollouts:
            self._rollouts[rollout] = None
            if len(self._rollouts) > _WATCHED:
                _, oldest = self._rollouts.popitem(last=False)
                if oldest:
                    self._lost -= 1
            self._judge()

    def lose(self, rollout: Hashable, loss: Loss, prompt_tokens: int | None) -> None:
        self.arrive(rollout)
        if self._rollouts[rollout] is None:
            self._rollouts[rollout] = _Lost(loss, prompt_tokens)
            self._lost += 1
            self._judge()

    def reset(self) -> None:
        self._rollouts.clear()
        self._lost = 0
        self.is_open = False

    def explain(self) -> str:
        lost = [entry for entry in self._rollouts.values() if entry]
        if not lost:
            return "No recent rollout had a placeholder or a cut task."
        ((loss, count),) = Counter(entry.loss for entry in lost).most_common(1)
        sizes = [entry.prompt_tokens for entry in lost if entry.prompt_tokens]
        seen = ""
        if sizes:
            seen = f" Prompts had {min(sizes)} to {max(sizes)} tokens (median {median_low(sizes)})."
        return (
            f"rollfit's breaker is open: {len(lost)} of the last {len(self._rollouts)} training "
            f"rollouts had a placeholder or a cut task (--max-drop-rate is {self._max_rate:g}). "
            f"The commonest reason is {loss} ({count}).{seen} To fix it, {_REMEDIES[loss]}."
        )

    def _judge(self) -> None:
        if len(self._rollouts) >= _FEWEST_JUDGED:
            threshold = self._max_rate / 2 if self.is_open else self._max_rate
            self.is_open = self._lost / len(self._rollouts) > threshold
