"""The ids at a reply's end whose text its agent never got, and which so must carry no loss.

A server that accepts several tokens in one step may return some from behind a stop string. And an
agent that asked for one tool call gets only the first, however many the model wrote.
"""

import re
from collections import Counter
from collections.abc import Sequence

from rollfit.core.reply import Generation
from rollfit.core.wire import Json, whole_number
from rollfit.engines.requests import asks_for_one_call
from rollfit.gateway.stages import Asked
from rollfit.models.model import Model
from rollfit.prompts.tokenizers import Vocabulary

_LAST_TOKENS = 64  # more than any server accepts in one step


def count(generation: Generation, asked: Asked, model: Model) -> int:
    ids, vocabulary, body = generation.token_ids, model.vocabulary, asked.request.body
    if ids and asked.takes_one_call and len(generation.tool_calls) > 1:
        return _behind_first_call(ids, vocabulary)
    if not ids or vocabulary is None or not model.knows_ids(ids):
        return 0
    if hides_a_call(generation, filtered_tools(body), vocabulary):
        return _behind_first_call(ids, vocabulary)
    return _behind_stop_string(generation, body, vocabulary)


def _behind_stop_string(generation: Generation, body: Json, vocabulary: Vocabulary) -> int:
    """How many ids follow the one that completed a stop string."""
    ids = generation.token_ids or []
    stops = _possible_stops(generation, body)
    if not stops:
        return 0
    start = max(0, len(ids) - _LAST_TOKENS)
    # A server skips special tokens by default, so one counts only in a stop that it has named.
    with_special = isinstance(generation.stop, str)

    def matches(end: int) -> int:
        text = vocabulary.decode(ids[start:end], with_special=with_special)
        return sum(map(text.count, stops))

    ignored = matches(max(0, whole_number(body.get("min_tokens")) or 0))
    kept = len(ids)
    while kept > start and matches(kept - 1) > ignored:
        kept -= 1
    return len(ids) - kept


def _possible_stops(generation: Generation, body: Json) -> list[str]:
    """A gateway in between may not pass on which stop string ended the reply."""
    stops = generation.stop if isinstance(generation.stop, str) else body.get("stop")
    if not isinstance(stops, list):
        stops = [stops]
    return [stop for stop in stops if stop and isinstance(stop, str)]


def filtered_tools(body: Json) -> list[str]:
    """The tools' names, if the server may pass on only the first of a reply's calls."""
    tools = body.get("tools")
    if not asks_for_one_call(body) or not isinstance(tools, list):
        return []
    functions = [tool.get("function") for tool in tools if isinstance(tool, dict)]
    return [str(function.get("name")) for function in functions if type(function) is dict]


def hides_a_call(generation: Generation, tools: Sequence[str], vocabulary: Vocabulary) -> bool:
    """Whether its ids name a tool more often than all that the agent was given does."""
    if not (tools and generation.tool_calls and generation.token_ids):
        return False
    written = vocabulary.decode(generation.token_ids, with_special=True)
    calls = [f"{call.id} {call.name} {call.arguments}" for call in generation.tool_calls]
    given = " ".join([generation.joined("reasoning"), generation.joined("text"), *calls])
    return any(
        len(re.findall(rf"\b{re.escape(name)}\b", written)) > given.count(name)
        for name in tools
        if name in written
    )


def _behind_first_call(ids: list[int], vocabulary: Vocabulary | None) -> int:
    """Of a reply with several tool calls. If no marker shows where the first ends, all its ids.

    The first marker that repeats opens each call. The marker before its repeat closes the first:

        <tool_call> ... </tool_call> | <tool_call> ... </tool_call> <|im_end|>
    """
    markers = [at for at, each in enumerate(ids) if vocabulary and each in vocabulary.markers]
    counts = Counter(ids[at] for at in markers)
    opener = next((marker for marker, times in counts.items() if times > 1), None)
    if opener is None:
        return len(ids)
    second_call = ids.index(opener, ids.index(opener) + 1)
    return len(ids) - 1 - max(at for at in markers if at < second_call)
