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
A longer history therefore replays the same cuts, and differs only at its end. The one exception is
a conversation's first tool message, which shows that its user messages were a person's all along.

A cut gives up, in this order:

1. as few of the oldest images as will do, though not the latest exchange's;
2. the tool results of the oldest exchanges that stay, in at most half of them;
3. as few of the oldest exchanges as will do, though never the latest exchange or the one with the
   latest user message. Their user messages stay behind, as far as `_Spared` has room for them;
4. the middles of the texts of those two, only if the size is still over the high mark. A person's
   words are left whole if the other texts can give enough. If even that is too little, the latest
   exchange's images go, but for its last.

A limit on the number of images has a high and a low mark of its own. Passing it costs only images.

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

Or let exchange 0 end in a person's message, which takes 100 of its 300, and let another follow in
exchange 7. The first stays behind when 0 is removed. That would leave 1,750, so 1 is removed too,
and 2 to 4 lose their results, which leaves 1,450.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from itertools import accumulate
from typing import NamedTuple

# The most that can come out of the texts of some exchanges, with or without their user messages.
# It is a function because it is costly, and few cuts need it.
Cuttable = Callable[[frozenset[int], bool], float]


# In a conversation with tool messages, user messages are a person's words. Those that are spared
# may take all the room but this share, which is kept for the exchanges that must stay.
_SHARE_OF_PROTECTED = 1 / 4
# Without tool messages they may be observations, which must not crowd out the recent exchanges.
_SHARE_OF_OBSERVATIONS = 1 / 2
# Then only one that is clearly shorter than the mean is spared. Among equals, the recent ones
# are worth more, and those are kept with their replies.
_SHORT = 0.8
# A person's first few messages say who they are and what they want, and are not said again. So
# they rank as if they were this much shorter, which still lets a long paste go before the rest.
_INTRODUCTIONS = 3
_INTRODUCTION_WEIGHT = 1 / 3


class ExchangeSize(NamedTuple):
    """All that the planner knows of an exchange, in estimated tokens."""

    total: float  # with the marker for each of its images
    result_saving: float  # what it loses when its tool results are replaced by the marker
    user_turns: float  # what its user messages take if they stay behind; 0 if it has none
    images: Sequence[float] = ()  # what each takes beyond that


class Plan(NamedTuple):
    """One cut. It names exchanges by their index, and leaves those after `made_at` as they are."""

    made_at: int  # the exchange that caused it
    keep_from: int  # exchanges before this one are removed, unless protected
    omit_results: range  # the exchanges that lose their tool results
    protected: frozenset[int]  # `made_at`, and the exchange with the latest user message by then
    size: float  # of the prompt through `made_at`, after the cut
    excess: float = 0.0  # tokens still to come out of the texts of the protected exchanges
    shortens_users: bool = False  # whether their user messages are among those texts
    spared: frozenset[int] = frozenset()  # the removed exchanges whose user messages stay
    omit_images: int = 0  # how many of the history's images go, oldest first

    def removes(self, index: int) -> bool:
        return index < self.keep_from and index not in self.protected


class ImageLimit(NamedTuple):
    most: int  # in a prompt
    in_opening: int


def low_mark(high_mark: float, fixed: float) -> float:
    """Two thirds of the high mark, or halfway up from what cannot be cut, if that is more.

    The last third is what turns fill between cuts: a lower mark would cut less often, but show
    the model less. Halfway keeps some history when the fixed part alone nears two thirds.
    """
    return max(high_mark * 2 / 3, (high_mark + fixed) / 2)


