"""A Messages request, as a chat request."""

from collections.abc import Collection

from rollfit.apis.base import Translation
from rollfit.apis.translation import prompt
from rollfit.apis.translation.fields import Fields
from rollfit.apis.translation.history import ChatBuilder
from rollfit.core.wire import Json

_OWN_TOOLS = "Run the tool in your agent, and declare it with `name` and `input_schema`."
_STATELESS = "It keeps no conversation state: send the whole history in `messages`."
_FITS = "Leave it out: rollfit fits the history to the window itself."

REFUSED = {
    "container": _OWN_TOOLS,
    "mcp_servers": _OWN_TOOLS,
    "thread": _STATELESS,
    "resumption": _STATELESS,
    "compaction": _FITS,
    "fallbacks": "Leave it out: only `model` is sampled.",
}
WITHOUT_EFFECT = (
    "cache_control",
    "diagnostics",
    "inference_geo",
    "metadata",
    "service_tier",
    "speed",
)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Tools that only Anthropic's own servers run. Each type goes on with a variant or a date.
_PROVIDER_RUN = ("advisor_", "code_execution_", "tool_search_tool_", "web_fetch_", "web_search_")


_AS_TEXT = "Send other content as a `text` block, and run tools in your agent."
_CONTENT = ("text", "image", "document")
_RESULT = (*_CONTENT, "tool_reference")
_BLOCKS = {
    "system": ("text", "tool_addition"),
    "user": (*_CONTENT, "tool_result"),
    "assistant": ("text", "thinking", "tool_use"),
}
# Claude Code starts its system text with this line. It changes from call to call, so it would
# defeat the prefix cache and keep a trainer from merging turns.
_BILLING = "x-anthropic-billing-header"


def to_chat(document: Json, engine_fields: Collection[str]) -> Translation:
    request = Fields(document)
    request.refuse(REFUSED)
    _check_edits(request.child("context_management"))
    chat = {
        **_conversation(request),
        **prompt.sampling(request, "max_tokens", engine_fields),
        **_tools(request),
        **_output(request),
        **_thinking(request),
    }
    if stops := request.strings("stop_sequences"):
        request.refuse({"stop": "Put every stop string in `stop_sequences`."})
        chat["stop"] = stops
    request.close(*WITHOUT_EFFECT)
    return Translation(prompt.present(chat), tuple(sorted(request.notes)))


def _check_edits(management: Fields) -> None:
    for edit in management.children("edits"):
        # Coding agents send this edit on every call, and it asks for no change.
        if edit.raw.get("keep") not in ("all", {"type": "all"}):
            raise management.unsupported("edits", _FITS)
    management.close()


def _conversation(request: Fields) -> Json:
    messages = _chat_messages(request)
    last = messages[-1]
    if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
        # A prefill: in this API the reply continues a final assistant message.
        prefill = {"continue_final_message": True, "add_generation_prompt": False}
        return {"messages": messages, **prefill}
    return {"messages": messages}


def _tools(request: Fields) -> Json:
    tools = []
    for tool in request.children("tools"):
        if (tool.get("type", str) or "").startswith(_PROVIDER_RUN):
            request.note("tools_left_out")
        else:
            tools.append(_tool(tool))
    spec = request.child("tool_choice")
    kind = spec.one_of("type", (*_CHOICES, "tool"), default="auto")
    choice = prompt.named_choice(spec.need("name", str)) if kind == "tool" else _CHOICES[kind]
    fields = prompt.tool_fields(request, tools, choice)
    if spec.get("disable_parallel_tool_use", bool):
        fields["parallel_tool_calls"] = False
    spec.close()
    return fields


def _tool(tool: Fields) -> Json:
    tool.one_of("type", ("custom",), _OWN_TOOLS, default="custom")
    tool.refuse({"input_examples": "Put the examples in the tool's `description`."})
    if tool.get("defer_loading", bool):
        tool.note("tools_adapted")  # a template cannot hold a tool back
    function = prompt.function(tool.need("name", str), tool, tool.need("input_schema", dict))
    tool.close("allowed_callers", "cache_control", "eager_input_streaming")
    return {"type": "function", "function": function}


def _output(request: Fields) -> Json:
    config = request.child("output_config")
    fields: Json = {"reasoning_effort": config.get("effort", str)}
    for spec in (request.child("output_format"), config.child("format")):  # older name, newer
        if spec.raw:
            spec.one_of("type", ("json_schema",))
            fields["response_format"] = prompt.schema_format(spec)
            spec.close()
    config.refuse({"task_budget": "Leave it out, and limit each reply with `max_tokens`."})
    config.close()
    return fields


