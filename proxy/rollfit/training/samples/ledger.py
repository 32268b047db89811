"""Where every sampled token went: it carries loss, or it is counted under one reason."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rollfit.training.errors import REMEDIES
from rollfit.training.samples.members import Member
from rollfit.training.samples.verdicts import VERDICTS

logger = logging.getLogger("rollfit.training")

_NOTABLE = 0.05  # of the sampled tokens, less the judges'
ADVICE = REMEDIES | {
    "unknown_mode": "upgrade rollfit on the trainer's side",
    "superseded": "raise the agent's own timeout, so that its SDK sends less again",
    "fragment": "see which calls were dropped in `rollfit report`",
    "server_fault": 'see the drops in `rollfit report`, or set server_faults="keep"',
    "reply_cut": 'raise the reply\'s token limit, or set cut_replies="keep"',
    "logprobs_missing": "let logprobs through from the server, or set logprobs=False",
    "past_stop": "upgrade a server whose ids run on behind a stop string, or allow parallel calls",
    "too_wide": "raise max_prompt_tokens and max_response_tokens",
    "row_left_out": "under TRL, which takes one row a rollout, use EveryRowTrainer or see "
    "rollfit/prefix_breaks/ for why there are more; under verl, these are the surplus "
    "groups of filter_groups",
}
_warned: set[str] = set()


class Ledger(NamedTuple):
    sampled: int
    trained: int
    untrained: Counter[str]

    def metrics(self) -> dict[str, float]:
        reasons = [verdict.reason for verdict in VERDICTS]
        return {
            "tokens/sampled": self.sampled,
            "tokens/trained": self.trained,
            **{f"tokens/untrained/{reason}": self.untrained[reason] for reason in reasons},
        }

    def leaving_out(self, tokens: int) -> "Ledger":
        """After a layout has left out rows with this many tokens of loss."""
        untrained = self.untrained + Counter(row_left_out=tokens)
        return Ledger(self.sampled, self.trained - tokens, untrained)

    def warn(self) -> None:
        """Of each reason that takes a notable share, once in a process. A judge is no loss."""
        expected = self.sampled - self.untrained["judge"]
        for reason, tokens in self.untrained.items():
            if reason != "judge" and tokens and tokens >= _NOTABLE * expected:
                warn_once(
                    reason,
                    f"{tokens} of {expected} sampled tokens ({tokens / expected:.0%}) carry no "
                    f"loss because of {reason}: {ADVICE[reason]}. Later batches show this only "
                    f"in rollfit/tokens/untrained/{reason}.",
                )


def ledger_of(members: Sequence[Member]) -> Ledger:
    untrained: Counter[str] = Counter()
    for member in members:
        untrained.update(member.untrained)
    return Ledger(
        sampled=sum(member.sampled for member in members),
        trained=sum(row.loss_tokens for member in members for row in member.rows),
        untrained=untrained,
    )


def warn_once(kind: str, message: str) -> None:
    if kind not in _warned:
        _warned.add(kind)
        logger.warning(message)
