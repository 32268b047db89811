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
from rollfit.core.messages import derived_once
from rollfit.core.wire import Json

OWN_TOOLS = "Run the tool in your agent, and declare it as a `function` tool."
KINDS = ("function", "custom", "namespace", "tool_search")

# Some types end in a variant or a date.
_PROVIDER_RUN = (
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "web_search",
)
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")


class Tool(NamedTuple):
    """As the agent knows it."""

    kind: str
    name: str
    namespace: str | None = None

    @property
    def is_plain(self) -> bool:
        return self.kind == "function" and not self.namespace

    @property
    def flat_name(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


SEARCH = Tool("tool_search", "tool_search")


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
        """Of how it names its tools."""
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


def is_provider_run(spec: Fields) -> bool:
    kind = spec.get("type", str) or ""
    if kind == "tool_search":
        return spec.get("execution", str) != "client"
    return kind.startswith(_PROVIDER_RUN)


def declared(holder: Fields) -> Iterator[tuple[Tool, Json]]:
    """Each of the holder's `tools` that can be served, with its function in chat."""
    for spec in holder.children("tools"):
        if is_provider_run(spec):
            spec.note("tools_left_out")
        elif spec.one_of("type", KINDS, OWN_TOOLS) == "namespace":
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
    tool = SEARCH if kind == "tool_search" else Tool(kind, spec.need("name", str), namespace)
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
    """The model is shown the grammar. Holding it to one would force tokens into its reply."""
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
