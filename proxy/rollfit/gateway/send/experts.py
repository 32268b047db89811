"""Under --routed-experts, get the routes of the tokens that a send is the first to run.

A server would give those of the whole prompt on every turn. So it is told where to start, and only
what follows is stored, with the name of the earlier choice that has the rest. A server that ignores
the start gives all of them, and the cut is made here. An array of any other length is not used.
"""

import io
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollfit.core import middleware
from rollfit.core.drop import DropError, failure
from rollfit.core.record import Routes
from rollfit.core.reply import Generation, Reply
from rollfit.core.request import ModelRequest
from rollfit.core.wire import Json, compact_ids
from rollfit.episode.experts import KnownRoutes
from rollfit.gateway.record import media
from rollfit.gateway.stages import CallState, NewRoutes, Send, Sendable
from rollfit.upstream.replicas import Replica

_PAST_ANY_PROMPT = 1 << 30


class RouteFetcher:
    """For one send. `earlier` is the send whose reply it goes on with. Raises DropError."""

    def __init__(
        self, call: CallState, prepared: Sendable, replica: Replica, earlier: Send | None
    ) -> None:
        self._call_id = call.arrival.id
        self._engine = prepared.model.engine
        self._has_middleware = replica.has_middleware
        self._earlier = earlier
        is_stream = call.asked is not None and call.asked.request.stream
        self._may_get_routes = not earlier and (replica.has_middleware or not is_stream)
        self._is_wanted = _is_for_training(call)
        if self._is_wanted and (lack := self._engine.lacks_routes()):
            message = f"--routed-experts is set, but {lack}. Use vLLM, or leave out that flag."
            raise DropError(failure("misconfigured", message))
        self._known = _known_routes(call, prepared) if self._is_wanted and not earlier else []
        # None: only the server knows the prompt's ids, so it compares them with `_known`.
        self._start: int | None = 0
        if not self._is_wanted and self._has_middleware:
            self._start = _PAST_ANY_PROMPT  # it would else send the whole array, for nothing
        elif earlier:
            self._start = earlier.reply.prompt_tokens + earlier.reply.reply_ids - 1
        elif ids := prepared.prompt_ids:
            self._start = max([each.tokens_of(ids) for each in self._known], default=0)
        elif self._known and self._has_middleware:
            self._start = None

    def asking(self, request: ModelRequest) -> ModelRequest:
        body: Json = request.body
        if self._has_middleware:
            known_ids = self._known[0].ids if self._start is None else b"[]"
            return request.with_body(middleware.with_routes(body, self._start or 0, known_ids))
        body = self._engine.with_routes_from(body, self._start or 0)
        if self._is_wanted and request.stream:  # only the middleware puts routes into a stream
            body |= {"stream": False, "stream_options": None}
        return request.with_body(body)

    def routes(self, reply: Reply) -> list[NewRoutes | None]:
        """Those of each choice, when the send has ended. Empty if the call is not for training."""
        if not self._is_wanted:
            return []
        if self._earlier:
            return [self._with_earlier(self._earlier, reply)]
        found: list[NewRoutes | None] = []
        known = self._known
        for generation in reply.generations:
            prompt = compact_ids(generation.prompt_ids or reply.prompt_ids or b"[]")
            found.append(self._of_choice(generation, prompt, known))
            if found[-1] and known is self._known:  # the other choices need not repeat its prompt
                known = [*known, KnownRoutes(self._call_id, generation.index, prompt)]
        return found

    def lacks_routes(self, reply: Reply, found: list[NewRoutes | None]) -> bool:
        """Of a call that is not for training, this tells whether its server gives routes at all."""
        if self._is_wanted:
            return None in found
        return self._may_get_routes and any(_decoded(each) is None for each in reply.generations)

    def _of_choice(
        self, generation: Generation, prompt: bytes, known: list[KnownRoutes]
    ) -> NewRoutes | None:
        if prompt == b"[]" or not generation.token_ids:
            return None
        asked = self._known[0].tokens_of(prompt) if self._start is None else self._start
        start, base = max([(each.tokens_of(prompt), each) for each in known], default=(0, None))
        end = prompt.count(b",") + len(generation.token_ids)
        array = _between(generation, asked, start, end)
        if array is None:
            return None
        return _as_file(array, start, (base.call_id, base.choice) if base and start else None)

    def _with_earlier(self, earlier: Send, reply: Reply) -> NewRoutes | None:
        """The tokens from before the abort keep their routes, though new weights ran them again."""
        (before,) = earlier.routes
        new_tokens = reply.reply_ids - earlier.reply.reply_ids
        if before is None or not new_tokens:
            return before
        start = self._start or 0
        rest = _between(reply.generations[0], start, start, start + new_tokens)
        if rest is None:
            return None
        whole = np.concatenate([np.load(io.BytesIO(before.file)), rest])
        return _as_file(whole, before.routes.start, before.routes.base)


def _is_for_training(call: CallState) -> bool:
    return call.arrival.identity.mode == "train" and call.episode.key is not None


def _known_routes(call: CallState, prepared: Sendable) -> list[KnownRoutes]:
    """Those of the call's likely parents."""
    model = call.asked.model_name if call.asked else None
    seen = media.digests_in(prepared.fit.body)
    known = []
    for position, texts in call.recalled.items():
        if texts.ids and (routed := call.episode.calls[position].routed):
            known += routed.known(texts.ids, model, seen)
    return known


def _between(generation: Generation, asked: int, start: int, end: int) -> NDArray[Any] | None:
    """The routes of the tokens from `start` to `end`, if the server gave them all.

    It was asked to begin at token `asked`.
    """
    array = _decoded(generation)
    if array is None:
        return None
    first = end - len(array)
    if first not in (0, asked) or first > start:
        return None
    return array[start - first :]


def _decoded(generation: Generation) -> NDArray[Any] | None:
    try:
        file = msgspec.json.decode(generation.routes or b"null", type=bytes)  # which is base64
        array: NDArray[Any] = np.lib.format.read_array(io.BytesIO(file))
    except (msgspec.DecodeError, ValueError, MemoryError):
        return None
    # vLLM 0.24 gives only zeros where its kernel chooses the experts without its router.
    return array if array.ndim == 3 and array.dtype.kind in "iu" and array.any() else None


def _as_file(array: NDArray[Any], start: int, base: tuple[str, int] | None) -> NewRoutes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    file = buffer.getvalue()
    return NewRoutes(Routes(sha256(file).hexdigest(), start, base), file)
