"""Measure a server's sampler from outside. No route says how it was started.

Each measurement is a generator, so that the doctor and the gateway can both run it. It yields the
fields of a call to make with PROMPT, and is sent that call's replies, in order.

Logprobs. Near temperature 0 the likeliest token is all but certain. A processed logprob says so,
and a raw one stays what it is in a greedy call.

Defaults. A seed fixes the random draws. So a call that names no other field repeats the replies of
one that names the server's defaults, and of no other. Rounding changes a reply now and then too,
so replies are counted, and a repeated call shows how much is noise.

Grammars. A model that is pushed hard toward the token that opens a tool call repeats that token,
unless a grammar takes over at the first.
"""

from collections.abc import Generator, Iterator, Mapping
from typing import Literal, NamedTuple, TypeVar

from rollfit.core.errors import RollfitError
from rollfit.core.record import Choice
from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json

T = TypeVar("T")
Measurement = Generator[Json, list[Choice], T]
LogprobsKind = Literal["raw", "processed", "logits"]

# It has many good replies: where the model is sure, sampling settings change nothing.
PROMPT = "Invent five odd names for a boat."
_REPLIES = 8
_TOKENS = 16
_SEED = 1
_COLD = 0.02  # vLLM raises anything below 0.01
_UNSURE = -0.1  # the logprob of a token that the model gives 90%
_ROUNDING = 1e-3
_OPENS_A_CALL = "<tool_call>"
_TOOL = {"type": "function", "function": {"name": "name_boat", "parameters": {"type": "object"}}}


class CannotMeasureError(RollfitError):
    """The message is a sentence that says why."""


class Comparison(NamedTuple):
    changed: int  # replies that differ when the sampling fields are left out
    replies: int

    @property
    def is_same(self) -> bool:
        return self.changed <= 1  # as rounding may


def logprobs() -> Measurement[LogprobsKind]:
    """Raises CannotMeasureError."""
    short = NEUTRAL | {"max_tokens": _TOKENS // 2}
    (greedy,) = yield from _sample(short | {"temperature": 0}, replies=1)
    if any(logprob > _ROUNDING for logprob in greedy.logprobs or ()):
        return "logits"
    # Several, since one may leave the greedy reply at once, where two tokens tie.
    cold = yield from _sample(short | {"temperature": _COLD}, replies=4)
    pairs = [pair for reply in cold for pair in _shared_logprobs(greedy, reply)]
    unsure = [(own, cooled) for own, cooled in pairs if own < _UNSURE]
    if any(cooled > own / 10 for own, cooled in unsure):
        return "processed"
    # One token proves nothing: where it ties with another, no temperature makes it certain.
    if len({own for own, cooled in unsure if cooled < own / 2}) < 2:
        raise CannotMeasureError("Two calls shared too few tokens that the model was unsure of.")
    return "raw"


def compare_defaults(assumed: Json) -> Measurement[Comparison]:
    """Whether the fields that a call leaves out get these values, and neutral ones otherwise.

    Raises CannotMeasureError, also where noise could explain what it found.
    """
    fields = NEUTRAL | assumed | {"seed": _SEED}
    named = yield from _sample(fields)
    if len({tuple(reply.token_ids or ()) for reply in named}) < _REPLIES / 2:
        raise CannotMeasureError("The model's replies hardly vary.")
    left_out = yield from _sample({"seed": _SEED})
    comparison = Comparison(_changed(named, left_out), _REPLIES)
    if comparison.is_same:
        return comparison
    noise = _changed(named, (yield from _sample(fields)))
    if comparison.changed - noise <= _REPLIES / 2:
        raise CannotMeasureError(
            f"Of {_REPLIES} seeded replies, {comparison.changed} changed with no sampling fields "
            f"and {noise} in a plain repeat, which may be noise."
        )
    return comparison


def defaults(stated: Json) -> Measurement[Json | None]:
    """The defaults in force: those `stated` in the model's file, or {} if a flag overrules it.

    The file is believed unless it is disproved. None if the server uses some other defaults.
    """
    best_guess: Json | None = stated
    for assumed in (stated, {}):
        try:
            if (yield from compare_defaults(assumed)).is_same:
                return assumed
        except CannotMeasureError:
            continue
        if assumed is stated:
            best_guess = None
    return best_guess


def tool_grammar(markers: Mapping[int, str]) -> Measurement[bool | None]:
    """Whether even a call to a tool that is not strict is under a grammar.

    `markers` are the vocabulary's added tokens. None if the model opens its calls in another way.
    Raises CannotMeasureError.
    """
    opener = next((number for number, text in markers.items() if text == _OPENS_A_CALL), None)
    if opener is None:
        return None
    fields = {
        "temperature": 0,
        "max_tokens": 4,
        "tools": [_TOOL],
        "logit_bias": {str(opener): 100},
        "chat_template_kwargs": {"enable_thinking": False},  # no grammar applies to reasoning
    }
    (reply,) = yield from _sample(NEUTRAL | fields, replies=1)
    ids = reply.token_ids or []
    if len(ids) < 2 or ids[0] != opener:
        raise CannotMeasureError("A logit bias did not begin a tool call.")
    return any(token != opener for token in ids)


def _sample(fields: Json, replies: int = _REPLIES) -> Measurement[list[Choice]]:
    choices = yield {"max_tokens": _TOKENS, "n": replies} | fields
    whole = [choice for choice in choices if choice.token_ids and choice.logprobs]
    if not len(whole) == len(choices) == replies:
        raise CannotMeasureError(f"{len(whole)} of {replies} replies came with ids and logprobs.")
    return choices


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
