"""The cut planner: where a history is cut, so that later turns get the same cut.

What may live here
------------------
Arithmetic on estimated sizes, and nothing else. This file sees no message and no text, and keeps
nothing between requests. `estimates` supplies the sizes, `trim` applies the plan to the messages,
and `chat` counts the result exactly.

Theory of operation
-------------------
An agent sends its whole history on every turn. Cutting just enough would change the start of the
prompt each time, which empties the server's prefix cache and keeps a trainer from merging turns
into one row. So a cut must go deep, and later turns must repeat it, on a sidecar that may never
have seen this rollout.

The request holds all that is needed, since every earlier request is a prefix of it. The planner
replays the history exchange by exchange. Each time the size passes the *high mark*, it makes the
cut that that turn was given, down to about the *low mark*. The plan is the last of those cuts.

Everything rests on one rule: **a cut depends only on the exchanges up to the one that caused it.**
A longer history therefore replays the same cuts, and differs only at its end.

A cut gives up, in this order:

1. the tool results of the oldest exchanges that stay, in at most half of them;
2. as few of the oldest exchanges as will do, though never the latest exchange or the one with the
   latest user message;
3. the middles of the texts of those two, only if the size is still over the high mark.

A worked example
----------------
The high mark is 2,400, so the low mark is 1,600, and a cut aims a little over it, at 1,675 (see
`_target`). The opening is 300. Each exchange is 300, and is 250 less without its tool results.

    exchange   size    what happens                                       sent
    0 to 6     2,400   nothing                                            2,400
    7          2,700   0 is removed, and 1 to 3 lose their results        1,650
    8          1,950   the same cut                                       1,950
    9          2,250   the same cut                                       2,250
    10         2,550   0 to 3 are removed, and 4 to 6 lose their results  1,650

At exchange 7, keeping all eight and omitting four results would leave 1,700, which misses the aim,
so one exchange goes. The prompts of 8 and 9 extend that of 7.

Now let exchange 11 be 3,000. With all the others removed the size is still 3,300, so the plan also
asks for 1,625 to come out of that exchange's texts.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple


class ExchangeSize(NamedTuple):
    """All that the planner knows of an exchange, in estimated tokens."""

    total: float
    instructions: float  # system and developer messages, which stay when the exchange is removed
    result_saving: float  # what it loses when its tool results are replaced by the marker
    has_user: bool


class Plan(NamedTuple):
    """One cut. It names exchanges by their index, and leaves those after `made_at` as they are."""

    made_at: int  # the exchange that caused it
    keep_from: int  # exchanges before this one are removed, unless protected
    omit_results: range  # the exchanges that lose their tool results
    protected: frozenset[int]  # `made_at`, and the exchange with the latest user message by then
    excess: float  # tokens still to come out of the texts of the protected exchanges
    size: float  # of the prompt through `made_at`, after the cut

    def removes(self, index: int) -> bool:
        return index < self.keep_from and index not in self.protected


def low_mark(high_mark: float, fixed: float) -> float:
    """Two thirds of the high mark, or halfway up from what cannot be cut, if that is more.

    The last third is what turns fill between cuts: a lower mark would cut less often, but show
    the model less. Halfway keeps some history when the fixed part alone nears two thirds.
    """
    return max(high_mark * 2 / 3, (high_mark + fixed) / 2)


class Planner:
    def __init__(
        self, exchanges: Sequence[ExchangeSize], cuttable: Callable[[frozenset[int]], float]
    ) -> None:
        """`cuttable` gives the most that can come out of the texts of some exchanges.

        It is a function because it is costly, and few cuts need it.
        """
        self._exchanges = exchanges
        self._cuttable = cuttable
        # With running sums, the size of any cut takes constant time.
        self._total_before = _running_sums(each.total for each in exchanges)
        self._instructions_before = _running_sums(each.instructions for each in exchanges)
        self._saving_before = _running_sums(each.result_saving for each in exchanges)

    def plan(self, opening: float, high_mark: float, *, force: bool = False) -> Plan | None:
        """The last cut of the replay, if any. With `force`, the latest exchange makes one."""
        plan = None
        size = opening
        latest_user = None
        last = len(self._exchanges) - 1
        for index, exchange in enumerate(self._exchanges):
            size += exchange.total
            if exchange.has_user:
                latest_user = index
            if size > high_mark or (force and index == last):
                plan = self._cut(index, latest_user, opening, high_mark)
                size = plan.size
        return plan

    def _cut(self, made_at: int, latest_user: int | None, opening: float, high_mark: float) -> Plan:
        """The lightest cut of the exchanges through `made_at` that reaches the target."""
        end = made_at + 1
        target = self._target(made_at, opening, high_mark)

        def size_after(keep_from: int, omitted: int) -> float:
            size = opening + self._instructions_before[keep_from]
            size = size + self._total_before[end] - self._total_before[keep_from]
            if latest_user is not None and latest_user < keep_from:
                spared = self._exchanges[latest_user]
                size += spared.total - spared.instructions
            saving = self._saving_before[keep_from + omitted] - self._saving_before[keep_from]
            return size - saving

        def most_omitted(keep_from: int) -> int:
            # Half, or a long rollout would fill the window with calls whose results are gone.
            return (end - keep_from) // 2

        keep_from = _least(made_at, lambda i: size_after(i, most_omitted(i)) <= target)
        omitted = _least(most_omitted(keep_from), lambda n: size_after(keep_from, n) <= target)
        size = size_after(keep_from, omitted)

        protected = frozenset([made_at])
        if latest_user is not None:
            protected |= {latest_user}

        excess = 0.0
        if size > high_mark:
            excess = size - target
            size -= min(excess, self._cuttable(protected))

        omit_results = range(keep_from, keep_from + omitted)
        return Plan(made_at, keep_from, omit_results, protected, excess, size)

    def _target(self, made_at: int, opening: float, high_mark: float) -> float:
        """The size to cut to: half an exchange over the low mark.

        Exchanges go whole, so a cut lands up to one exchange under its target, and this way it
        lands on the low mark on average. The latest exchange stands for a typical one, up to a
        sixteenth of the high mark, so that a huge one cannot use up the room between the marks.
        """
        typical_exchange = min(self._exchanges[made_at].total, high_mark / 16)
        target = low_mark(high_mark, opening) + typical_exchange / 2
        return min(high_mark, target)


def _running_sums(values: Iterable[float]) -> list[float]:
    """Entry i is the sum of the values before the i-th."""
    return [0.0, *accumulate(values)]


def _least(most: int, is_enough: Callable[[int], bool]) -> int:
    """The least number from 0 that is enough, by bisection, or else `most`."""
    return bisect_left(range(most), True, key=is_enough)
