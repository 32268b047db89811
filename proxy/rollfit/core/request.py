"""What an agent asks of the model, and the limits within which its JSON is read."""

import unicodedata
from typing import Any, Literal

from msgspec import Struct

from rollfit.core.errors import HttpError
from rollfit.core.wire import Json, is_true, parse, whole_number

# A chat has `messages`, and a completion has a bare `prompt`, or several.
Form = Literal["chat", "completions"]

MAX_DEPTH = 128
MAX_ID_LENGTH = 256


class ModelRequest(Struct, frozen=True):
    """A request in OpenAI's words, whichever API the agent spoke and whichever engine serves it.

    It may use what open engines have all added, such as `chat_template_kwargs` and `min_tokens`.
    """

    form: Form
    body: Json
    is_strict_json: bool = True  # otherwise it may hold NaN or Infinity, which must be passed on

    def with_body(self, body: Json) -> "ModelRequest":
        return ModelRequest(self.form, body, self.is_strict_json)

    @property
    def stream(self) -> bool:
        return is_true(self.body.get("stream"))

    @property
    def asks_for_logprobs(self) -> bool:
        asked = self.body.get("logprobs")
        if self.form == "chat":
            return is_true(asked)
        return asked is not None and asked is not False  # it is a number of alternatives

    @property
    def prompts(self) -> int:
        prompt = self.body.get("prompt")
        if self.form == "chat" or not prompt or not isinstance(prompt, list):
            return 1
        if isinstance(prompt[0], str | list):
            return len(prompt)
        return 1  # one prompt, as token ids

    @property
    def choices_per_prompt(self) -> int:
        return max(1, whole_number(self.body.get("n")) or 1)

    @property
    def choices(self) -> int:
        return self.choices_per_prompt * self.prompts


def read(data: bytes) -> tuple[Json, bool]:
    """A request's JSON object, and whether it was strict JSON. Raises HttpError."""
    try:
        document, is_strict = parse(data)
    except ValueError as error:
        # A decoder's message gives a position and never the text.
        message = f"The body is not valid JSON: {error}. Send one JSON object."
        raise HttpError(400, message) from None
    if not isinstance(document, dict):
        raise HttpError(400, "The body is JSON but not an object. Send one JSON object.")
    if is_too_deep(document):
        raise HttpError(400, f"The body is nested over {MAX_DEPTH} levels deep. Flatten it.")
    return document, is_strict


def is_too_deep(document: Json) -> bool:
    return count_containers(document) is None


def count_containers(document: Json) -> int | None:
    """Its objects and arrays. None if they are nested too deeply."""
    count = 0
    containers: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        count += len(containers)
        containers = [
            item
            for parent in containers
            for item in (parent.values() if type(parent) is dict else parent)
            if type(item) is dict or type(item) is list
        ]
        if not containers:
            return count
    return None


def checked_id(name: str, value: str | None) -> str | None:
    """An empty id is no id."""
    if value and len(value) > MAX_ID_LENGTH:
        raise HttpError(400, f"The {name} is over {MAX_ID_LENGTH} characters long. Shorten it.")
    return value or None


def has_control_character(name: str) -> bool:
    """Unlike `str.isprintable`, this allows a no-break space and the joiners of some scripts."""
    controls_surrogates_and_line_breaks = ("Cc", "Cs", "Zl", "Zp")
    return any(unicodedata.category(each) in controls_surrogates_and_line_breaks for each in name)
