"""A Responses request, as a chat request."""

from collections.abc import Collection

from rollfit.apis.responses.reply import UNENCRYPTED
from rollfit.apis.translation import prompt
from rollfit.apis.translation.fields import Fields
from rollfit.core.wire import Json

_STATELESS = "It keeps no conversation state: send the whole history in `input`."
_FOREGROUND = "Leave it out and wait for the reply, or set `stream`."
_OWN_TOOLS = "Run the tool in your agent, and declare it as a `function` tool."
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
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_PARTS = (*_TEXT_KEYS, "input_image")


def to_chat(document: Json, engine_fields: Collection[str]) -> Json:
    request = Fields(document)
    request.refuse(REFUSED)
    request.strings("include")
    top_logprobs = request.get("top_logprobs", int)
    chat = {
        "messages": _messages(request),
        **prompt.sampling(request, "max_output_tokens", engine_fields),
        **_tools(request),
        "parallel_tool_calls": request.get("parallel_tool_calls", bool),
        "reasoning_effort": _effort(request.child("reasoning")),
        "response_format": _format(request.child("text")),
    }
    if top_logprobs:
        chat |= {"logprobs": True, "top_logprobs": top_logprobs}
    request.close(*WITHOUT_EFFECT)
    return prompt.present(chat)


def _messages(request: Fields) -> list[Json]:
    history = prompt.History()
    if instructions := request.get("instructions", str):
        history.say("system", [prompt.text_part(instructions)])
    items = request.any("input")
    if isinstance(items, str):
        history.say("user", [prompt.text_part(items)])
    elif items is not None:
        for item in request.blocks("input", "message"):
            _add(item, history)
    if not history.messages:
        raise request.invalid("input", "is empty. Send a string, or at least one item.")
    return history.messages


def _add(item: Fields, history: prompt.History) -> None:
    if item.raw.get("type") == "item_reference" or item.raw.keys() == {"id"}:
        raise item.unsupported("id", "It keeps no items to refer to: send the item itself.")
    match item.one_of("type", _ITEMS, _OWN_TOOLS, default="message"):
        case "message":
            role = item.one_of("role", ("system", "developer", "user", "assistant"))
            history.say(role, _parts(item, "content"))
        case "reasoning":
            if text := _reasoning(item):
                history.reason(text)
        case "function_call":
            name, arguments = item.need("name", str), item.need("arguments", str)
            history.call(item.need("call_id", str), name, arguments)
        case "function_call_output":
            history.result(item.need("call_id", str), _parts(item, "output"))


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


def _tools(request: Fields) -> Json:
    tools = [_tool(tool) for tool in request.children("tools")]
    if not isinstance(request.any("tool_choice"), dict):
        mode = request.one_of("tool_choice", ("auto", "none", "required"), default="auto")
        return prompt.tool_fields(request, tools, mode)
    spec = request.child("tool_choice")
    choice: Json | str
    if spec.one_of("type", ("function", "allowed_tools"), _OWN_TOOLS) == "function":
        choice = prompt.named_choice(spec)
    else:
        # vLLM cannot hold a model to some of the tools in its prompt, so the rest are left out.
        allowed = {tool.need("name", str) for tool in spec.children("tools")}
        if allowed - {tool["function"]["name"] for tool in tools}:
            raise spec.invalid("tools", "names a tool that is not in `tools`. Add it there.")
        tools = [tool for tool in tools if tool["function"]["name"] in allowed]
        choice = spec.one_of("mode", ("auto", "required"))
    spec.close()
    return prompt.tool_fields(request, tools, choice)


def _tool(tool: Fields) -> Json:
    tool.one_of("type", ("function",), _OWN_TOOLS)
    tool.refuse(
        {
            "function": "Put `name` and `parameters` beside `type`: only chat nests them.",
            "defer_loading": "Leave it out: there is no tool search, so the model sees every tool.",
            "async": "Leave it out, and send each result before the next request.",
        }
    )
    function = prompt.function_tool(tool, tool.get("parameters", dict))
    tool.close("allowed_callers", "output_schema")
    return function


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
