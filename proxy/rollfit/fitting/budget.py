"""The limits of one call, and how they judge the length of a prompt and of a reply."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeGuard

from rollfit.core.images import images_in
from rollfit.core.record import CutBy
from rollfit.core.request import Form
from rollfit.core.wire import Json, whole_number
from rollfit.fitting.counts import Count, TooMany, is_within

Truncate = Literal["all", "history", "off"]


# What OpenAI's completions API takes an omitted `max_tokens` to be. Chat has no such default.
_COMPLETIONS_DEFAULT = 16
# Enough for a tool call or a short answer. Reserving more would cut prompts that could be served.
_USUAL_MIN_REPLY = 256
# A small window reserves only this share of itself, so that most of it is left for the prompt.
_MIN_REPLY_SHARE = 1 / 8


@dataclass(frozen=True, slots=True)
class Budget:
    """The limits, in tokens, that the flags and the server set for a model."""

    window: int | None  # None if neither the server nor a flag states it
    min_reply: int
    prompt_cap: int | None = None
    response_cap: int | None = None
    observation_cap: int | None = None
    user_observations: bool = False  # with no tool messages, that cap cuts user messages
    compact: bool = False  # the agent shortens its own history, once it is refused
    longest_prompt: int | None = None  # the server's own limit on a prompt, if it has one
    max_images: int | None = None  # in one prompt

    def prompt_limit(self, reply: int) -> int | None:
        """The longest prompt that leaves room for `reply` tokens. None: nothing limits it."""
        limits = [limit for limit in (self.prompt_cap, self.longest_prompt) if limit]
        if self.window is not None:
            limits.append(self.window - reply)
        return min(limits, default=None)

    @property
    def high_mark(self) -> int | None:
        """The size past which a history is cut. No request moves it, which keeps cuts stable."""
        return self.prompt_limit(self.min_reply)


def default_min_reply(window: int | None) -> int:
    if window is None:
        return _USUAL_MIN_REPLY
    share = int(window * _MIN_REPLY_SHARE)
    return max(1, min(_USUAL_MIN_REPLY, share))


@dataclass(frozen=True, slots=True)
class ReplyLimit:
    """A request's limit on its reply, and who set the value in force."""

    field: str
    requested: int | None  # as written
    tokens: int | None  # in force; None is no limit
    set_by: CutBy = "request"
    valid: bool = True  # an invalid limit is left alone, for upstream to refuse

    @classmethod
    def of(cls, body: Json, form: Form, budget: Budget) -> "ReplyLimit":
        """The request's own limit, lowered to the response cap."""
        field = "max_tokens"
        if form == "chat" and body.get("max_completion_tokens") is not None:
            field = "max_completion_tokens"

        written = body.get(field)
        requested = whole_number(written)
        if written is not None and (requested is None or requested < 1):
            return cls(field, requested, requested, valid=False)

        tokens = requested
        if form == "completions" and field not in body:
            tokens = _COMPLETIONS_DEFAULT

        cap = budget.response_cap
        if cap and (tokens is None or tokens > cap):
            return cls(field, requested, cap, "response_cap")
        return cls(field, requested, tokens)

    def least_room(self, budget: Budget) -> int:
        """The room below which the prompt is cut rather than the reply."""
        if self.tokens is None:
            return budget.min_reply
        return max(1, min(self.tokens, budget.min_reply))

    def within(self, room: int | None) -> "ReplyLimit":
        """This limit, lowered to the room that the prompt leaves in the window."""
        if room is None or self.tokens is None:
            return self
        if self.valid and self.tokens > room:
            return ReplyLimit(self.field, self.requested, room, "window")
        return self

    def changes(self, body: Json, room: int | None) -> Json:
        """The fields to overwrite: none, unless a limit was lowered."""
        changes: Json = {}
        if not self.valid:
            return changes
        if self.tokens is None:
            ceiling = room
        elif self.set_by == "request":
            return changes  # nothing was lowered, so `min_tokens` stays as it was asked
        else:
            changes[self.field] = self.tokens
            ceiling = self.tokens

        # A server refuses a reply that must be longer than it may be.
        min_tokens = whole_number(body.get("min_tokens")) or 0
        if ceiling is not None and min_tokens > ceiling:
            changes["min_tokens"] = ceiling
        return changes


class Terms(NamedTuple):
    """All that one request is fitted to."""

    budget: Budget
    limit: ReplyLimit
    truncate: Truncate
    server_keeps: int | None  # the server will itself cut each prompt to this many tokens

    def takes_images_of(self, messages: object) -> bool:
        """Whether they are within the limit on images."""
        most = self.budget.max_images
        return most is None or len(images_in(messages)) <= most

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
