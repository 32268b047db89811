"""A call as vLLM wants it, and what its own request fields mean."""

import re
from collections.abc import Mapping
from functools import lru_cache

from msgspec import Raw

from rollfit.core import middleware
from rollfit.core.messages import looks_like_media
from rollfit.core.reply import Reply
from rollfit.core.request import ModelRequest
from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json, is_true, whole_number
from rollfit.engines import requests
from rollfit.engines.base import Post
from rollfit.engines.vllm.rules import release_of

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
    if version is not None and release_of(version) >= (0, 35):
        fields["return_weight_versions"] = True  # for a reply that the server suspends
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


# Grammars: vLLM chooses some tokens itself, and in a reply they look sampled.

_FORCING_FIELDS = (
    "structured_outputs",
    "thinking_token_budget",
    # Before 0.12
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "structural_tag",
)


def forces_tokens(body: Json, reply: Reply, version: str | None) -> bool:
    if any(body.get(name) is not None for name in _FORCING_FIELDS):
        return True
    if requests.asks_for_grammar(body):
        return True
    if not (requests.offers_tools(body) and requests.may_have_begun_a_call(reply)):
        return False
    if has_tool_strict_levels(version) and requests.asks_for_one_call(body):
        return True
    return release_of(version) >= (0, 24) and requests.has_strict_tool(body)


def has_tool_strict_levels(version: str | None) -> bool:
    """Whether tools that are not strict may get a grammar too. 0.24 gives none, and 0.32 may.

    It does so to hold a reply to one call, under the parsers `glm45` and `glm47`, or by
    --tool-strict-level.
    """
    return release_of(version) > (0, 24)


# Token-in: a chat whose prompt is given as ids.
#
# vLLM has this for disaggregated serving, where the decoding server takes the prefilling server's
# ids. The reply is parsed as any other chat's. With rollfit's middleware, none of this is needed.

_MIDDLEWARE_SINCE = (0, 24)
_TOKEN_IN_SINCE = (0, 27)
_BEHIND_A_FLAG_SINCE = (0, 36)

PROMPT_FIELDS = (
    "tools",
    "documents",
    "reasoning_effort",
    "chat_template_kwargs",
    "add_special_tokens",
)


def lacks_token_in(version: str | None) -> str | None:
    release = release_of(version)
    if release < _MIDDLEWARE_SINCE:
        return f"vLLM takes a chat's prompt as ids from 0.24, and this is {version}"
    if release < _TOKEN_IN_SINCE:
        return f"vLLM {version} takes a chat's prompt as ids only with {middleware.FLAG}"
    return None


def flags_for_prompt_ids(version: str | None) -> str | None:
    if version and release_of(version) >= _BEHIND_A_FLAG_SINCE:
        return f"--enable-prompt-token-ids or {middleware.FLAG}"
    return None


def takes_prompt_ids(body: Json) -> bool:
    # With either of these, vLLM silently ignores the ids and renders the messages.
    if is_true(body.get("echo")) or is_true(body.get("return_prompt_text")):
        return False
    if looks_like_media(body["messages"]):
        return False
    # It would not cut ids, and the client's own transfer params are not rollfit's to change.
    return body.get("truncate_prompt_tokens") is None and body.get("kv_transfer_params") is None


def with_prompt_ids(body: Json, ids: Raw) -> Json:
    return body | {"kv_transfer_params": {"prompt_token_ids": ids}}
