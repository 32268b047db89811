"""Whatever a prompt holds that its token ids do not stand for, such as an image."""

from hashlib import blake2b

from rollfit.core.messages import derived_once
from rollfit.core.wire import dumps
from rollfit.fitting.fit import Fitted
from rollfit.gateway.stages import Prepared

_TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "refusal", "tool_reference")
_DIGEST_BYTES = 6  # a JSON reader that has only floats still gets it whole


def in_prompt(prepared: Prepared) -> list[int]:
    """A digest of each that is forwarded, in order. A link is known by its address alone."""
    # Only the server can count media, so a prompt that was counted here has none.
    if prepared.counted_by == "local" or not isinstance(prepared.fit, Fitted):
        return []
    body = prepared.fit.body
    if body.get("prompt_embeds") is not None:
        return [_digest(body["prompt_embeds"])]
    messages = body.get("messages")
    if not isinstance(messages, list):
        return []
    return [digest for message in messages for digest in _of_message(message)]


@derived_once
def _of_message(message: object) -> list[int]:
    content = message.get("content") if isinstance(message, dict) else None
    if not isinstance(content, list):
        return []
    # Agents move their cache marks from turn to turn, and the model sees none.
    return [_digest(part | {"cache_control": None}) for part in content if not _is_text(part)]


def _is_text(part: object) -> bool:
    if not isinstance(part, dict):
        return True
    if "type" in part:
        return part["type"] in _TEXT_PARTS
    return "text" in part  # a part may go without its type, such as {"image_url": ...}


def _digest(value: object) -> int:
    if isinstance(value, dict):
        value = sorted(value.items())
    return int.from_bytes(blake2b(dumps(value), digest_size=_DIGEST_BYTES).digest())
