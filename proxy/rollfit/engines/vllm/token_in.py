"""A chat whose prompt is given as ids.

vLLM has this for disaggregated serving, where the decoding server takes the prefilling server's
ids. It needs no flag, and the reply is parsed as any other chat's.
"""

from msgspec import Raw

from rollfit.core.wire import Json, is_true
from rollfit.engines.vllm.rules import release_of

_SINCE = (0, 27)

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
    # It would not cut ids, and the client's own transfer params are not rollfit's to change.
    return body.get("truncate_prompt_tokens") is None and body.get("kv_transfer_params") is None


def with_prompt_ids(body: Json, ids: Raw) -> Json:
    return body | {"kv_transfer_params": {"prompt_token_ids": ids}}
