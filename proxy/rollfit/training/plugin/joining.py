"""Join each rollout's rows, for a trainer's code that takes each row for a whole rollout.

A rollout's tokens with loss are laid end to end, in the order in which they were sampled. The
trainer's estimator runs on those, and its results are cut back into rows:

    row 0     a a . . d d      turns 0 and 3 of the main conversation, with a tool's result between
    row 1     b b . c          turns 1 and 2, a sub-agent's
    joined    a a b b c d d

This needs torch, so the package does not import it.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch


class Join:
    """Where each rollout's tokens with loss are among the tokens of a batch's rows."""

    def __init__(
        self,
        rollouts: Sequence[Sequence[int]],
        masks: Sequence[torch.Tensor],
        turns: Sequence[Sequence[tuple[int, int]]],
    ) -> None:
        """`rollouts` lists each one's rows, and may leave out rows that are only padding.

        The others are by row. `turns` has each turn's place and its number of tokens with loss.
        """
        self._row_lengths = [len(mask) for mask in masks]
        starts = list(accumulate(self._row_lengths, initial=0))
        self._places = []  # for each rollout, the turn of each of its joined tokens
        positions = []
        for rows in rollouts:
            in_rows = torch.cat([starts[row] + masks[row].nonzero().flatten() for row in rows])
            its_turns = torch.tensor(
                [turn for row in rows for turn in turns[row]], dtype=torch.long
            )
            places, tokens = its_turns.view(-1, 2).T
            in_order = places.repeat_interleave(tokens).sort(stable=True)
            self._places.append(in_order.values)
            positions.append(in_rows[in_order.indices])
        self._positions = torch.cat(positions)
        lengths = torch.tensor([len(each) for each in positions])
        # One line for each rollout. One with no loss keeps a masked place, for its reward.
        self.mask = torch.arange(max(int(lengths.max()), 1)) < lengths[:, None]

    def joined(self, rows: Sequence[torch.Tensor]) -> torch.Tensor:
        tokens = torch.cat(list(rows))[self._positions]
        return tokens.new_zeros(self.mask.shape).masked_scatter(self.mask, tokens)

    def in_rows(self, joined: torch.Tensor) -> list[torch.Tensor]:
        """Tokens with no loss get 0."""
        tokens = joined.new_zeros(sum(self._row_lengths))
        tokens[self._positions] = joined[self.mask]
        return list(tokens.split(self._row_lengths))

    def token_rewards(
        self, rewards: Sequence[float], turn_rewards: Sequence[Sequence[tuple[int, float]]]
    ) -> torch.Tensor:
        """From each rollout's `Sample.reward` and `Sample.turn_rewards`.

        A turn's reward goes on the latest token with loss, and the rest on the very last.
        """
        joined = torch.zeros(self.mask.shape)
        for line, places, rest, of_turns in zip(
            joined, self._places, rewards, turn_rewards, strict=True
        ):
            for place, reward in of_turns:
                tokens_so_far = int((places <= place).sum())
                line[max(tokens_so_far - 1, 0)] += reward
                rest -= reward
            line[max(len(places) - 1, 0)] += rest
        return joined