class Planner:
    def __init__(
        self, exchanges: Sequence[ExchangeSize], cuttable: Cuttable, *, from_person: bool
    ) -> None:
        """`from_person` says that user messages are a person's words, and not observations."""
        self.exchanges = exchanges
        self.cuttable = cuttable
        self.from_person = from_person
        # With running sums, the size of any cut takes constant time.
        self.total_before = _running_sums(each.total for each in exchanges)
        self.saving_before = _running_sums(each.result_saving for each in exchanges)
        self.images_before = [0, *accumulate(len(each.images) for each in exchanges)]
        self.size_of_images = _running_sums(size for each in exchanges for size in each.images)
        self._user_turns_before = _running_sums(each.user_turns for each in exchanges)
        self._with_user_before = _running_sums(each.user_turns > 0 for each in exchanges)

    def plan(
        self,
        opening: float,
        high_mark: float,
        image_limit: ImageLimit | None = None,
        *,
        force: bool = False,
    ) -> Plan | None:
        """The last cut of the replay, if any. With `force`, the latest exchange makes one."""
        replay = _Replay(self, opening, high_mark, image_limit)
        plan = None
        size = opening
        latest_user = None
        last = len(self.exchanges) - 1
        for index, exchange in enumerate(self.exchanges):
            size += exchange.total + sum(exchange.images)
            if exchange.user_turns:
                latest_user = index
            if replay.has_too_many_images(index):
                size -= replay.thin_images(index)
                plan = plan or Plan(index, 0, range(0), frozenset([index]), size)
            if size > high_mark or (force and index == last):
                plan = replay.cut(index, latest_user)
                size = plan.size
        if plan is None:
            return None
        return plan._replace(spared=replay.spared.exchanges, omit_images=replay.omit_images)

    def mean_user_turns(self, end: int) -> float:
        """The mean over those of the exchanges before `end` that have a user message."""
        return self._user_turns_before[end] / max(1, self._with_user_before[end])


class _Replay:
    """The cuts of one history, in order. Each begins where the last ended, so work is linear."""

    def __init__(
        self, planner: Planner, opening: float, high_mark: float, image_limit: ImageLimit | None
    ) -> None:
        self._planner = planner
        self._opening = opening
        self._high_mark = high_mark
        self._image_limit = image_limit
        self.omit_images = 0
        self._keep_from = 0
        self._held: int | None = None  # before `_keep_from`, but has the latest user message
        self.spared = _Spared(from_person=planner.from_person)

    def has_too_many_images(self, made_at: int) -> bool:
        limit = self._image_limit
        return limit is not None and limit.in_opening + self._images_kept(made_at) > limit.most

    def thin_images(self, made_at: int) -> float:
        """Bring the number of images down to the limit's low mark. Returns the tokens saved."""
        limit, planner, before = self._image_limit, self._planner, self.omit_images
        if limit is None:
            return 0
        # The latest exchange keeps its own, as far as the limit itself allows.
        room = max(1, limit.most - limit.in_opening)
        latest = min(room, len(planner.exchanges[made_at].images))
        keep = max(latest, int(low_mark(limit.most, limit.in_opening)) - limit.in_opening)
        self.omit_images += max(0, self._images_kept(made_at) - keep)
        return planner.size_of_images[self.omit_images] - planner.size_of_images[before]

    def cut(self, made_at: int, latest_user: int | None) -> Plan:
        """The lightest cut of the exchanges through `made_at` that reaches the target."""
        end = made_at + 1
        target = self._target(made_at)
        protected = frozenset([made_at])
        if latest_user is not None:
            protected |= {latest_user}

        self.thin_images(made_at)  # or the limit might call for another cut on the next turn
        old_images = self._planner.images_before[made_at]
        while self.omit_images < old_images and self._size(end, 0) > target:
            self.omit_images += 1

        self._remove_exchanges(made_at, protected, target)
        omitted = _least(self._most_omitted(end), lambda n: self._size(end, n) <= target)
        omit_results = range(self._keep_from, self._keep_from + omitted)
        plan = Plan(made_at, self._keep_from, omit_results, protected, self._size(end, omitted))
        while plan.size > self._high_mark and self._must_lose_an_image(plan):
            self.omit_images += 1
            plan = plan._replace(size=self._size(end, omitted))
        if plan.size > self._high_mark:
            return self._shorten_texts(plan, target)
        return plan

    def _images_kept(self, made_at: int) -> int:
        return self._planner.images_before[made_at + 1] - self.omit_images

    def _must_lose_an_image(self, plan: Plan) -> bool:
        """Whether the latest exchange has several, and no shortening of texts would be enough."""
        if self._images_kept(plan.made_at) <= 1:
            return False
        return plan.size - self._planner.cuttable(plan.protected, True) > self._high_mark

    def _remove_exchanges(self, made_at: int, protected: frozenset[int], target: float) -> None:
        end = made_at + 1
        exchanges = self._planner.exchanges
        mean = self._planner.mean_user_turns(end)
        protected_size = sum(exchanges[index].total for index in protected)
        protected_size += sum(exchanges[made_at].images)

        def remove(index: int) -> None:
            self.spared.offer(index, exchanges[index].user_turns, mean)
            self.spared.fit(target - self._opening, protected_size)

        if self._held is not None and self._held not in protected:
            remove(self._held)
            self._held = None
        while self._keep_from < made_at and self._size(end, self._most_omitted(end)) > target:
            if self._keep_from in protected:
                self._held = self._keep_from
            else:
                remove(self._keep_from)
            self._keep_from += 1

    def _shorten_texts(self, plan: Plan, target: float) -> Plan:
        cuttable = self._planner.cuttable
        shortens_users = True
        if self._planner.from_person:
            shortens_users = plan.size - cuttable(plan.protected, False) > self._high_mark
        least = plan.size - cuttable(plan.protected, shortens_users)

        # Where user messages fill the target, the latest result would be left with next to nothing.
        target = max(target, low_mark(self._high_mark, min(least, self._high_mark)))
        excess = plan.size - target
        return plan._replace(size=max(least, target), excess=excess, shortens_users=shortens_users)

    def _size(self, end: int, omitted: int) -> float:
        """The prompt's size up to `end`, if `omitted` of the kept exchanges lose their results."""
        planner, keep_from = self._planner, self._keep_from
        size = self._opening + self.spared.size
        size += planner.total_before[end] - planner.total_before[keep_from]
        if self._held is not None:
            size += planner.exchanges[self._held].total
        # No exchange goes before its images do, so all that are left are in those that stay.
        size += planner.size_of_images[planner.images_before[end]]
        size -= planner.size_of_images[self.omit_images]
        saving = planner.saving_before[keep_from + omitted] - planner.saving_before[keep_from]
        return size - saving

    def _most_omitted(self, end: int) -> int:
        # Half, or a long rollout would fill the window with calls whose results are gone.
        return (end - self._keep_from) // 2

    def _target(self, made_at: int) -> float:
        """The size to cut to: half an exchange over the low mark.

        Exchanges go whole, so a cut lands up to one exchange under its target, and this way it
        lands on the low mark on average. The latest exchange stands for a typical one, up to a
        sixteenth of the high mark, so that a huge one cannot use up the room between the marks.
        """
        latest = self._planner.exchanges[made_at]
        typical_exchange = min(latest.total + sum(latest.images), self._high_mark / 16)
        target = low_mark(self._high_mark, self._opening) + typical_exchange / 2
        return min(self._high_mark, target)


