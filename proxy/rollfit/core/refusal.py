"""What an upstream error says, in every vLLM version's envelope and wording.

The numbers in an overflow message are never used: most are only lower bounds, and some versions
state the window less `max_tokens` as the window.
"""

import re
from typing import Any

from rollfit.core.errors import HttpError
from rollfit.core.record import DropReason
from rollfit.core.wire import Json, loads, valid_text, whole_number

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
_NO_ROOM = re.compile(r"max_tokens must be at least 1, got (0|-\d+)")
_NO_ROOM_FOR_MINIMUM = re.compile(r"min_tokens must be less than or equal to max_tokens=(\d{1,9})")
_VALIDATION = re.compile(r"\d+ validation errors?\b|\[\{'type':")
_NAMES_FLAG = re.compile(r"[^\n]{0,200}?\b(requires|but|with|set|pass|use|using) [`'\"]?--[a-z]+-")
_NO_STREAMS = "Streaming responses are not supported"  # Agent Lightning 1.0's gateway
_ECHO = re.compile(r"(, )?'input': .*|, input_value=.*", re.S)
_LONGEST = 1000


def parse(status: int, data: bytes, retry_after: str | None = None) -> HttpError:
    """Read an error body. In a 200 stream, the body's own code is the status."""
    try:
        error: Any = loads(data)
    except ValueError:
        error = data.decode(errors="replace")
    if isinstance(error, dict):
        error = error.get("error") or error.get("detail") or error
    param = None
    if isinstance(error, dict):
        if status == 200:
            status = whole_number(error.get("code")) or 502
        param = error.get("param")
        error = error.get("message", error)
    status = status if 400 <= status <= 599 else 502
    message = valid_text(str(error)) if error else f"Upstream answered {status} and gave no cause."
    param = valid_text(param) if isinstance(param, str) else None
    return HttpError(status, message, param=param, retry_after=retry_after)


def reason(error: HttpError, sent: Json) -> DropReason:
    """Why upstream refused the request `sent`."""
    if error.status != 400:
        return "timeout" if error.status in (408, 504) else "upstream_error"
    wrapper = _WRAPPER.match(error.message)
    message = error.message[wrapper.end() :] if wrapper else error.message
    if _OVERFLOW.match(message):
        return "prompt_too_long"
    # vLLM lowers the limit to the room that is left, then refuses it as if the client had set it.
    limit = sent.get("max_completion_tokens")
    limit = whole_number(sent.get("max_tokens") if limit is None else limit)
    if _NO_ROOM.match(message) and (limit is None or limit >= 1):
        return "prompt_too_long"
    lowered = _NO_ROOM_FOR_MINIMUM.match(message)
    if lowered and (limit is None or limit > int(lowered[1])):
        return "prompt_too_long"
    names_flag = not _VALIDATION.match(message) and _NAMES_FLAG.match(message)
    return "misconfigured" if names_flag or message.startswith(_NO_STREAMS) else "bad_request"


def cause(message: str) -> str:
    """The message for the record and the log: bounded, and without an echo of the prompt."""
    return _ECHO.sub(" ...", message[:_LONGEST])


def overflow(window: int, prompt_tokens: int, remedy: str = "") -> HttpError:
    """The one wording that LangChain, LiteLLM, OpenHands and verifiers all recognise."""
    message = (
        f"This model's maximum context length is {window} tokens. However, your messages resulted "
        f"in {prompt_tokens} tokens. Please reduce the length of the messages. "
        f"(context_length_exceeded) {remedy}"
    )
    return HttpError(400, message.rstrip(), code="context_length_exceeded", param="messages")
