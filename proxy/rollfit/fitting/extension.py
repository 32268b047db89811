"""Fit a chat whose prompt extends an earlier one, and so keeps whatever was cut out of that."""

from typing import NamedTuple

from rollfit.core.record import Cut, Task
from rollfit.core.wire import Json
from rollfit.fitting.budget import Budget, ReplyLimit, Terms
from rollfit.fitting.caps import cap_observations
from rollfit.fitting.exchanges import Outline
from rollfit.fitting.result import Counts, Fit, Fitted, clamp_reply
from rollfit.fitting.texts import Measure


class Omissions(NamedTuple):
    """All that a prompt lacks of the messages that were asked."""

    cut: Cut | None = None
    changed: dict[int, Json] = {}  # the replaced and the shortened, by position  # noqa: RUF012
    user_text_cut: bool = False

    @classmethod
    def of(cls, fit: Fitted) -> "Omissions":
        if fit.cut is None:
            return cls()
        forwarded = fit.body["messages"]
        asked = len(forwarded) + sum(stop - start for start, stop in fit.cut.removed)
        kept = dict(zip(_kept_positions(fit.cut, asked), forwarded, strict=True))
        changed = {at: kept[at] for at in (*fit.cut.replaced, *fit.cut.shortened)}
        return cls(fit.cut, changed, fit.user_text_cut)

    def apply(self, messages: list[Json]) -> list[Json]:
        if self.cut is None:
            return messages
        kept = _kept_positions(self.cut, len(messages))
        return [self.changed.get(position, messages[position]) for position in kept]

    def with_observations_capped(
        self, messages: list[Json], start: int, budget: Budget, measure: Measure, task: Task | None
    ) -> "Omissions":
        """These, and what the observation cap takes from the messages from `start` on."""
        if not budget.observation_cap:
            return self
        outline = Outline.of(messages, task)
        from_user = budget.user_observations
        capped = cap_observations(outline, budget.observation_cap, measure, from_user=from_user)
        new = {at: capped[at] for at in range(start, len(capped)) if capped[at] is not messages[at]}
        if not new:
            return self
        cut = self.cut or Cut()
        return Omissions(
            Cut(removed=cut.removed, replaced=cut.replaced, shortened=[*cut.shortened, *new]),
            self.changed | new,
            self.user_text_cut or any(message["role"] == "user" for message in new.values()),
        )


def _kept_positions(cut: Cut, messages: int) -> list[int]:
    positions: list[int] = []
    start = 0
    for removed_from, removed_to in cut.removed:
        positions += range(start, removed_from)
        start = removed_to
    return [*positions, *range(start, messages)]


def fit_extension(
    body: Json, budget: Budget, counts: Counts, omissions: Omissions
) -> Fitted | None:
    """Fit the reply to a prompt of ids. Those are never cut: None if they leave too little room."""
    limit = ReplyLimit.of(body, "chat", budget)
    terms = Terms(budget, limit, truncate="off", server_keeps=None)
    if not terms.leaves_reply(counts.forwarded[0]):
        return None
    return clamp_reply(
        body, terms, counts, cut=omissions.cut, user_text_cut=omissions.user_text_cut
    )


def roomy_cap(budget: Budget, usual: Fit) -> int | None:
    """A prompt cap that leaves later turns room to extend. None if `usual` already leaves that.

    A prompt of ids keeps the reasoning that an agent leaves out of its messages. So the ids may be
    too long while the messages only just fit. With no deeper cut, the next turn could not extend
    this one either.
    """
    if budget.high_mark is None or not isinstance(usual, Fitted) or usual.counts is None:
        return None
    cap = budget.high_mark * 2 // 3
    if cap < 1 or usual.counts.forwarded[0] <= cap:
        return None
    return cap


def costs_only_old_history(roomy: Fit, usual: Fitted, new_messages: int) -> bool:
    """Room for later turns is not worth the task, a person's words or the latest observations."""
    if not isinstance(roomy, Fitted) or roomy.counts is None or roomy.task_cut:
        return False
    if roomy.user_text_cut and not usual.user_text_cut:
        return False
    latest = slice(-new_messages - 1, None)
    return bool(roomy.body["messages"][latest] == usual.body["messages"][latest])
