"""The tools of a Responses request as chat's functions, and the way back for their calls.

Chat has one flat list of functions. So `close` in the namespace `agents` is offered as
`agents__close`, a free-form tool as a function of one string, and the agent's own tool search as
a function whose findings join the list. A name depends only on the request, which is how a reply
and the next request's history agree with no state between them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rollfit.apis.translation import prompt
from rollfit.apis.translation.fields import Fields
from rollfit.apis.translation.reply import arguments_object
from rollfit.core.messages import derived_once
from rollfit.core.reply import ToolCall
from rollfit.core.wire import Json

OWN_TOOLS = "Run the tool in your agent, and declare it as a `function` tool."
_KINDS = ("function", "custom", "namespace", "tool_search")
CALLS = ("function_call", "custom_tool_call", "tool_search_call")


# Tools that only OpenAI's own servers run. Some types go on with a variant or a date.
_PROVIDER_RUN = (
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "web_search",
)
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")


_UNKNOWN = "names a tool that is not in `tools`. Add it there."


class Tool(NamedTuple):
    """A tool, as the agent knows it."""

    kind: str
    name: str
    namespace: str | None = None

    @property
    def is_plain(self) -> bool:
        return self.kind == "function" and not self.namespace

    @property
    def flat_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


_SEARCH = Tool("tool_search", "tool_search")


class Toolbox:
    """Every tool that a request offers, in `tools` or in an item of its history."""

    def __init__(self, request: Fields) -> None:
        holders = [request, *_items_with_tools(request)]
        # A second search may find a tool again.
        self._functions = dict(pair for holder in holders for pair in declared(holder))
        self._names = _chat_names(self._functions)
        self._tools = {name: tool for tool, name in self._names.items()}

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._functions)

    @property
    def digest(self) -> int:
        """A number that is equal for two toolboxes that name their tools alike."""
        return hash(tuple(self._names.items()))

    def function(self, tool: Tool) -> Json:
        return {"type": "function", "function": {**self._functions[tool], "name": self.name(tool)}}

    def name(self, tool: Tool) -> str:
        """The model's name for it. A history may call tools that are no longer offered."""
        return self._names.get(tool, tool.flat_name)

    def tool(self, name: str) -> Tool:
        """What the model called. A name that it made up is the agent's to refuse."""
        return self._tools.get(name, Tool("function", name))


def _items_with_tools(request: Fields) -> list[Fields]:
    items = request.any("input")
    if not isinstance(items, list):
        return []
    return [request.child_at("input", position) for position in _positions_with_tools(items)]


@derived_once
def _positions_with_tools(items: list[object]) -> list[int]:
    return [
        position
        for position, item in enumerate(items)
        if isinstance(item, dict) and item.get("type") in _ITEMS_WITH_TOOLS
    ]


def _is_provider_run(spec: Fields) -> bool:
    kind = spec.get("type", str) or ""
    if kind == "tool_search":
        return spec.get("execution", str) != "client"
    return kind.startswith(_PROVIDER_RUN)


def declared(holder: Fields) -> Iterator[tuple[Tool, Json]]:
    """Each of the holder's `tools` that can be served, with its function in chat."""
    for spec in holder.children("tools"):
        if _is_provider_run(spec):
            spec.note("tools_left_out")
        elif spec.one_of("type", _KINDS, OWN_TOOLS) == "namespace":
            yield from _members(spec)
        else:
            yield _tool(spec, None)


def _members(namespace: Fields) -> Iterator[tuple[Tool, Json]]:
    name, about = namespace.need("name", str), namespace.get("description", str)
    for position, spec in enumerate(namespace.children("tools")):
        spec.one_of("type", ("function", "custom"), OWN_TOOLS)
        tool, function = _tool(spec, name)
        # Only once: a copy in each member would multiply the prompt.
        if about and position == 0:
            function["description"] = _paragraphs(about, function.get("description"))
        yield tool, function
    namespace.close()


def _tool(spec: Fields, namespace: str | None) -> tuple[Tool, Json]:
    spec.refuse(
        {
            "function": "Put `name` and `parameters` beside `type`: only chat nests them.",
            "async": "Leave it out, and send each result before the next request.",
        }
    )
    kind = spec.need("type", str)
    tool = _SEARCH if kind == "tool_search" else Tool(kind, spec.need("name", str), namespace)
    if kind == "custom":
        parameters: Json | None = _one_string(spec.child("format"))
    else:
        parameters = spec.get("parameters", dict)
    if spec.get("defer_loading", bool) or not tool.is_plain:
        spec.note("tools_adapted")
    function = prompt.function(tool.name, spec, parameters)
    spec.close("allowed_callers", "output_schema")
    return tool, function


