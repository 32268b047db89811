"""A call as vLLM wants it, and what its own request fields mean."""

import re
from collections.abc import Mapping
from functools import lru_cache

from rollfit.core.request import ModelRequest
from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json, whole_number
from rollfit.engines import requests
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


def encode(
    request: ModelRequest,
    base_path: str,
    headers: Mapping[str, str],
    call_id: str,
    version: str | None,
) -> Post:
    body = request.body | _asking_for_ids(request, version)
    if "request_id" not in body:  # the header would override it
        headers = {"x-request-id": call_id, **headers}
    return requests.post(request.with_body(body), base_path, headers)


def _asking_for_ids(request: ModelRequest, version: str | None) -> Json:
    """The fields that ask for ids, logprobs and usage, and leave whatever more was asked for."""
    fields = requests.asking_for_logprobs(request) | {"return_token_ids": True}
    if lacks_token_ids(version):
        fields["return_tokens_as_token_ids"] = True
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
