"""What an upstream error says, in every vLLM version's wording.

The numbers in an overflow message are never used: most are only lower bounds, and some versions
state the window less `max_tokens` as the window.
"""

import re

from rollfit.core.drop import Drop, failure
from rollfit.core.errors import HttpError
from rollfit.core.record import DropReason
from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json, whole_number
from rollfit.engines import errors

# Matched at the start only: a validation error echoes the request, whose text may say anything.
_OVERFLOW = re.compile(
    "|".join(
        [
            r"This (model's )?maximum context length is \d+",
            r"'max_tokens' or 'max_completion_tokens' is too large",
            r"You passed \d+ input (tokens|characters) and requested",
            r"max_(completion_|output_)?tokens=\d+ ?cannot be greater than max_model_len",
            r"Input length \(\d+\) exceeds model's maximum context length",
            r"The (decoder )?prompt \((total )?length \d+\) .{0,80}is (longer than|too long)",
            r"The engine prompt length \d+ exceeds the max_model_len",
            # The same, from behind LiteLLM, which Agent Lightning 0.x puts in front of vLLM.
            r"litellm\.ContextWindowExceededError",
        ]
    )
)
_WRAPPER = re.compile(r"litellm\.BadRequestError: \w+ - (\{.{0,40}?\"message\": ?\")?")
_NAN = re.compile("Out of range float values are not JSON compliant")
_NO_ROOM = re.compile(r"max_tokens must be at least 1, got (0|-\d+)")
_NO_ROOM_FOR_MINIMUM = re.compile(r"min_tokens must be less than or equal to max_tokens=(\d{1,9})")
_NO_STREAMS = "Streaming responses are not supported"  # Agent Lightning 1.0's gateway


def classify(request: ModelRequest, status: int, data: bytes, retry_after: str | None) -> Drop:
    error = errors.parse(status, data, retry_after)
    # vLLM calls it a bad request when it cannot write a NaN. Unless the request has one, the
    # NaN is a logprob.
    if _NAN.match(_unwrapped(error.message)) and request.is_strict_json:
        return failure("bad_output", "Upstream computed a logprob that is NaN: check the weights.")
    return errors.as_drop(error, reason(error, request.body))


def reason(error: HttpError, body: Json) -> DropReason:
    """Why upstream refused the request `body`."""
    message = _unwrapped(error.message)
    if error.status == 400:
        if _OVERFLOW.match(message) or _refuses_its_own_limit(message, body):
            return "prompt_too_long"
        if message.startswith(_NO_STREAMS):
            return "misconfigured"
    return errors.usual_reason(error.status, message)


def _unwrapped(message: str) -> str:
    if wrapper := _WRAPPER.match(message):
        return message[wrapper.end() :]
    return message


def _refuses_its_own_limit(message: str, body: Json) -> bool:
    """vLLM lowers the limit to the room that is left, then refuses it as if the client set it."""
    if _NO_ROOM.match(message):
        refused = 0
    elif lowered := _NO_ROOM_FOR_MINIMUM.match(message):
        refused = int(lowered[1])
    else:
        return False
    written = body.get("max_completion_tokens")
    if written is None:
        written = body.get("max_tokens")
    asked = whole_number(written)
    return asked is None or asked > refused
