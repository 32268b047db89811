"""What both APIs take from a reply. Neither has more than one choice."""

from collections.abc import Callable

from msgspec import Raw
from msgspec.structs import replace

from rollfit.apis.translation.prompt import present
from rollfit.core.reply import Chunk, Generation, Reply, ToolCall
from rollfit.core.wire import Json, dumps, loads


class PlainWriter:
    """Writes nothing until it has the whole reply."""

    def __init__(self, translate: Callable[[Reply], Json]) -> None:
        self._translate = translate

    def chunk(self, chunk: Chunk) -> bytes:
        return b""

    def end(self, reply: Reply) -> bytes:
        return dumps(self._translate(reply))


def only_choice(reply: Reply) -> Generation:
    if not reply.generations:
        return Generation()
    return reply.generations[0]


def id_suffix(reply: Reply) -> str:
    """The chat id without `chatcmpl-`. A placeholder's starts with `drop-`."""
    return (reply.id or "").removeprefix("chatcmpl-")


def tool_calls(reply: Reply) -> list[ToolCall]:
    """Each with an id, which both APIs require."""
    return [
        replace(call, id=call.id or f"call_{id_suffix(reply)}_{position}")
        for position, call in enumerate(only_choice(reply).tool_calls)
    ]


def arguments_object(call: ToolCall) -> Json | None:
    """None if they are no JSON object, which a model in training does not always write."""
    try:
        arguments = loads(call.arguments or "{}")
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def training_fields(reply: Reply) -> Json:
    """What neither API has a place for, under the record's names."""
    choice = only_choice(reply)
    fields = {
        "prompt_token_ids": reply.prompt_ids and Raw(reply.prompt_ids),
        "token_ids": choice.token_ids or None,
        "logprobs": [each.logprob for each in choice.logprobs] or None,
        "rollfit": reply.mark,
    }
    return present(fields)
