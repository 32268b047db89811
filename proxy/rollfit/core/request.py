"""Reading a request body within the stated limits, and what rollfit adds to it."""

from typing import Any, Literal

from rollfit.core.errors import HttpError
from rollfit.core.wire import Json, loads, whole_number

Form = Literal["chat", "completions"]

MAX_DEPTH = 128
MAX_ID_LENGTH = 256


def read(data: bytes) -> Json:
    try:
        body = loads(data)
    except ValueError as error:
        # A decoder's message gives a position and never the text.
        raise HttpError(
            400, f"The body is not valid JSON: {error}. Send one JSON object."
        ) from None
    if not isinstance(body, dict):
        raise HttpError(400, "The body is JSON but not an object. Send one JSON object.")
    if _too_deep(body):
        raise HttpError(400, f"The body is nested over {MAX_DEPTH} levels deep. Flatten it.")
    return body


def _too_deep(body: Json) -> bool:
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for parent in level
            for item in (parent.values() if type(parent) is dict else parent)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return False
    return True


def checked_id(name: str, value: str | None) -> str | None:
    """An empty id is no id."""
    if value and len(value) > MAX_ID_LENGTH:
        raise HttpError(400, f"The {name} is over {MAX_ID_LENGTH} characters long. Shorten it.")
    return value or None


def flag(body: Json, name: str) -> bool:
    """A boolean as vLLM's validation reads it."""
    value = body.get(name)
    if isinstance(value, str):
        return value.lower() in ("1", "true", "t", "yes", "y", "on")
    return value == 1


def prompt_count(body: Json, endpoint: Form) -> int:
    prompt = body.get("prompt") if endpoint == "completions" else None
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return len(prompt or ()) if several else 1


def choice_count(body: Json, endpoint: Form) -> int:
    return max(1, whole_number(body.get("n")) or 1) * prompt_count(body, endpoint)


def with_ids(body: Json, endpoint: Form, *, old_server: bool) -> Json:
    """Ask for token ids, logprobs and usage, leaving whatever more the client asked for."""
    asked: Json = {"return_token_ids": True}
    if old_server:
        asked["return_tokens_as_token_ids"] = True
    if endpoint == "chat":
        asked["logprobs"] = True
        if body.get("top_logprobs", 0) is None:  # which some versions take for "no logprobs"
            asked["top_logprobs"] = 0
    elif body.get("logprobs") is None or body["logprobs"] is False:
        asked["logprobs"] = 0
    options = body.get("stream_options") or {}
    if flag(body, "stream") and isinstance(options, dict):
        asked["stream_options"] = options | {"include_usage": True}
    return body | asked
