"""Under --lean-replies, spare an agent the ids and logprobs that only rollfit asked for.

Its SDK would build an object for each. The record is made from the whole reply all the same.
"""

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from rollfit.core.reply import NULL, Chunk, Reply
from rollfit.core.request import ModelRequest
from rollfit.core.wire import dumps, is_true

_ASKING_FOR_IDS = ("return_token_ids", "return_prompt_token_ids")  # the second is SGLang's
_ID_FIELDS = ("prompt_token_ids", "token_ids", "response_token_ids")
_PROMPT_IDS = b'"prompt_token_ids":'

_split_object = msgspec.json.Decoder(dict[str, Raw]).decode
_split_choices = msgspec.json.Decoder(list[dict[str, Raw]] | None).decode


class Lean:
    def __init__(self, request: ModelRequest) -> None:
        self._keeps_ids = any(is_true(request.body.get(name)) for name in _ASKING_FOR_IDS)
        self._keeps_logprobs = request.asks_for_logprobs
        self._unasked: list[str] = []
        if not self._keeps_ids:
            self._unasked += _ID_FIELDS
        if not self._keeps_logprobs:
            self._unasked.append("logprobs")

    def chunk(self, chunk: Chunk) -> Chunk:
        """For the APIs that relay its bytes. The fields are null, as a server would have them."""
        if not self._unasked:
            return chunk
        fields = _split_object(chunk.data if self._keeps_ids else _without_prompt_ids(chunk))
        lean: dict[str, object] = {**self._blanked(fields)}
        if choices := _split_choices(fields.get("choices", NULL)):
            lean["choices"] = list(map(self._blanked, choices))
        return replace(chunk, data=dumps(lean))

    def reply(self, reply: Reply) -> Reply:
        """For the APIs that write their own."""
        generations = reply.generations
        if not self._keeps_logprobs:
            generations = [replace(each, logprobs=()) for each in generations]
        if self._keeps_ids:
            return replace(reply, generations=generations)
        # These two may be known only from the ids.
        counts = {"prompt_tokens": reply.prompt_tokens, "reply_tokens": reply.reply_tokens}
        generations = [replace(each, token_ids=None) for each in generations]
        usage = replace(reply.usage, **counts)
        return replace(reply, generations=generations, prompt_ids=None, usage=usage)

    def _blanked(self, fields: dict[str, Raw]) -> dict[str, Raw]:
        return fields | {name: NULL for name in self._unasked if name in fields}


def _without_prompt_ids(chunk: Chunk) -> bytes:
    """Even skipping them would be most of the parser's work."""
    data, ids = chunk.data, chunk.prompt_ids
    key = data.find(_PROMPT_IDS)
    start = key + len(_PROMPT_IDS)
    if ids is None or key < 0 or not data.startswith(ids, start):
        return data
    return b"".join([data[:start], b"null", data[start + len(ids) :]])
