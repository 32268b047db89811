"""Under a pin, take out the grammars that an agent can do without.

A grammar chooses tokens for the model, so its turn cannot be trained on. Without `strict`, a tool
gets the arguments as the model wrote them. Without `parallel_tool_calls: false` the model may write
several calls, and one_call.py gives the agent the first.
"""

from typing import Any

from rollfit.core.messages import Message, Written, derived_once
from rollfit.core.reply import Reply
from rollfit.core.wire import Json, dumps
from rollfit.engines.base import Engine
from rollfit.engines.requests import asks_for_one_call, is_strict, offers_tools


def without_optional(body: Json, engine: Engine) -> Json | None:
    """None if it has none, or also has a grammar that the agent relies on."""
    tools = body.get("tools")
    if not (isinstance(tools, list) and offers_tools(body)):
        return None
    if engine.forces_tokens(body, Reply()):  # whatever the model writes
        return None
    lenient = _lenient_tools(tools)
    if lenient is None and not asks_for_one_call(body):
        return None
    rest = {name: value for name, value in body.items() if name != "parallel_tool_calls"}
    return rest | {"tools": lenient or tools}


@derived_once
def _lenient_tools(tools: list[Any]) -> list[Any] | None:
    if not any(map(is_strict, tools)):
        return None
    lenient = [_lenient(tool) if is_strict(tool) else tool for tool in tools]
    if type(tools) is Written:  # later turns share it too
        return Written(lenient, dumps(lenient))
    return lenient


def _lenient(tool: Json) -> Json:
    function = {name: value for name, value in tool["function"].items() if name != "strict"}
    return Message(tool | {"function": function})
