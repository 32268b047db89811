"""A Responses request's `tool_choice`, and so which tools the model is offered."""

from rollfit.apis.responses.tools import KINDS, OWN_TOOLS, SEARCH, Tool, Toolbox, is_provider_run
from rollfit.apis.translation import prompt
from rollfit.apis.translation.fields import Fields
from rollfit.core.wire import Json

_UNKNOWN = "names a tool that is not in `tools`. Add it there."


def tool_fields(request: Fields, toolbox: Toolbox) -> Json:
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
            if SEARCH in offered:
                listed.add(SEARCH)
        elif not is_provider_run(entry):
            kind = entry.one_of("type", KINDS, OWN_TOOLS, default="function")
            listed.add(Tool(kind, entry.need("name", str), entry.get("namespace", str)))
    if listed.difference(*map(_spellings, offered)):
        raise spec.invalid("tools", _UNKNOWN)
    return [tool for tool in offered if listed & _spellings(tool)]


def _spellings(tool: Tool) -> set[Tool]:
    """The entries of `allowed_tools` that allow it."""
    if not tool.namespace:
        return {tool}
    return {tool, tool._replace(namespace=None), Tool("namespace", tool.namespace)}
