"""Have vLLM count a prompt, and say what probably differs when its count is not rollfit's."""

from typing import Any

from rollfit.core.request import Form
from rollfit.core.wire import Json
from rollfit.engines import openai, routes
from rollfit.engines.vllm.conversation import reasoning_of
from rollfit.engines.vllm.rendering import optional_variables
from rollfit.engines.vllm.replies import reason
from rollfit.engines.vllm.rules import Rules, rules_for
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
    """A request for POST /tokenize whose prompt is the same as the real call's.

    It never raises and never changes `body`: what is malformed is left for the server to refuse.
    """
    if form == "completions":
        return routes.given(body, _COMPLETION_FIELDS)
    result = routes.given(body, _CHAT_FIELDS)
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
    if status == 400 and reason(openai.parse_error(status, data), {}) == "prompt_too_long":
        return TOO_MANY
    return routes.decode_count(status, data)


def _with_reasoning(message: Any, rules: Rules) -> Any:
    """Only the chat endpoint renames `reasoning_content` to `reasoning`."""
    if not isinstance(message, dict) or "reasoning_content" not in message:
        return message
    reasoning = reasoning_of(message, rules)
    return message if reasoning is None else {**message, "reasoning": reasoning}


# When the two counts differ

_SAME_TOKENIZER = "give --tokenizer the server's tokenizer, and use its release of transformers"
_SAME_TEMPLATE = "give --chat-template the file that the server was started with"
# An empty <think></think> block, or the like, is at most this long.
_SWITCH_TOKENS = 6


def probable_cause(body: Json, ours: int, theirs: int) -> str:
    """One sentence, chosen by the request's shape. It holds none of the request's text."""
    if not isinstance(body.get("messages"), list):
        return f"The tokenizers probably differ: {_SAME_TOKENIZER}."
    messages = [message for message in body["messages"] if isinstance(message, dict)]
    gap = abs(ours - theirs)
    if body.get("tools") and body.get("tool_choice") == "none" and theirs < ours:
        return (
            "The server probably runs with --exclude-tools-when-tool-choice-none: "
            "remove that flag, or send no tools with tool_choice none."
        )
    if body.get("tools") and gap > _SWITCH_TOKENS:
        return f"The server's template probably prints tools in another way: {_SAME_TEMPLATE}."
    if any(isinstance(message.get("content"), list) for message in messages):
        return (
            "The server probably passes content parts to its template in another form: "
            "give --chat-template-content-format the server's value."
        )
    if gap > _SWITCH_TOKENS:
        return (
            f"The server probably has another chat template or tokenizer: {_SAME_TEMPLATE}, "
            "or --tokenizer its tokenizer."
        )
    return (
        "The server probably has --default-chat-template-kwargs, such as enable_thinking: "
        f"give --chat-template-kwargs the same JSON, or else {_SAME_TOKENIZER}."
    )
