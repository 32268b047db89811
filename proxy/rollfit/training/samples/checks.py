"""When a batch raises.

A rare bad turn must not stop a run, so it is masked and counted. But if an option that the user
has not stated takes the loss from over half of a batch, the job is of a kind for which no default
is right, and the user has to choose. Stating the option, either way, is the way on. Rollouts that
were dropped have the same rule, with `max_drop_rate` as their option.
"""

from collections import Counter
from collections.abc import Sequence

from rollfit.training.errors import UntrainableError
from rollfit.training.options import BatchOptions
from rollfit.training.samples.ledger import ledger_of
from rollfit.training.samples.members import Member, drop_counts
from rollfit.training.samples.verdicts import BY_REASON, VERDICTS

_HALF = 0.5
# These were never the policy's replies to its agent, or are in no group.
_NOT_AT_STAKE = ("judge", "superseded", "fragment", "cancelled", "server_fault", "no_reward")


def played(members: Sequence[Member]) -> list[Member]:
    """Those that the trainer did not cancel."""
    return [member for member in members if member.reason != "cancelled"]


def check_unstated_options(members: Sequence[Member], options: BatchOptions) -> None:
    """Raises UntrainableError. A `max_drop_rate` over a half raises this limit too."""
    members = played(members)
    most = max(_HALF, options.max_drop_rate)
    ledger = ledger_of(members)
    passed_over = list(_NOT_AT_STAKE)
    if options.other_models or options.model or all(each.rollout.model for each in members):
        passed_over.append("other_model")  # the user has said which model is trained
    at_stake = ledger.sampled - sum(ledger.untrained[reason] for reason in passed_over)
    for verdict in VERDICTS:
        reason, option = verdict.reason, verdict.option
        if option is None or getattr(options, option) is not None:
            continue
        tokens = 0 if reason in passed_over else ledger.untrained[reason]
        rollouts = sum(member.reason == reason for member in members)
        if tokens > most * at_stake or rollouts > most * len(members):
            way_on = "" if option == "conversations" else f' To go on so, set {option}="mask".'
            raise UntrainableError(
                f"{ledger.untrained[reason]} of {ledger.sampled} sampled tokens, and all those of "
                f"{rollouts} of {len(members)} rollouts, would train wrongly and carry no loss."
                f"{way_on}",
                {reason: sum(bool(member.untrained[reason]) for member in members)},
                len(members),
            )


def unasked_drops(members: Sequence[Member], options: BatchOptions) -> Counter[str]:
    """The dropped rollouts by reason, less those that a stated option drops."""
    drops = drop_counts(members)
    if options.failure_reward is None:
        del drops["no_reward"]
    for reason in drops.keys() & BY_REASON.keys():
        option = BY_REASON[reason].option
        if option is not None and getattr(options, option) is not None:
            del drops[reason]
    return drops
