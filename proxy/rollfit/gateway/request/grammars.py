"""Under a pin, take out the grammars that an agent can do without.

A grammar chooses tokens for the model, so its turn cannot be trained on. Without `strict`, a tool
gets the arguments as the model wrote them. Without `parallel_tool_calls: false` the model may write
several calls, and the agent gets only the first.
"""

from typing import Any

from msgspec.structs import replace

from rollfit.core.messages import Message, Written, derived_once
from rollfit.core.reply import Chunk, Generation, Reply
from rollfit.core.wire import Json, dumps, loads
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


def reply_with_first_call(reply: Reply) -> Reply:
    generations = [replace(each, tool_calls=each.tool_calls[:1]) for each in reply.generations]
    return replace(reply, generations=generations)


def chunk_with_first_call(chunk: Chunk) -> Chunk:
    """Its bytes change too, for the APIs that relay them."""
    if not any(call.index for each in chunk.generations for call in each.tool_calls):
        return chunk
    fields = loads(chunk.data)
    for choice, generation in zip(fields["choices"], chunk.generations, strict=True):
        if generation.tool_calls:
            message = choice.get("delta") or choice["message"]
            pairs = zip(message["tool_calls"], generation.tool_calls, strict=True)
            message["tool_calls"] = [written for written, call in pairs if not call.index]
    generations = list(map(_without_later_calls, chunk.generations))
    return replace(chunk, data=dumps(fields), generations=generations)


def _without_later_calls(generation: Generation) -> Generation:
    first = [call for call in generation.tool_calls if not call.index]
    return replace(generation, tool_calls=first)
