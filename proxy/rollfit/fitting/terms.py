"""The terms on which one request is fitted, and how they judge the length of a prompt."""

from typing import Literal, NamedTuple, TypeGuard

from rollfit.fitting.budget import Budget, ReplyLimit
from rollfit.fitting.counts import Count, TooMany, is_within

Truncate = Literal["all", "history", "off"]


class Terms(NamedTuple):
    budget: Budget
    limit: ReplyLimit
    truncate: Truncate
    server_keeps: int | None  # the server will itself cut each prompt to this many tokens

    def after_server_cut(self, count: Count | None) -> Count | None:
        """The length of the prompt that the model would see."""
        if count is None or not self.server_keeps:
            return count
        if isinstance(count, TooMany):
            return self.server_keeps
        return min(count, self.server_keeps)

    def leaves_reply(self, count: Count | None) -> TypeGuard[int]:
        """Whether a prompt needs no cut: it leaves room for the wanted or the minimum reply."""
        reply = self.limit.least_room(self.budget)
        return is_within(count, self.budget.prompt_limit(reply))

    def can_serve(self, count: Count | None) -> TypeGuard[int]:
        """Whether a prompt can be served at all, which usually takes room for one token."""
        if self.budget.compact:
            return self.leaves_reply(count)  # a stub of a reply would not make the agent compact
        return is_within(count, self.budget.prompt_limit(1))
