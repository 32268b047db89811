"""The `system` and `messages` of a Messages request, as chat messages."""

from rollfit.apis.translation import prompt
from rollfit.apis.translation.fields import Fields
from rollfit.apis.translation.history import History
from rollfit.core.wire import Json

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


def chat_messages(request: Fields) -> list[Json]:
    history = History()
    if request.any("system") is not None:
        _add_system(request.blocks("system", "text"), history)
    before = len(history.messages)
    history.add_items(request, "messages", lambda message: _add(message, history))
    if history.messages[-1:] == [{"role": "assistant", "content": ""}]:
        history.messages.pop()  # an empty prefill asks for a fresh turn
    if len(history.messages) == before:
        raise request.invalid("messages", "is empty. Send at least one message.")
    return history.whole()


def _add(message: Fields, history: History) -> None:
    role = message.one_of("role", _BLOCKS)
    blocks = message.blocks("content", "text")
    kinds = [block.one_of("type", _BLOCKS[role], _AS_TEXT) for block in blocks]
    if role == "assistant":
        _add_assistant(list(zip(kinds, blocks, strict=True)), history)
    elif role == "user":
        _add_user(list(zip(kinds, blocks, strict=True)), history)
    else:
        _add_system(blocks, history)
        if message.any("clear_at") not in (None, "never") or message.any("output_config"):
            message.note("field_left_out")


def _add_system(blocks: list[Fields], history: History) -> None:
    parts = []
    for block in blocks:
        if block.one_of("type", _BLOCKS["system"]) == "tool_addition":
            parts.append(_reference(block.child("tool"), "name"))
            continue
        text = block.need("text", str)
        if text := text.partition("\n")[2] if text.startswith(_BILLING) else text:
            parts.append(prompt.text_part(text))
    if parts:
        history.say("system", parts)


def _add_assistant(blocks: list[tuple[str, Fields]], history: History) -> None:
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


def _add_user(blocks: list[tuple[str, Fields]], history: History) -> None:
    """Results come first wherever they stood: in chat they must follow their calls directly."""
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
    """It loads a deferred tool, which here is in the prompt already."""
    reference.one_of("type", ("tool_reference",), "Declare the tool in `tools`, and refer to it.")
    reference.note("tools_adapted")
    return prompt.tools_found([reference.need(key, str)])


def _image_url(source: Fields) -> str:
    if source.one_of("type", ("base64", "url"), "It stores no files: send the image.") == "url":
        return source.need("url", str)
    return f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"


def _document(document: Fields) -> list[Json]:
    document.child("citations").refuse({"enabled": "Leave it out, and ask for quotes in the text."})
    headings = (document.get("title", str), document.get("context", str))
    parts = [prompt.text_part(text) for text in headings if text]
    source = document.child("source")
    if source.one_of("type", ("text", "content"), "Send the file's text or images.") == "text":
        return [*parts, prompt.text_part(source.need("data", str))]
    for block in source.blocks("content", "text"):
        parts += _parts(block, ("text", "image"))
    return parts
