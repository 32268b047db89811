"""A Responses request, as a chat request."""

from collections.abc import Collection

from rollfit.apis.base import Translation
from rollfit.apis.responses.reply import UNENCRYPTED, asks_for_logprobs
from rollfit.apis.responses.tools import (
    CALLS,
    OWN_TOOLS,
    Tool,
    Toolbox,
    call_as_written,
    declared,
    tool_fields,
)
from rollfit.apis.translation import prompt
from rollfit.apis.translation.fields import Fields
from rollfit.apis.translation.history import ChatBuilder
from rollfit.core.wire import Json

_STATELESS = "It keeps no conversation state: send the whole history in `input`."
_FOREGROUND = "Leave it out and wait for the reply, or set `stream`."
_NO_FILES = "Send a file's text as `input_text`, and an image as a URL or data URL in `image_url`."

REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "background": _FOREGROUND,
    "background_options": _FOREGROUND,
    "prompt": "It stores no prompts: send the text in `instructions` and `input`.",
    "context_management": "Leave it out: rollfit fits the history to the window itself.",
    "moderation": "Leave it out, and moderate in your agent.",
}
WITHOUT_EFFECT = (
    "access_programs",
    "client_metadata",
    "image",
    "max_tool_calls",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "storage_routing",
    "store",
    "stream_options",
    "truncation",
    "user",
)
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_ITEMS = ("message", "reasoning", "additional_tools", "agent_message", *CALLS, *_RESULTS)
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_PARTS = (*_TEXT_KEYS, "input_image")


def to_chat(document: Json, engine_fields: Collection[str]) -> Translation:
    request = Fields(document)
    request.refuse(REFUSED)
    request.strings("include")
    top_logprobs = request.get("top_logprobs", int)
    toolbox = Toolbox(request)
    chat = {
        "messages": _messages(request, toolbox),
        **prompt.sampling(request, "max_output_tokens", engine_fields),
        **tool_fields(request, toolbox),
        "parallel_tool_calls": request.get("parallel_tool_calls", bool),
        "reasoning_effort": _effort(request.child("reasoning")),
        "response_format": _format(request.child("text")),
    }
    if asks_for_logprobs(document):
        chat |= {"logprobs": True, "top_logprobs": top_logprobs or None}
    request.close(*WITHOUT_EFFECT)
    return Translation(prompt.present(chat), tuple(sorted(request.notes)))


def _messages(request: Fields, toolbox: Toolbox) -> list[Json]:
    history = ChatBuilder()
    if instructions := request.get("instructions", str):
        history.say("system", [prompt.text_part(instructions)])
    given = request.any("input")
    if isinstance(given, str):
        history.say("user", [prompt.text_part(given)])
    elif isinstance(given, list):
        history.add_items(
            request, "input", lambda item: _add(item, history, toolbox), toolbox.digest
        )
    elif given is not None:
        raise request.invalid("input", "must be a string or an array.")
    if not history.messages:
        raise request.invalid("input", "is empty. Send a string, or at least one item.")
    return history.whole()


def _add(item: Fields, history: ChatBuilder, toolbox: Toolbox) -> None:
    if item.raw.get("type") == "item_reference" or item.raw.keys() == {"id"}:
        raise item.unsupported("id", "It keeps no items to refer to: send the item itself.")
    match item.one_of("type", _ITEMS, OWN_TOOLS, default="message"):
        case "message":
            role = item.one_of("role", ("system", "developer", "user", "assistant"))
            history.say(role, _parts(item, "content"))
        case "reasoning":
            if text := _reasoning(item):
                history.reason(text)
        case "additional_tools":
            item.note("tools_adapted")  # they are offered from the start, with the others
        case "agent_message":
            history.say("user", _agent_message(item))
        case "function_call_output" if item.any("call_id") is None and item.any("name"):
            history.say("user", _unasked_output(item))
        case "function_call_output" | "custom_tool_call_output":
            history.result(item.need("call_id", str), _parts(item, "output"))
        case "tool_search_output":
            item.note("tools_adapted")
            found = [toolbox.name(tool) for tool, _ in declared(item)]
            history.result(item.need("call_id", str), [prompt.tools_found(found)])
        case _:
            call_id = item.need("call_id", str)
            name, arguments = call_as_written(item, toolbox)
            history.call(call_id, name, arguments)


def _agent_message(item: Fields) -> list[Json]:
    """A message from one of Codex's agents to another.

    Its `encrypted_content` is plain text here: it is an argument of the sender's tool call, and
    rollfit encrypts no arguments.
    """
    item.note("tools_adapted")
    keys = {"input_text": "text", "encrypted_content": "encrypted_content"}
    parts = item.blocks("content", "input_text")
    return [prompt.text_part(part.need(keys[part.one_of("type", keys)], str)) for part in parts]


def _unasked_output(item: Fields) -> list[Json]:
    """An output that answers no call becomes a user's text, since a tool message needs a call."""
    item.note("tools_adapted")
    tool = Tool("function", item.need("name", str), item.get("namespace", str))
    return [prompt.text_part(f"Output of {tool.flat_name}:\n"), *_parts(item, "output")]


def _parts(item: Fields, name: str) -> list[Json]:
    parts = []
    for part in item.blocks(name, "input_text"):
        kind = part.one_of("type", _PARTS, _NO_FILES)
        if kind == "input_image":
            part.refuse({"file_id": _NO_FILES})
            parts.append(prompt.image_part(part.need("image_url", str)))
        else:
            parts.append(prompt.text_part(part.need(_TEXT_KEYS[kind], str)))
    return parts


def _reasoning(item: Fields) -> str:
    sealed = item.get("encrypted_content", str) or ""
    parts = item.children("content")
    if not parts and sealed.startswith(UNENCRYPTED):
        return sealed.removeprefix(UNENCRYPTED)
    parts = parts or item.children("summary")
    if not parts:
        item.refuse({"encrypted_content": "Send the reasoning's text, or leave the item out."})
    return "\n".join(part.need("text", str) for part in parts)


def _effort(reasoning: Fields) -> str | None:
    effort = reasoning.get("effort", str)
    reasoning.close("context", "generate_summary", "mode", "summary")
    return effort


def _format(text: Fields) -> Json | None:
    spec = text.child("format")
    kind = spec.one_of("type", ("text", "json_object", "json_schema"), default="text")
    chat_format = prompt.schema_format(spec) if kind == "json_schema" else {"type": kind}
    spec.close()
    text.close("verbosity")
    return None if kind == "text" else chat_format
