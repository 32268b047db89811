"""A tool call, from chat's one kind to the item that its tool takes, and back."""

from rollfit.apis.responses.tools import SEARCH, Tool, Toolbox
from rollfit.apis.translation import prompt
from rollfit.apis.translation.fields import Fields
from rollfit.apis.translation.reply import arguments_object
from rollfit.core.reply import ToolCall
from rollfit.core.wire import Json

CALLS = ("function_call", "custom_tool_call", "tool_search_call")


def to_item(call: ToolCall, toolbox: Toolbox) -> Json:
    """The item, but for its id and status."""
    tool = toolbox.tool(call.name)
    if tool == SEARCH:
        query = arguments_object(call) or {}
        item: Json = {"type": "tool_search_call", "execution": "client", "arguments": query}
    elif tool.kind == "custom":
        item = {"type": "custom_tool_call", "name": tool.name, "input": _free_text(call)}
    else:
        item = {"type": "function_call", "name": tool.name, "arguments": call.arguments}
    return prompt.present({**item, "call_id": call.id, "namespace": tool.namespace})


def _free_text(call: ToolCall) -> str:
    """Arguments of another shape go to the tool as written, and the tool says what is wrong."""
    text = (arguments_object(call) or {}).get("input")
    return text if isinstance(text, str) else call.arguments


def to_chat(item: Fields, toolbox: Toolbox) -> tuple[str, str]:
    """The name and the arguments that the model wrote for an item of the history."""
    namespace = item.get("namespace", str)
    match item.need("type", str):
        case "tool_search_call":
            tool = SEARCH
            arguments = prompt.arguments(item, "arguments")
        case "custom_tool_call":
            tool = Tool("custom", item.need("name", str), namespace)
            arguments = prompt.as_json({"input": item.need("input", str)})
        case _:
            tool = Tool("function", item.need("name", str), namespace)
            arguments = item.need("arguments", str)
    if not tool.is_plain:
        item.note("tools_adapted")
    return toolbox.name(tool), arguments
