"""Give a call only the routed experts that the gateway lacks, and give them in a stream too.

vLLM's engine can skip a prompt's first routes, and hands over the rest with a choice's last token.
But 0.24 takes no such start over HTTP, and no release puts routes into a stream.
"""

import base64
import io
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

import msgspec
import numpy as np
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from rollfit.core.middleware import FIELD, ROUTES, RoutesWanted
from rollfit.core.wire import Json
from rollfit.middleware.chat import refusal

Results = AsyncGenerator[RequestOutput, None]

# vLLM does not show its engine the request, but it calls the engine in the request's own task.
_CALL: ContextVar["_Call | None"] = ContextVar("call", default=None)


class Experts:
    """Stands in for the engine of the chat or completions route, and wraps its method `name`."""

    def __init__(self, serving: Any, name: str) -> None:
        self._serving = serving
        self._name = name
        self._engine = serving.engine_client
        self._answer = getattr(serving, name)

    def install(self) -> None:
        """Raises if any of vLLM's parts has changed."""
        SamplingParams(routed_experts_prompt_start=1)
        setattr(self._serving, self._name, self.answer)
        self._serving.engine_client = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def answer(self, request: Any, *arguments: Any, **options: Any) -> Any:
        """Gives a plain reply, a stream's events, or vLLM's refusal."""
        call = _take_call(request)
        reset = _CALL.set(call)
        try:
            answer = await self._answer(request, *arguments, **options)
        finally:
            _CALL.reset(reset)
        return call.with_routes(answer) if call and isinstance(answer, AsyncGenerator) else answer

    def generate(
        self, prompt: Json, params: SamplingParams, *arguments: Any, **options: Any
    ) -> Results:
        call = _CALL.get()
        if call:
            params.routed_experts_prompt_start = call.start_in(prompt.get("prompt_token_ids") or [])
        results: Results = self._engine.generate(prompt, params, *arguments, **options)
        return call.noting(results, params.n) if call and call.is_stream else results


def _take_call(request: Any) -> "_Call | None":
    """Take the key `routes` out of the request's field. chat.py reads whatever else is there."""
    fields = request.model_extra.get(FIELD)
    if not isinstance(fields, dict) or ROUTES not in fields:
        return None
    try:
        wanted = msgspec.convert(fields.pop(ROUTES), RoutesWanted)
        earlier = msgspec.convert(fields.get("reply_ids", []), list[int])
    except msgspec.ValidationError as error:
        raise refusal(f"It is malformed: {error}.") from None
    if not fields:
        del request.model_extra[FIELD]
    goes_on = hasattr(request, "messages")  # a completion's `reply_ids` are ignored
    return _Call(wanted, len(earlier) if goes_on else 0, is_stream=bool(request.stream))


class _Call:
    def __init__(self, wanted: RoutesWanted, earlier_tokens: int, *, is_stream: bool) -> None:
        self.is_stream = is_stream
        self._wanted = wanted
        self._earlier_tokens = earlier_tokens  # of a reply that goes on, which the engine runs too
        self._choices = 0  # of the prompts that have gone to the engine
        self._unsent: dict[int, Any] = {}  # the routes of choices that have finished

    def start_in(self, prompt: list[int]) -> int:
        """It is never past the last token, since that would end the engine's process in 0.24."""
        known = self._wanted.known_ids
        pairs = enumerate(zip(prompt, known, strict=False))
        shared = next((at for at, (a, b) in pairs if a != b), min(len(prompt), len(known)))
        last = len(prompt) + self._earlier_tokens - 1
        return max(0, min(max(self._wanted.start, shared), last))

    def noting(self, results: Results, choices: int) -> Results:
        """The results of one prompt. Its choices are numbered after those of the earlier ones."""
        first = self._choices
        self._choices += choices
        return self._noting(results, first)

    async def _noting(self, results: Results, first: int) -> Results:
        async with aclosing(results):
            async for result in results:
                for output in result.outputs:
                    if output.routed_experts is not None:
                        self._unsent[first + output.index] = output.routed_experts
                yield result

    async def with_routes(self, events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        """The event that finishes a choice gets the field that a plain reply would have."""
        async with aclosing(events):
            async for event in events:
                is_due = self._unsent and event.startswith("data: {")
                yield self._completed(event) if is_due else event

    def _completed(self, event: str) -> str:
        chunk = json.loads(event.removeprefix("data: "))
        for choice in chunk.get("choices", ()):
            if choice.get("finish_reason") and choice["index"] in self._unsent:
                file = io.BytesIO()
                np.save(file, self._unsent.pop(choice["index"]))
                choice["routed_experts"] = base64.b64encode(file.getbuffer()).decode()
        return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"


def keep_routes_in_merged_results() -> None:
    """vLLM merges the results that wait for a stream's reader, and 0.24 then loses the routes."""
    add = RequestOutput.add

    def add_with_routes(result: RequestOutput, later: RequestOutput, aggregate: bool) -> None:
        add(result, later, aggregate)
        routes = {output.index: output.routed_experts for output in later.outputs}
        for output in result.outputs:
            if routes.get(output.index) is not None:
                output.routed_experts = routes[output.index]

    RequestOutput.add = add_with_routes
