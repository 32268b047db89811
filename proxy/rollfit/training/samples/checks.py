"""When a batch raises.

A rare bad turn must not stop a run, so it is masked and counted. But if an option that the user
has not stated takes the loss from over half of a batch, the job is of a kind for which no default
is right, and the user has to choose. Stating the option, either way, is the way on. Rollouts that
were dropped have the same rule, with `max_drop_rate` as their option.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from rollfit.core.errors import ConfigError, RollfitError
from rollfit.training.options import BatchOptions
from rollfit.training.samples.ledger import ledger_of
from rollfit.training.samples.scoring import ScoredRollout, drop_counts
from rollfit.training.samples.verdicts import BY_REASON, VERDICTS, remedy_for

_HALF = 0.5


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
            lines.append(f"  {reason}: {count} ({remedy_for(reason)})")
        return "\n".join(lines)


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


def played(rollouts: Sequence[ScoredRollout]) -> list[ScoredRollout]:
    """The rollouts that the trainer did not cancel."""
    return [scored for scored in rollouts if scored.reason != "cancelled"]


def check_unstated_options(rollouts: Sequence[ScoredRollout], options: BatchOptions) -> None:
    """Raise UntrainableError if an option that the user has not set masks most of the batch.

    "Most" is over half of the tokens or of the rollouts, or over `max_drop_rate` if that is higher.
    """
    rollouts = [scored for scored in played(rollouts) if not scored.is_failed_try]
    most = max(_HALF, options.max_drop_rate)
    ledger = ledger_of(rollouts)
    passed_over = [verdict.reason for verdict in VERDICTS if not verdict.at_stake]
    if options.other_models or options.model or all(each.rollout.model for each in rollouts):
        passed_over.append("other_model")  # the user has said which model is trained
    at_stake = ledger.sampled - sum(ledger.untrained[reason] for reason in passed_over)
    for verdict in VERDICTS:
        reason, option = verdict.reason, verdict.option
        if option is None or getattr(options, option) is not None:
            continue
        lost_tokens = 0 if reason in passed_over else ledger.untrained[reason]
        lost_rollouts = sum(scored.reason == reason for scored in rollouts)
        if lost_tokens > most * at_stake or lost_rollouts > most * len(rollouts):
            way_on = "" if option == "conversations" else f' To go on so, set {option}="mask".'
            affected = sum(bool(scored.untrained[reason]) for scored in rollouts)
            raise UntrainableError(
                f"{ledger.untrained[reason]} of {ledger.sampled} sampled tokens, and all those of "
                f"{lost_rollouts} of {len(rollouts)} rollouts, would train wrongly and carry no "
                f"loss.{way_on}",
                {reason: affected},
                len(rollouts),
            )


def unasked_drops(rollouts: Sequence[ScoredRollout], options: BatchOptions) -> Counter[str]:
    """Count the dropped rollouts by reason, less those that the user asked for with an option."""
    drops = drop_counts(rollouts)
    if options.failure_reward is None:
        del drops["no_reward"]
    for reason in drops.keys() & BY_REASON.keys():
        option = BY_REASON[reason].option
        if option is not None and getattr(options, option) is not None:
            del drops[reason]
    return drops