def _thinking(request: Fields) -> Json:
    thinking = request.child("thinking")
    if not thinking.raw:
        return {}
    kind = thinking.one_of("type", ("enabled", "adaptive", "disabled"))
    if thinking.any("budget_tokens") is not None:
        # vLLM keeps a budget by forcing tokens into the reply, which would then be trained on.
        thinking.note("field_left_out")
    thinking.close("display")
    variables = request.child("chat_template_kwargs").raw
    return {"chat_template_kwargs": {"enable_thinking": kind != "disabled", **variables}}


def _chat_messages(request: Fields) -> list[Json]:
    history = ChatBuilder()
    if request.any("system") is not None:
        _add_system(request.blocks("system", "text"), history)
    before = len(history.messages)
    history.add_items(request, "messages", lambda message: _add_message(message, history))
    if history.messages[-1:] == [{"role": "assistant", "content": ""}]:
        history.messages.pop()  # an empty prefill asks for a fresh turn
    if len(history.messages) == before:
        raise request.invalid("messages", "is empty. Send at least one message.")
    return history.whole()


def _add_message(message: Fields, history: ChatBuilder) -> None:
    role = message.one_of("role", _BLOCKS)
    blocks = message.blocks("content", "text")
    kinds = [block.one_of("type", _BLOCKS[role], _AS_TEXT) for block in blocks]
    blocks_with_kinds = list(zip(kinds, blocks, strict=True))
    if role == "assistant":
        _add_assistant(blocks_with_kinds, history)
    elif role == "user":
        _add_user(blocks_with_kinds, history)
    else:
        _add_system(blocks, history)
        if message.any("clear_at") not in (None, "never") or message.any("output_config"):
            message.note("field_left_out")


def _add_system(blocks: list[Fields], history: ChatBuilder) -> None:
    parts = []
    for block in blocks:
        if block.one_of("type", _BLOCKS["system"]) == "tool_addition":
            parts.append(_reference(block.child("tool"), "name"))
            continue
        text = block.need("text", str)
        if text.startswith(_BILLING):
            text = text.partition("\n")[2]
        if text:
            parts.append(prompt.text_part(text))
    if parts:
        history.say("system", parts)


def _add_assistant(blocks: list[tuple[str, Fields]], history: ChatBuilder) -> None:
    thoughts = [block.need("thinking", str) for kind, block in blocks if kind == "thinking"]
    if any(thoughts):
        history.reason("".join(thoughts))
    texts = [block.need("text", str) for kind, block in blocks if kind == "text"]
    calls = [block for kind, block in blocks if kind == "tool_use"]
    if texts or not calls:
        history.say("assistant", [prompt.text_part(text) for text in texts])
    for call in calls:
        arguments = prompt.arguments(call, "input")
        history.call(call.need("id", str), call.need("name", str), arguments)


def _add_user(blocks: list[tuple[str, Fields]], history: ChatBuilder) -> None:
    """Tool results go first, since in a chat they must directly follow their calls."""
    parts: list[Json] = []
    for kind, block in blocks:
        if kind == "tool_result":
            history.result(block.need("tool_use_id", str), _result(block))
        else:
            parts += _parts(block, _CONTENT)
    if parts or not blocks:
        history.say("user", parts)


def _result(result: Fields) -> list[Json]:
    blocks = [] if result.any("content") is None else result.blocks("content", "text")
    parts = [part for block in blocks for part in _parts(block, _RESULT)]
    if result.get("is_error", bool):
        # Chat has no such flag, so the text has to say it.
        text = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
        says_so = "error" in text.partition("\n")[0].lower()
        parts.insert(0, prompt.text_part(text if says_so else f"Error: {text}"))
    return parts


def _parts(block: Fields, allowed: tuple[str, ...]) -> list[Json]:
    match block.one_of("type", allowed, _AS_TEXT):
        case "text":
            return [prompt.text_part(block.need("text", str))]
        case "image":
            return [prompt.image_part(_image_url(block.child("source")))]
        case "tool_reference":
            return [_reference(block, "tool_name")]
        case _:
            return _document(block)


def _reference(reference: Fields, key: str) -> Json:
    """A reference loads a deferred tool. Here every tool is in the prompt from the start."""
    reference.one_of("type", ("tool_reference",), "Declare the tool in `tools`, and refer to it.")
    reference.note("tools_adapted")
    return prompt.tools_found([reference.need(key, str)])


def _image_url(source: Fields) -> str:
    kind = source.one_of("type", ("base64", "url"), "It stores no files: send the image.")
    if kind == "url":
        return source.need("url", str)
    return f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"


def _document(document: Fields) -> list[Json]:
    document.child("citations").refuse({"enabled": "Leave it out, and ask for quotes in the text."})
    headings = (document.get("title", str), document.get("context", str))
    parts = [prompt.text_part(text) for text in headings if text]
    source = document.child("source")
    kind = source.one_of("type", ("text", "content"), "Send the file's text or images.")
    if kind == "text":
        return [*parts, prompt.text_part(source.need("data", str))]
    for block in source.blocks("content", "text"):
        parts += _parts(block, ("text", "image"))
    return parts
