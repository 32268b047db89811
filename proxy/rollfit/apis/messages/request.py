"""A Messages request, as a chat request."""

from collections.abc import Collection

from rollfit.apis.base import Translation
from rollfit.apis.messages.history import chat_messages
from rollfit.apis.translation import prompt
from rollfit.apis.translation.fields import Fields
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
# Each type ends in a variant or a date.
_PROVIDER_RUN = ("advisor_", "code_execution_", "tool_search_tool_", "web_fetch_", "web_search_")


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
    messages = chat_messages(request)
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
