"""An upstream error, in any of the envelopes that OpenAI-compatible servers put around one."""

import re
from typing import Any

from rollfit.core.drop import LONGEST_CAUSE, Drop
from rollfit.core.errors import HttpError
from rollfit.core.record import DropReason
from rollfit.core.wire import loads, valid_text, whole_number

_VALIDATION = re.compile(r"\d+ validation errors?\b|\[\{'type':")
_NAMES_FLAG = re.compile(r"[^\n]{0,200}?\b(requires|but|with|set|pass|use|using) [`'\"]?--[a-z]+-")
_ECHO = re.compile(r"(, )?'input': .*|, input_value=.*", re.S)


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
        if isinstance(error.get("param"), str):
            param = valid_text(error["param"])
        error = error.get("message", error)
    if not 400 <= status <= 599:
        status = 502
    message = str(error or f"Upstream answered {status} and gave no cause.")
    return HttpError(status, valid_text(message), param=param, retry_after=retry_after)


def usual_reason(status: int, message: str) -> DropReason:
    """Of an error that is in none of its engine's own wordings."""
    if status in (408, 504):
        return "timeout"
    if status != 400:
        return "upstream_error"
    if _NAMES_FLAG.match(message) and not _VALIDATION.match(message):
        return "misconfigured"
    return "bad_request"


def as_drop(error: HttpError, reason: DropReason) -> Drop:
    cause = _ECHO.sub(" ...", error.message[:LONGEST_CAUSE])
    return Drop(reason, error, cause, is_refusal=error.status == 400)
