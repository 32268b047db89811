"""Give an agent only the first of a reply's tool calls, where the server was not told to."""

from msgspec.structs import replace

from rollfit.core.reply import Chunk, Generation, Reply
from rollfit.core.wire import dumps, loads


def of_reply(reply: Reply) -> Reply:
    generations = [replace(each, tool_calls=each.tool_calls[:1]) for each in reply.generations]
    return replace(reply, generations=generations)


def of_chunk(chunk: Chunk) -> Chunk:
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
