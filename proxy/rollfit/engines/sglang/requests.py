"""A call as SGLang wants it, and what its own request fields mean."""

from collections.abc import Mapping
from typing import Any

from rollfit.core.reply import Reply
from rollfit.core.request import ModelRequest
from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json
from rollfit.engines import requests
from rollfit.engines.base import Post
from rollfit.engines.sglang.rules import Rules

OWN_FIELDS = (
    "cache_salt",
    "chat_template_kwargs",
    "custom_logit_processor",
    "custom_params",
    "ebnf",
    "extra_key",
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "min_p",
    "min_tokens",
    "mm_processor_kwargs",
    "no_stop_trim",
    "presence_penalty",
    "priority",
    "regex",
    "repetition_penalty",
    "return_token_ids",
    "seed",
    "separate_reasoning",
    "skip_special_tokens",
    "stop",
    "stop_regex",
    "stop_token_ids",
    "top_k",
)
SAMPLING_FIELDS = (
    *NEUTRAL,
    "seed",
    "logit_bias",
    "min_tokens",  # it forbids the end token
    "custom_logit_processor",
    "custom_params",
    "watermark",
)
PROMPT_FIELDS = (
    "tools",
    "tool_choice",
    "reasoning",
    "reasoning_effort",
    "thinking",
    "chat_template_kwargs",
)
_FORCING_FIELDS = ("regex", "ebnf", "json_schema", "custom_logit_processor")
# In a chat with tools, these put under a grammar the whole reply, or each tool call.
_PARSERS_FORCING_REPLIES = ("glm47", "flint")
_PARSERS_FORCING_CALLS = ("kimi_k3", "inkling", "inkling2", "ergo")
_MEDIA_PARTS = ("video_url", "audio_url", "input_audio")
_REFUSED_IN_A_STREAM = ("return_token_ids", "return_prompt_token_ids")


def encode(
    request: ModelRequest, base_path: str, headers: Mapping[str, str], rules: Rules, *, stream: bool
) -> Post:
    body = request.body | requests.asking_for_logprobs(request)
    body.pop("return_routed_experts", None)  # no agent gets them
    if request.stream and not stream:
        body |= {"stream": False, "stream_options": None}
    if body.get("top_k") == 0:  # which to vLLM and in a pin keeps every token, and is refused here
        body["top_k"] = -1
    if request.form == "chat" and stream:
        body |= dict.fromkeys(_REFUSED_IN_A_STREAM, False)
        body |= {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
    elif rules.has_return_token_ids:
        body["return_token_ids"] = True
    elif rules.has_chat_ids and request.form == "chat":
        body |= {"return_prompt_token_ids": True, "return_meta_info": True}
    return requests.post(request.with_body(body), base_path, headers)


def with_reasoning_content(body: Json) -> Json:
    """For the releases that know an assistant's reasoning by no other name."""
    return body | {"messages": [_renamed(message) for message in body["messages"]]}


def _renamed(message: Json) -> Json:
    if "reasoning" not in message:
        return message
    rest = {name: value for name, value in message.items() if name != "reasoning"}
    return rest | {"reasoning_content": message["reasoning"]}


def makes_own_prompt(body: Json) -> bool:
    if body.get("input_ids") is not None or body.get("session_params") is not None:
        return True
    # /tokenize counts the one token that stands for a video or a sound, and not its own.
    messages = body.get("messages")
    return isinstance(messages, list) and any(map(_has_media, messages))


def _has_media(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("content"), list):
        return False
    parts = message["content"]
    return any(isinstance(part, dict) and part.get("type") in _MEDIA_PARTS for part in parts)


def forces_tokens(body: Json, reply: Reply, tool_parser: str | None) -> bool:
    if any(body.get(name) is not None for name in _FORCING_FIELDS):
        return True
    if requests.asks_for_grammar(body):
        return True
    if not requests.offers_tools(body):
        return False
    if tool_parser in _PARSERS_FORCING_REPLIES:
        return True
    if not requests.may_have_begun_a_call(reply):
        return False
    if tool_parser == "response_template" and requests.asks_for_one_call(body):
        return True
    return tool_parser in _PARSERS_FORCING_CALLS or requests.has_strict_tool(body)
