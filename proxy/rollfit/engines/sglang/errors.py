"""What an upstream error says, in SGLang's wordings."""

import re

from rollfit.core.drop import Drop
from rollfit.engines import errors

# Matched at the start only: a validation error echoes the request, whose text may say anything.
_OVERFLOW = re.compile(
    "|".join(
        [
            r"Input length \(\d+ tokens\) exceeds the maximum allowed length",
            r"Multimodal prompt is too long",
            r"Requested token count exceeds",
            r"max_completion_tokens is too large",
            r"The input \(\d+ tokens\) is longer than the model's context length",  # before 1.0
        ]
    )
)


def classify(status: int, data: bytes, retry_after: str | None) -> Drop:
    error = errors.parse(status, data, retry_after)
    if error.status == 400 and _OVERFLOW.match(error.message):
        return errors.as_drop(error, "prompt_too_long")
    return errors.as_drop(error, errors.usual_reason(error.status, error.message))
