"""The checks and the metrics of a whole step, which a trainer may have read group by group."""

from collections import Counter
from collections.abc import Iterable

from rollfit.training.errors import UntrainableError, check_drop_rate
from rollfit.training.options import BatchOptions
from rollfit.training.plugin.player import AGENT_ERROR, FailedMember
from rollfit.training.samples import Member, Samples
from rollfit.training.samples.checks import unasked_drops


def joined(parts: Iterable[Samples], options: BatchOptions) -> Samples:
    return Samples([member for part in parts for member in part.members], options)


def check_step(step: Samples, options: BatchOptions) -> None:
    """Raise UntrainableError where a batch would, or if every play failed.

    An agent that raised by itself is no drop. A `max_drop_rate` of 1 turns these checks off.
    """
    members = step.members
    counted = [member for member in members if not _crashed_by_itself(member)]
    drops = unasked_drops(counted, options)
    if options.max_drop_rate < 1:
        _check_that_a_play_ended_well(step, drops)
    step.check()
    check_drop_rate(drops, len(members), options.max_drop_rate)
    if options.max_drop_rate == 1 or any(member.trainable for member in members):
        return
    if step.ledger.untrained["equal_rewards"] and len(step) == 0:
        return  # the user's choice, and the luck of one step
    problem = f"None of the {len(members)} rollouts has a token to train on."
    if errors := _agent_errors(step):
        problem += f" play raised {', '.join(sorted(errors))}: see the first of each in the log."
    reasons = Counter(member.reason for member in members if member.reason)
    raise UntrainableError(problem, reasons, len(members))


def step_metrics(step: Samples, metrics: dict[str, float] | None = None) -> dict[str, float]:
    """What a plug-in logs. `metrics` replaces the samples' own where a layout left rows out."""
    if metrics is None:
        metrics = step.metrics
    return metrics | {"rollfit/agent_errors": _agent_errors(step).total()}


def _check_that_a_play_ended_well(step: Samples, drops: Counter[str]) -> None:
    """Or else all have `failure_reward`, and the run would go on with no gradient."""
    members = step.members
    # A play that a server's fault ended says nothing about the agent.
    telling = [member for member in members if not member.server_fault]
    failed = [member for member in telling if isinstance(member, FailedMember)]
    if len(failed) < len(telling) or len(failed) <= len(members) / 2:
        return
    problem = (
        f"No play of this step returned a reward: play raised "
        f"{', '.join(sorted(_agent_errors(step)))}. Fix the agent, or set batch.max_drop_rate "
        f"to 1 to go on through such steps. The first failure, in rollout "
        f"{failed[0].rollout.rollout_id}:\n\n{failed[0].traceback}"
    )
    raise UntrainableError(problem, drops, len(members))


def _agent_errors(step: Samples) -> Counter[str]:
    errors = (member.rollout.metadata.get(AGENT_ERROR) for member in step.members)
    return Counter(filter(None, errors))


def _crashed_by_itself(member: Member) -> bool:
    error = member.rollout.metadata.get(AGENT_ERROR)
    if error == TimeoutError.__name__ and member.reason == "disconnected":
        return True  # an async play that is given up hangs up on its call
    return error is not None and member.reason in ("no_calls", "no_reward")
