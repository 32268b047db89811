"""The limits of one call, and the clamp that lowers a reply's limit to fit them."""

from dataclasses import dataclass

from rollfit.core.record import CutBy
from rollfit.core.request import Form
from rollfit.core.wire import Json, whole_number

# Stands for a window that nobody has told us, and for a count that is only known to be huge.
UNBOUNDED = 1 << 40
_COMPLETIONS_DEFAULT = 16


@dataclass(frozen=True, slots=True)
class Budget:
    window: int
    min_reply: int
    prompt_cap: int | None = None
    response_cap: int | None = None
    observation_cap: int | None = None

    def prompt_limit(self, reply: int) -> int:
        """The longest prompt that leaves room for `reply` tokens."""
        return min(self.prompt_cap or UNBOUNDED, self.window - reply)

    @property
    def high_mark(self) -> int:
        return self.prompt_limit(self.min_reply)


def default_min_reply(window: int) -> int:
    return max(1, min(256, window // 8))


@dataclass(frozen=True, slots=True)
class ReplyLimit:
    """A request's limit on its reply, and who set the value in force."""

    field: str
    requested: int | None  # as written
    tokens: int | None  # in force; None is unbounded
    set_by: CutBy = "request"
    valid: bool = True  # an invalid limit is left alone, for upstream to refuse

    @classmethod
    def of(cls, body: Json, form: Form, budget: Budget) -> "ReplyLimit":
        newer = form == "chat" and body.get("max_completion_tokens") is not None
        field = "max_completion_tokens" if newer else "max_tokens"
        tokens = requested = whole_number(body.get(field))
        if body.get(field) is not None and (requested is None or requested < 1):
            return cls(field, requested, requested, valid=False)
        if form == "completions" and field not in body:
            tokens = _COMPLETIONS_DEFAULT
        if budget.response_cap and (tokens is None or tokens > budget.response_cap):
            return cls(field, requested, budget.response_cap, "response_cap")
        return cls(field, requested, tokens)

    def least_room(self, budget: Budget) -> int:
        """The room below which the prompt is cut rather than the reply."""
        return (
            budget.min_reply if self.tokens is None else max(1, min(self.tokens, budget.min_reply))
        )

    def within(self, room: int) -> "ReplyLimit":
        if self.valid and self.tokens is not None and self.tokens > room:
            return ReplyLimit(self.field, self.requested, room, "window")
        return self

    def changes(self, body: Json, room: int) -> Json:
        """The fields to overwrite: none, unless a limit was lowered."""
        changes: Json = {} if self.set_by == "request" else {self.field: self.tokens}
        if self.valid and (changes or self.tokens is None):
            ceiling = self.tokens or room
            if (whole_number(body.get("min_tokens")) or 0) > ceiling:
                changes["min_tokens"] = ceiling
        return changes
