"""Go on with a reply that a pause has aborted, through the middleware in vLLM.

The server is sent the prompt's ids and the reply so far, and answers as if to one whole call. So a
stream begins again at its first token, and what the agent already has is taken out of it:

    aborted stream    The ans|
    next stream       The answer is 4.
    the agent gets    The ans|wer is 4.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from rollfit.core import middleware, sampling
from rollfit.core.reply import Chunk, Generation, Reply
from rollfit.core.request import ModelRequest
from rollfit.core.wire import SSE_DONE, Json, dumps, loads, whole_number
from rollfit.engines.base import Engine

_NO_SEED = -1  # to vLLM


class CannotGoOnError(Exception):
    """The server's answer does not continue the reply. The message is a clause that says how."""


def can_go_on(request: ModelRequest, engine: Engine, reply: Reply) -> bool:
    """Whether to try. The middleware also refuses what only it can see, such as a penalty."""
    body = request.body
    if request.form != "chat" or request.choices > 1 or not (reply.prompt_ids and reply.reply_ids):
        return False
    (generation,) = reply.generations
    if not generation.has_a_logprob_per_token or None in _logprobs(generation):
        return False
    if whole_number(body.get("top_logprobs")) and not request.stream:
        return False  # the first tokens would come back with no alternatives
    return engine.takes_prompt_ids(body) and not engine.forces_tokens(body, reply)


def with_reply_so_far(body: Json, reply: Reply) -> Json:
    (generation,) = reply.generations
    ids = generation.token_ids or []
    seed = whole_number(body.get("seed"))
    if seed not in (None, _NO_SEED):
        # The same seed would repeat the draws of the reply's start, and so favour its first tokens.
        body = body | {"seed": sampling.derived_seed(body["seed"], len(ids))}
    return middleware.with_reply_so_far(body, ids, _logprobs(generation))


def as_one_chunk(relayed: Reply) -> Chunk:
    """The part of a stream that the agent has, in a form that later chunks can be added to."""
    (generation,) = relayed.generations
    calls = [replace(call, index=index) for index, call in enumerate(generation.tool_calls)]
    generations = [replace(generation, tool_calls=calls)]
    head = (relayed.id, relayed.model, relayed.created)
    return Chunk(b"", generations, *head, prompt_ids=relayed.prompt_ids)


def _logprobs(generation: Generation) -> list[Any]:
    return [each.logprob for each in generation.logprobs]


class Replay:
    """Checks that an answer begins with the reply `sent`, and takes out the part `relayed`."""

    def __init__(self, sent: Reply, relayed: Reply | None) -> None:
        (generation,) = sent.generations
        self._prompt_ids = loads(sent.prompt_ids or b"[]")
        self._sent = list(zip(generation.token_ids or (), _logprobs(generation), strict=True))
        self._tokens = 0  # that the answer has had
        self._relayed = relayed
        known = relayed.generations[0] if relayed else Generation()
        self._calls = known.tool_calls
        self._texts: dict[object, _KnownText] = {
            "content": _KnownText(known.joined("text")),
            "reasoning": _KnownText(known.joined("reasoning")),
        }
        for index, call in enumerate(known.tool_calls):
            self._texts[index, "name"] = _KnownText(call.name)
            self._texts[index, "arguments"] = _KnownText(call.arguments)

    def __call__(self, events: list[bytes]) -> list[bytes]:
        """Takes a plain answer, or a stream's next events. Raises CannotGoOnError."""
        try:
            return list(filter(None, map(self._new_part, events)))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise CannotGoOnError("its answer is not a chat's") from None

    def _new_part(self, data: bytes) -> bytes | None:
        if data.strip() == SSE_DONE or "choices" not in (event := loads(data)):
            return data
        if event.get("prompt_token_ids") not in (None, self._prompt_ids):
            raise CannotGoOnError("it ran another prompt")
        tokens_before = self._tokens
        for choice in event["choices"]:
            self._check_tokens(choice)
        if self._relayed is None:
            return data
        event.pop("prompt_token_ids", None)
        event |= {"id": self._relayed.id, "created": self._relayed.created}
        for choice in event["choices"]:
            self._take_out_known(choice, max(0, self._relayed.reply_ids - tokens_before))
            if not (choice["token_ids"] or choice["delta"] or choice.get("finish_reason")):
                return None
        return dumps(event)

    def _check_tokens(self, choice: Json) -> None:
        ids = choice.get("token_ids") or []
        logprobs = [each["logprob"] for each in (choice.get("logprobs") or {}).get("content") or ()]
        expected = self._sent[self._tokens : self._tokens + len(ids)]
        self._tokens += len(ids)
        ends_too_soon = _ends(choice) and self._tokens < len(self._sent)
        if ends_too_soon or list(zip(ids, logprobs, strict=False))[: len(expected)] != expected:
            raise CannotGoOnError("it began another reply")

    def _take_out_known(self, choice: Json, known_tokens: int) -> None:
        choice["token_ids"] = (choice.get("token_ids") or [])[known_tokens:]
        if logprobs := choice.get("logprobs"):
            logprobs["content"] = logprobs["content"][known_tokens:]
        delta = choice["delta"]
        delta.pop("role", None)
        delta["content"] = self._texts["content"].new_part(delta.get("content"))
        # Some releases give the reasoning under two names.
        names = [name for name in ("reasoning", "reasoning_content") if delta.get(name)]
        if names:
            delta |= dict.fromkeys(names, self._texts["reasoning"].new_part(delta[names[0]]))
        delta["tool_calls"] = self._new_fragments(delta.get("tool_calls") or ())
        choice["delta"] = {name: value for name, value in delta.items() if value}
        if _ends(choice) and not all(text.has_come_again for text in self._texts.values()):
            raise CannotGoOnError("its parser left out text that the agent already had")

    def _new_fragments(self, fragments: Sequence[Json]) -> list[Json]:
        """A call that the agent has begun to get keeps its id, which SDKs would add to."""
        new = []
        for fragment in fragments:
            index = fragment["index"]
            if index >= len(self._calls):
                new.append(fragment)
                continue
            function = {}
            for name in ("name", "arguments"):
                written = (fragment.get("function") or {}).get(name)
                if text := self._texts[index, name].new_part(written):
                    function[name] = text
            if function:
                new.append({"index": index, "function": function})
        return new


def _ends(choice: Json) -> bool:
    """Another abort may come at any token, even before all the earlier ones have."""
    return choice.get("finish_reason") not in (None, "abort")


class _KnownText:
    """One field of a reply, as far as the agent has it.

    White space may differ the second time, since parsers trim it by how a stream is cut up.
    """

    def __init__(self, known: str) -> None:
        self._known = known
        self._place = 0  # up to which it has come again

    @property
    def has_come_again(self) -> bool:
        return not self._known[self._place :].strip()

    def new_part(self, piece: str | None) -> str:
        """What the next piece has beyond the known text. Raises CannotGoOnError."""
        piece = piece or ""
        taken = 0
        while taken < len(piece) and self._place < len(self._known):
            known, again = self._known[self._place], piece[taken]
            if known == again:
                self._place += 1
                taken += 1
            elif known.isspace():
                self._place += 1
            elif again.isspace():
                taken += 1
            else:
                raise CannotGoOnError("its parser changed text that the agent already had")
        return piece[taken:]
