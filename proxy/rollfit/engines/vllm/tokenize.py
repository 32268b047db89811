"""Ask vLLM's POST /tokenize a question that has the same answer as the real call."""

from typing import Any

from rollfit.core.request import Form
from rollfit.core.wire import Json
from rollfit.engines import errors, tokenize
from rollfit.engines.vllm.conversation import reasoning_of
from rollfit.engines.vllm.errors import reason
from rollfit.engines.vllm.rules import Rules, rules_for
from rollfit.engines.vllm.variables import optional_variables
from rollfit.fitting.counts import TOO_MANY, Count

_COMPLETION_FIELDS = ("model", "prompt", "add_special_tokens")
_CHAT_FIELDS = (
    "model",
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
    "mm_processor_kwargs",
    "media_io_kwargs",
    # From 0.35 /tokenize reads these, which models that render without Jinja need.
    "documents",
    "reasoning_effort",
    "response_format",
)


def tokenize_body(body: Json, form: Form, server_version: str | None) -> Json:
    """Never raises and never changes `body`: what is malformed is left for the server to refuse."""
    if form == "completions":
        return tokenize.given(body, _COMPLETION_FIELDS)
    result = tokenize.given(body, _CHAT_FIELDS)
    rules = rules_for(server_version)
    messages = result.get("messages")
    if isinstance(messages, list):
        result["messages"] = [_with_reasoning(message, rules) for message in messages]
    kwargs = result.get("chat_template_kwargs", {})
    if isinstance(kwargs, dict):
        # Older versions ignore the fields themselves, but all pass kwargs on to the template.
        variables = optional_variables(body, rules)
        merged = kwargs | variables if rules.fields_beat_kwargs else variables | kwargs
        if merged:
            result["chat_template_kwargs"] = merged
    return result


def decode_count(status: int, data: bytes) -> Count | None:
    # From 0.35 /tokenize has a limit of its own, far above the window.
    if status == 400 and reason(errors.parse(status, data), {}) == "prompt_too_long":
        return TOO_MANY
    return tokenize.decode_count(status, data)


def _with_reasoning(message: Any, rules: Rules) -> Any:
    """Only the chat endpoint renames `reasoning_content` to `reasoning`."""
    if not isinstance(message, dict) or "reasoning_content" not in message:
        return message
    reasoning = reasoning_of(message, rules)
    return message if reasoning is None else {**message, "reasoning": reasoning}
