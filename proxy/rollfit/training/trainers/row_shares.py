"""One weight for each rollout, under a loss that takes a mean within each sequence.

A trainer's sequence is a row, so a rollout with three rows would weigh three times as much as
another. With each row's advantage scaled by its share, the rows' means add up to the rollout's.
"""

from collections import Counter
from collections.abc import Hashable, Sequence


def row_shares(rollouts: Sequence[Hashable], loss_tokens: Sequence[int]) -> list[float]:
    """Each row's share of its rollout's tokens with loss. `rollouts` names each row's rollout."""
    rows = list(zip(rollouts, loss_tokens, strict=True))
    totals: Counter[Hashable] = Counter()
    for rollout, tokens in rows:
        totals[rollout] += tokens
    return [tokens / max(totals[rollout], 1) for rollout, tokens in rows]
