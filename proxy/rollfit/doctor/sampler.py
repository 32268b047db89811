"""Measure upstream's sampler from outside. No route says how it was started.

Logprobs. Near temperature 0 the likeliest token is all but certain. A processed logprob says so,
and a raw one stays what it is in a greedy call.

Defaults. A seed fixes the dice. So a call that names no other field repeats the replies of a
neutral one, unless the server fills those fields with something else. Rounding changes a reply now
and then too, so replies are counted, and a second neutral call shows how much is noise.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from rollfit.core.errors import RollfitError
from rollfit.core.record import Call, Choice
from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json
from rollfit.doctor.finding import FailedCheckError
from rollfit.doctor.session import Session

LogprobsKind = Literal["raw", "processed", "logits"]

# It has many good replies: where the model is sure, sampling settings change nothing.
_PROMPT = [{"role": "user", "content": "Invent five odd names for a boat."}]
_REPLIES = 8
_TOKENS = 16
_SEED = 1
_COLD = 0.02  # vLLM raises anything below 0.01
_UNSURE = -0.1  # the logprob of a token that the model gives 90%
_ROUNDING = 1e-3


class CannotMeasureError(RollfitError):
    """The message is a sentence that says why."""


class Defaults(NamedTuple):
    changed: int  # replies that differ when the sampling fields are left out
    replies: int

    @property
    def are_neutral(self) -> bool:
        return self.changed <= 1  # as rounding may


class Sampler:
    def __init__(self, session: Session, model: str) -> None:
        self._session = session
        self._model = model
        self._base_model: str | None = None  # as a record named it

    def base_model(self) -> str:
        return self._base_model or self._session.base_model(self._model)

    def logprobs(self) -> LogprobsKind:
        """Raises CannotMeasureError."""
        greedy = self._sample(NEUTRAL | {"temperature": 0}, replies=1)[0]
        if any(logprob > _ROUNDING for logprob in greedy.logprobs or ()):
            return "logits"
        # Several, since one may leave the greedy reply at once, where two tokens tie.
        cold = self._sample(NEUTRAL | {"temperature": _COLD, "seed": _SEED}, replies=4)
        pairs = [pair for reply in cold for pair in _shared_logprobs(greedy, reply)]
        unsure = [(own, cooled) for own, cooled in pairs if own < _UNSURE]
        if not unsure:
            raise CannotMeasureError("Two calls shared no token that the model was unsure of.")
        if any(cooled > own / 10 for own, cooled in unsure):
            return "processed"
        return "raw"

    def defaults(self) -> Defaults:
        """Raises CannotMeasureError, also where noise could explain what it found."""
        neutral = self._sample(NEUTRAL | {"seed": _SEED})
        if len({tuple(reply.token_ids or ()) for reply in neutral}) < _REPLIES / 2:
            raise CannotMeasureError("The model's replies hardly vary.")
        defaults = Defaults(_changed(neutral, self._sample({"seed": _SEED})), _REPLIES)
        if defaults.are_neutral:
            return defaults
        noise = _changed(neutral, self._sample(NEUTRAL | {"seed": _SEED}))
        if defaults.changed - noise <= _REPLIES / 2:
            raise CannotMeasureError(
                f"Of {_REPLIES} seeded replies, {defaults.changed} changed with no sampling fields "
                f"and {noise} in a plain repeat, which may be noise."
            )
        return defaults

    def _sample(self, fields: Json, replies: int = _REPLIES) -> list[Choice]:
        body = {"model": self._model, "messages": _PROMPT, "max_tokens": _TOKENS, "n": replies}
        try:
            call = self._session.chat(body | fields)
        except FailedCheckError as error:
            raise CannotMeasureError(error.finding.message) from None
        self._base_model = call.base_model
        _require_replies(call, replies)
        return sorted(call.choices, key=lambda choice: choice.index)


def _require_replies(call: Call, replies: int) -> None:
    if call.is_drop:
        cause = (call.message or "")[:300].rstrip(".")
        raise CannotMeasureError(f"A call was dropped as {call.drop_reason}: {cause}.")
    whole = [choice for choice in call.choices if choice.token_ids and choice.logprobs]
    if not len(whole) == len(call.choices) == replies:
        raise CannotMeasureError(f"{len(whole)} of {replies} replies came with ids and logprobs.")


def _shared_logprobs(one: Choice, other: Choice) -> Iterator[tuple[float, float]]:
    """Both logprobs of each token, until the replies part."""
    ids = zip(one.token_ids or (), other.token_ids or (), strict=False)
    logprobs = zip(one.logprobs or (), other.logprobs or (), strict=False)
    for (one_id, other_id), pair in zip(ids, logprobs, strict=False):
        if one_id != other_id:
            return
        yield pair


def _changed(before: list[Choice], after: list[Choice]) -> int:
    return sum(one.token_ids != other.token_ids for one, other in zip(before, after, strict=True))
