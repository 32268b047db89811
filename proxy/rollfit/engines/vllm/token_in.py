"""A chat whose prompt is given as ids.

vLLM has this for disaggregated serving, where the decoding server takes the prefilling server's
ids. It needs no flag, and the reply is parsed as any other chat's.
"""

from msgspec import Raw

from rollfit.core.wire import Json, is_true
from rollfit.engines.vllm.rules import release_of

_SINCE = (0, 27)
_MEDIA_WORDS = ("image", "audio", "video", "embeds")

PROMPT_FIELDS = (
    "tools",
    "documents",
    "reasoning_effort",
    "chat_template_kwargs",
    "add_special_tokens",
)


def lack(version: str | None) -> str | None:
    if release_of(version) < _SINCE:
        return f"vLLM takes a chat's prompt as ids from 0.27, and this is {version}"
    return None


def is_possible(body: Json) -> bool:
    # With these two vLLM renders the messages, and says nothing.
    if is_true(body.get("echo")) or is_true(body.get("return_prompt_text")):
        return False
    if _looks_like_media(body["messages"]):
        return False
    # It would not cut ids, and the client's own transfer params are not rollfit's to change.
    return body.get("truncate_prompt_tokens") is None and body.get("kv_transfer_params") is None


def with_prompt_ids(body: Json, ids: Raw) -> Json:
    return body | {"kv_transfer_params": {"prompt_token_ids": ids}}


def _looks_like_media(messages: list[Json]) -> bool:
    """Even a text part does, if it has a key such as `"image_url": null`."""
    contents = (message.get("content") for message in messages)
    parts = [part for content in contents if type(content) is list for part in content]
    keys = {key for part in parts if type(part) is dict for key in part}
    return any(word in key for key in keys for word in _MEDIA_WORDS)
