"""What can go wrong on the trainer's side, and the drop-rate check."""

from collections import Counter
from collections.abc import Mapping

from rollfit.core.errors import ConfigError, RollfitError

_UPSTREAM = "check the upstream's health and log"
REMEDIES = {
    "prompt_too_long": "raise --max-prompt-tokens and the window, or shorten the system prompt "
    "and tool schemas",
    "task_cut": "raise --max-prompt-tokens and the window, or filter out the longest tasks, or set "
    'cut_tasks="keep"',
    "too_wide": "give the batch widths no smaller than the gateway's --max-prompt-tokens and "
    "--max-response-tokens",
    "reply_cut": "raise the reply's token limit, or keep cut replies",
    "bad_request": "fix the agent's request; each call's record holds the server's message",
    "misconfigured": "start the server with the flag that the gateway's log names",
    "upstream_error": _UPSTREAM,
    "bad_output": _UPSTREAM,
    "aborted": "pause the gateway before updating weights or stopping it, so that the calls in "
    "flight can end",
    "gateway_full": "raise --max-in-flight or --max-body-bytes, as the call's record says, or add "
    "a sidecar",
    "gateway_fault": "rollfit itself failed; see the cause in the gateway's log",
    "outage": "the gateway stopped, stood still or could not write its store, or a server hung; "
    "see the gateway's log",
    "timeout": "raise --timeout, or lower the load",
    "disconnected": "raise the agent's own timeout, lower the load, or pause for less time",
    "ids_missing": "use vLLM 0.10.2 or SGLang 0.5.17, or later, with nothing in between that "
    "strips token ids",
    "logprobs_missing": "let logprobs through from the server, or build the batch without logprobs",
    "no_reward": "finish each rollout with a reward, or set failure_reward to a number",
    "no_calls": "give each agent its rollout's base URL, and finish it under the same ids",
    "other_model": 'name the policy with model=, or train on every model with other_models="keep"',
    "saw_media": 'if the trainer supplies the media itself, set media="keep"',
    "unknown_token": "check that the server, the gateway and the trainer have one vocabulary, or "
    'set unknown_tokens="keep"',
    "impossible_logprobs": 'check the weights, or set impossible_logprobs="keep"',
    "raw_logprobs": "start vLLM with --logprobs-mode processed_logprobs, or SGLang without "
    'SGLANG_RETURN_ORIGINAL_LOGPROB; if no loss reads the logprobs, set raw_logprobs="keep"',
    "simulated_user": "two conversations answer each other: call the simulated user at its "
    'rollout\'s judge_url, or train on both sides with conversations="all"',
    "restarted_replica": "give a server that restarts the trainer's weights, and resume; if it "
    'loads them by itself, set restarted_replicas="keep"',
    "cancelled": "let more rollouts end before the rest are cancelled",
    "side_conversation": 'set conversations="all"',
    "abandoned": 'set conversations="all"',
    "not_selected": "let the predicate in conversations= keep main conversations",
    "forced_tokens": 'let the agent sample freely, or set forced_tokens="keep"',
    "other_sampling": "pin the trainer's sampling on each rollout, or give the batch the agents' "
    'as sampling=, or set other_sampling="keep"',
    "stale_weights": "raise max_staleness, or let fewer rollouts span a weight update",
    "equal_rewards": 'use tasks that the policy solves only at times, or set equal_rewards="keep"',
}


class GatewayError(RollfitError):
    """A gateway could not be reached, or refused a request of the training client."""


class TurnRewardsError(ConfigError):
    """They fit no turns, so their rollout was finished without them."""


class UntrainableError(RollfitError):
    """Too many rollouts were dropped or masked, or none has a token to train on.

    `counts` holds the dropped rollouts by reason, out of `total` rollouts.
    """

    def __init__(self, problem: str, counts: Mapping[str, int], total: int) -> None:
        # All three go into `args`, so the error survives pickling on its way out of a Ray task.
        super().__init__(problem, dict(counts), total)
        self.counts = {reason: count for reason, count in counts.items() if count}
        self.total = total

    def __str__(self) -> str:
        lines = [self.args[0]]
        for reason, count in Counter(self.counts).most_common():
            remedy = REMEDIES.get(reason, "see `rollfit report`")
            lines.append(f"  {reason}: {count} ({remedy})")
        return "\n".join(lines)


class LogprobError(RollfitError):
    """The trainer's logprobs are not the server's. `cause` names the likely reason."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message, cause)
        self.cause = cause

    def __str__(self) -> str:
        return str(self.args[0])


def check_drop_rate(counts: Mapping[str, int], total: int, max_drop_rate: float = 0.5) -> None:
    """Raise UntrainableError if more than `max_drop_rate` of `total` rollouts were dropped.

    `counts` names each dropped rollout once, by its reason. A rate of 1 turns the check off.
    """
    if not 0 <= max_drop_rate <= 1:
        raise ConfigError(f"max_drop_rate is a share from 0 to 1, not {max_drop_rate}.")
    dropped = sum(counts.values())
    if total and dropped / total > max_drop_rate:
        problem = (
            f"{dropped} of {total} rollouts were dropped, more than the {max_drop_rate:.0%} "
            "that max_drop_rate allows."
        )
        raise UntrainableError(problem, counts, total)
