"""A call as vLLM wants it, and what its own request fields mean."""

import hashlib
import re
from collections.abc import Mapping
from functools import lru_cache

from rollfit.core.request import ModelRequest
from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json, dumps, dumps_as_python, whole_number
from rollfit.engines.base import Post

OWN_FIELDS = (
    "allowed_token_ids",
    "bad_words",
    "cache_salt",
    "chat_template_kwargs",
    "frequency_penalty",
    "ignore_eos",
    "include_stop_str_in_output",
    "logit_bias",
    "min_p",
    "min_tokens",
    "mm_processor_kwargs",
    "presence_penalty",
    "priority",
    "repetition_penalty",
    "return_token_ids",
    "seed",
    "skip_special_tokens",
    "stop",
    "stop_token_ids",
    "structured_outputs",
    "thinking_token_budget",
    "top_k",
    "vllm_xargs",
)
SAMPLING_FIELDS = (
    *NEUTRAL,
    "seed",
    "allowed_token_ids",
    "bad_words",
    "logit_bias",
    "min_tokens",  # it forbids the end token
    "use_beam_search",
)
_ROUTES = {"chat": "chat/completions", "completions": "completions"}
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "min_tokens")


def encode(
    request: ModelRequest,
    base_path: str,
    headers: Mapping[str, str],
    call_id: str,
    version: str | None,
) -> Post:
    body = request.body | _asking_for_ids(request, version)
    data = dumps(body) if request.is_strict_json else dumps_as_python(body)
    if "request_id" not in body:  # the header would override it
        headers = {"x-request-id": call_id, **headers}
    return Post(f"{base_path}/{_ROUTES[request.form]}", data, headers)


def salted(body: Json, salt: str) -> Json:
    if own := body.get("cache_salt"):
        # Joined, the two could be longer than vLLM allows.
        salt = hashlib.sha256(dumps([salt, own])).hexdigest()
    return body | {"cache_salt": salt}


def _asking_for_ids(request: ModelRequest, version: str | None) -> Json:
    """The fields that ask for ids, logprobs and usage, and leave whatever more was asked for."""
    body = request.body
    fields: Json = {"return_token_ids": True}
    if lacks_token_ids(version):
        fields["return_tokens_as_token_ids"] = True
    if request.form == "chat":
        fields["logprobs"] = True
        if body.get("top_logprobs", 0) is None:  # which some versions take for "no logprobs"
            fields["top_logprobs"] = 0
    elif body.get("logprobs") is None or body["logprobs"] is False:
        fields["logprobs"] = 0
    options = body.get("stream_options") or {}
    if request.stream and isinstance(options, dict):
        fields["stream_options"] = options | {"include_usage": True}
    return fields


@lru_cache(maxsize=8)
def lacks_token_ids(version: str | None) -> bool:
    """Before 0.10.2, `return_token_ids` is ignored. A source build calls itself 0.1 and is new."""
    numbers = re.findall(r"\d{1,6}", version or "")
    release = tuple(map(int, numbers[:3]))
    return (0, 2) <= release < (0, 10, 2)


def makes_own_prompt(body: Json) -> bool:
    transfer = body.get("kv_transfer_params")
    if isinstance(transfer, dict) and transfer.get("prompt_token_ids") is not None:
        return True
    if body.get("prompt_embeds") is not None:
        return True
    # A negative length means "whatever fills the window".
    return (whole_number(body.get("truncate_prompt_tokens")) or 0) < 0


def prompt_tokens_kept(body: Json) -> int | None:
    kept = whole_number(body.get("truncate_prompt_tokens")) or 0
    return kept if kept > 0 else None


def without_limit(request: ModelRequest) -> Json | None:
    """Before 0.32, a limit that the window has no room for is an overflow in itself."""
    if request.form != "chat":
        return None  # a completion with no limit gets 16 tokens
    return {name: value for name, value in request.body.items() if name not in _LIMIT_FIELDS}