def _running_sums(values: Iterable[float]) -> list[float]:
    """Entry i is the sum of the values before the i-th."""
    return [0.0, *accumulate(values)]


def _least(most: int, is_enough: Callable[[int], bool]) -> int:
    """The least number from 0 that is enough, by bisection, or else `most`."""
    return bisect_left(range(most), True, key=is_enough)


class _SparedExchange(NamedTuple):
    """Ordered so that the longest goes first, and of equals the oldest."""

    rank: float
    exchange: int
    size: float


class _Spared:
    """The user messages of removed exchanges, for as long as there is room for them."""

    def __init__(self, *, from_person: bool) -> None:
        self._from_person = from_person
        self._heap: list[_SparedExchange] = []
        self._offers = 0
        self.size = 0.0

    @property
    def exchanges(self) -> frozenset[int]:
        return frozenset(entry.exchange for entry in self._heap)

    def offer(self, exchange: int, size: float, mean: float) -> None:
        """An exchange is being removed, whose user messages would take `size` without it."""
        if not size:
            return
        if not self._from_person and size > mean * _SHORT:
            return
        self._offers += 1
        rank = -size
        if self._from_person and self._offers <= _INTRODUCTIONS:
            rank *= _INTRODUCTION_WEIGHT
        heappush(self._heap, _SparedExchange(rank, exchange, size))
        self.size += size

    def fit(self, room: float, protected: float) -> None:
        """Give some up, until the rest are within their share of the room that a cut leaves."""
        if self._from_person:
            most = room - min(protected, room * _SHARE_OF_PROTECTED)
        else:
            most = room * _SHARE_OF_OBSERVATIONS
        while self._heap and self.size > most:
            self.size -= heappop(self._heap).size
