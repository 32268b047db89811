"""The checks and the metrics of a whole step, which a trainer may have read group by group."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from rollfit.training.options import BatchOptions
from rollfit.training.plugin.player import AGENT_ERROR, FailedRollout
from rollfit.training.samples import Samples, ScoredRollout
from rollfit.training.samples.checks import UntrainableError, check_drop_rate, unasked_drops
from rollfit.training.samples.metrics import validation_metrics
from rollfit.training.samples.scoring import drop_counts


def joined(parts: Iterable[Samples], options: BatchOptions) -> Samples:
    """The samples of several groups, as those of one step."""
    return Samples([scored for part in parts for scored in part.rollouts], options)


def check_step(step: Samples, options: BatchOptions) -> None:
    """Raise UntrainableError where a batch would, if too many tries failed, or if every play did.

    An agent that raised by itself is no drop. A `max_drop_rate` of 1 turns these checks off.
    """
    _check_failed_tries(step.tries, options.max_drop_rate)
    rollouts = step.rollouts
    counted = [scored for scored in rollouts if not _crashed_by_itself(scored)]
    drops = unasked_drops(counted, options)
    if options.max_drop_rate < 1:
        _check_that_a_play_ended_well(step, drops)
    step.check()
    check_drop_rate(drops, len(rollouts), options.max_drop_rate)
    if options.max_drop_rate == 1 or any(scored.trainable for scored in rollouts):
        return
    if step.ledger.untrained["equal_rewards"] and len(step) == 0:
        return  # the user's choice, and the luck of one step
    problem = f"None of the {len(rollouts)} rollouts has a token to train on."
    if errors := _agent_errors(step):
        problem += f" play raised {', '.join(sorted(errors))}: see the first of each in the log."
    reasons = Counter(scored.reason for scored in rollouts if scored.reason)
    raise UntrainableError(problem, reasons, len(rollouts))


def step_metrics(step: Samples, metrics: dict[str, float] | None = None) -> dict[str, float]:
    """What a plug-in logs. `metrics` replaces the samples' own where a layout left rows out."""
    if metrics is None:
        metrics = step.metrics
    return metrics | {"rollfit/agent_errors": _agent_errors(step).total()}


def evaluation_metrics(rollouts: Iterable[ScoredRollout]) -> dict[str, float]:
    """What a plug-in logs for the rollouts that `Player.validated` gave it."""
    return validation_metrics(rollouts)


def row_shares(rollouts: Sequence[Hashable], loss_tokens: Sequence[int]) -> list[float]:
    """Each row's share of its rollout's tokens with loss. `rollouts` names each row's rollout.

    Under a loss that takes a mean within each row, a rollout with three rows would weigh three
    times as much as another. With each row's advantage scaled by its share, every rollout weighs
    the same. Rows of one rollout with 30 and 10 tokens get 0.75 and 0.25.
    """
    rows = list(zip(rollouts, loss_tokens, strict=True))
    totals: Counter[Hashable] = Counter()
    for rollout, tokens in rows:
        totals[rollout] += tokens
    return [tokens / max(totals[rollout], 1) for rollout, tokens in rows]


def _check_failed_tries(tries: Sequence[ScoredRollout], max_drop_rate: float) -> None:
    """Replays keep the groups full, so this counts every try."""
    failed = [scored for scored in tries if scored.is_failed_try]
    if len(failed) <= max_drop_rate * len(tries):
        return
    problem = (
        f"{len(failed)} of this step's {len(tries)} tries ended in a fault of the environment, a "
        f"server or a gateway, more than the {max_drop_rate:.0%} that max_drop_rate allows."
    )
    raised = [scored for scored in failed if isinstance(scored, FailedRollout)]
    if raised:
        first = raised[0]
        problem += (
            f" The first failure, in rollout {first.rollout.rollout_id}:\n\n{first.traceback}"
        )
    raise UntrainableError(problem, drop_counts(failed), len(tries))


def _check_that_a_play_ended_well(step: Samples, drops: Counter[str]) -> None:
    """Raise if every play failed: all would get `failure_reward`, and so no gradient."""
    rollouts = step.rollouts
    # A play that another's fault ended says nothing about the agent.
    telling = [each for each in rollouts if not (each.server_fault or each.is_failed_try)]
    failed = [scored for scored in telling if isinstance(scored, FailedRollout)]
    if len(failed) < len(telling) or len(failed) <= len(rollouts) / 2:
        return
    problem = (
        f"No play of this step returned a reward: play raised "
        f"{', '.join(sorted(_agent_errors(step)))}. Fix the agent, or set batch.max_drop_rate "
        f"to 1 to go on through such steps. The first failure, in rollout "
        f"{failed[0].rollout.rollout_id}:\n\n{failed[0].traceback}"
    )
    raise UntrainableError(problem, drops, len(rollouts))


def _agent_errors(step: Samples) -> Counter[str]:
    """An agent that died of a server's fault is not at fault."""
    blamed = (scored for scored in step.rollouts if not scored.is_failed_try)
    errors = (scored.rollout.metadata.get(AGENT_ERROR) for scored in blamed)
    return Counter(filter(None, errors))


def _crashed_by_itself(scored: ScoredRollout) -> bool:
    error = scored.rollout.metadata.get(AGENT_ERROR)
    if error == TimeoutError.__name__ and scored.reason == "disconnected":
        return True  # an async play that is given up hangs up on its call
    return error is not None and scored.reason in ("no_calls", "no_reward")
