"""Where every sampled token went: it carries loss, or it is counted under one reason."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rollfit.training.errors import log
from rollfit.training.samples.scoring import ScoredRollout
from rollfit.training.samples.verdicts import VERDICTS, remedy_for

_NOTABLE = 0.05  # a reason that takes this share of the sampled tokens gets a warning
_warned: set[str] = set()  # the reasons of which this process has warned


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

    def plus(self, other: "Ledger") -> "Ledger":
        untrained = self.untrained + other.untrained
        return Ledger(self.sampled + other.sampled, self.trained + other.trained, untrained)

    def leaving_out(self, tokens: int) -> "Ledger":
        """After a layout has left out rows with this many tokens of loss."""
        untrained = self.untrained + Counter(row_left_out=tokens)
        return Ledger(self.sampled, self.trained - tokens, untrained)

    def warn(self) -> None:
        """Log each reason that takes a notable share of the tokens, once in a process."""
        expected = self.sampled - self.untrained["judge"]  # nobody expects loss on a judge's tokens
        for reason, tokens in self.untrained.items():
            is_notable = tokens > 0 and tokens >= _NOTABLE * expected
            if is_notable and reason != "judge" and reason not in _warned:
                _warned.add(reason)
                log.warning(
                    f"{tokens} of {expected} sampled tokens ({tokens / expected:.0%}) carry no "
                    f"loss because of {reason}: {remedy_for(reason)}. Later batches show this only "
                    f"in rollfit/tokens/untrained/{reason}."
                )


def ledger_of(rollouts: Sequence[ScoredRollout]) -> Ledger:
    untrained: Counter[str] = Counter()
    for scored in rollouts:
        untrained.update(scored.untrained)
    return Ledger(
        sampled=sum(scored.sampled for scored in rollouts),
        trained=sum(row.loss_tokens for scored in rollouts for row in scored.rows),
        untrained=untrained,
    )