def _one_string(text_format: Fields) -> Json:
    """The schema of a free-form tool. A grammar is only shown: enforcing it forces tokens."""
    description = "The tool's whole input, as free text."
    if text_format.one_of("type", ("text", "grammar"), default="text") == "grammar":
        syntax, grammar = text_format.need("syntax", str), text_format.need("definition", str)
        description = f"The tool's whole input, which must match this {syntax} grammar:\n{grammar}"
    text_format.close()
    text = {"type": "string", "description": description}
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _chat_names(tools: Iterable[Tool]) -> dict[Tool, str]:
    """Plain functions keep their names. Another tool whose name is taken gets a number."""
    names: dict[Tool, str] = {}
    taken: set[str] = set()
    clashes: Counter[str] = Counter()
    for tool in sorted(tools, key=lambda tool: not tool.is_plain):
        name = tool.flat_name
        while name in taken:
            clashes[tool.flat_name] += 1
            name = f"{tool.flat_name}_{clashes[tool.flat_name] + 1}"
        names[tool] = name
        taken.add(name)
    return names


# Calls: from a chat's one kind to the item that each tool takes, and back


def to_item(call: ToolCall, toolbox: Toolbox) -> Json:
    """A call as an item of the output, still without its id and status."""
    tool = toolbox.tool(call.name)
    if tool == _SEARCH:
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


def call_as_written(item: Fields, toolbox: Toolbox) -> tuple[str, str]:
    """The name and the arguments that the model wrote for an item of the history."""
    namespace = item.get("namespace", str)
    match item.need("type", str):
        case "tool_search_call":
            tool = _SEARCH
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


# `tool_choice`


def tool_fields(request: Fields, toolbox: Toolbox) -> Json:
    """The `tools` and the `tool_choice` of the chat."""
    offered = list(toolbox)
    choice: Json | str
    if not isinstance(request.any("tool_choice"), dict):
        choice = request.one_of("tool_choice", ("auto", "none", "required"), default="auto")
    else:
        spec = request.child("tool_choice")
        kind = spec.one_of("type", ("function", "custom", "allowed_tools"), OWN_TOOLS)
        if kind == "allowed_tools":
            # vLLM cannot hold a model to some of the tools in its prompt, so the rest are left out.
            offered = _allowed(spec, offered)
            choice = spec.one_of("mode", ("auto", "required"))
        else:
            choice = prompt.named_choice(toolbox.name(_forced(request, spec, offered)))
        spec.close()
    return prompt.tool_fields(request, [toolbox.function(tool) for tool in offered], choice)


def _forced(request: Fields, spec: Fields, offered: list[Tool]) -> Tool:
    """A choice need not give the namespace, as long as the name leaves no doubt."""
    named = Tool(spec.need("type", str), spec.need("name", str), spec.get("namespace", str))
    if named in offered:
        return named
    matches = [tool for tool in offered if tool._replace(namespace=None) == named]
    if not matches:
        raise request.invalid("tool_choice", _UNKNOWN)
    if len(matches) > 1:
        raise request.invalid("tool_choice", "names a tool of several namespaces. Add `namespace`.")
    return matches[0]


def _allowed(spec: Fields, offered: list[Tool]) -> list[Tool]:
    listed: set[Tool] = set()
    for entry in spec.children("tools"):
        if entry.raw.get("type") == "tool_search":
            if _SEARCH in offered:
                listed.add(_SEARCH)
        elif not _is_provider_run(entry):
            kind = entry.one_of("type", _KINDS, OWN_TOOLS, default="function")
            listed.add(Tool(kind, entry.need("name", str), entry.get("namespace", str)))
    if listed.difference(*map(_spellings, offered)):
        raise spec.invalid("tools", _UNKNOWN)
    return [tool for tool in offered if listed & _spellings(tool)]


def _spellings(tool: Tool) -> set[Tool]:
    """The entries of `allowed_tools` that allow it."""
    if not tool.namespace:
        return {tool}
    return {tool, tool._replace(namespace=None), Tool("namespace", tool.namespace)}
