"""Make one reply of the tokens that were sampled before an abort, and those that follow them.

The engine is given the earlier tokens as the end of its prompt, so its own text would lack them,
and its stop strings would miss one that spans the cut. So only its ids and logprobs are used. All
the text is made here, by vLLM's own detokenizer, as if every token had just been sampled.
"""

import asyncio
import copy
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.inputs import tokens_input
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor

from rollfit.core.middleware import Fields
from rollfit.core.wire import Json

Results = AsyncGenerator[RequestOutput, None]
# An id, and vLLM's table of its logprob and its alternatives', if logprobs were asked for.
Token = tuple[int, dict[int, Logprob] | None]

_TOKENS_AT_ONCE = 32  # before the server's other calls get their turn


class GoingOn:
    def __init__(self, engine: Any, renderer: Any, model_config: Any) -> None:
        self._engine = engine
        self._tokenizer = renderer.get_tokenizer()
        self._eos_id = renderer.get_eos_token_id()
        self._generation_config = model_config.try_get_generation_config()

    async def try_out(self) -> None:
        """Run all of this on a reply that needs no engine. Raises if vLLM's parts have changed."""
        text = "A trial."
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        fields = Fields(reply_ids=ids, reply_logprobs=[-1.0] * len(ids))
        params = SamplingParams(max_tokens=len(ids), logprobs=0)
        results = self.generate(tokens_input(ids), params, "rollfit-trial", fields, {})
        (reply,) = [output async for result in results for output in result.outputs]
        if (reply.text.strip(), reply.token_ids, len(reply.logprobs)) != (text, ids, len(ids)):
            raise RuntimeError(f"the reply {text!r} came back as {reply}")

    async def generate(
        self, prompt: Json, params: SamplingParams, request_id: str, fields: Fields, options: Json
    ) -> Results:
        """What the engine would give if it sampled the whole reply now."""
        prompt_ids = prompt["prompt_token_ids"]
        reply = _Reply(self._tokenizer, prompt_ids, params, request_id, fields)
        is_stream = params.output_kind == RequestOutputKind.DELTA
        own_id = f"{request_id}-{uuid.uuid4().hex}"  # an abort ends all the requests with one id
        async with aclosing(self._rest(prompt, params, own_id, fields, options)) as results:
            async for result in results:
                for count, piece in enumerate(reply.pieces(result.outputs[0]), start=1):
                    if piece.finished():
                        routes = await self._end(own_id, result, results)
                        piece.routed_experts = None if routes is None else reply.own_part(routes)
                    if is_stream:
                        yield _showing(result, prompt_ids, piece)
                    elif piece.finished():
                        yield _showing(result, prompt_ids, reply.whole(piece))
                    if piece.finished():
                        return
                    if count % _TOKENS_AT_ONCE == 0:
                        await asyncio.sleep(0)

    async def _end(self, request_id: str, result: RequestOutput, results: Results) -> Any:
        """Stop the engine if a stop string came first. Only its last result has the routes."""
        if not result.finished:
            await self._engine.abort(request_id)
            result = [each async for each in results][-1]
        return result.outputs[0].routed_experts

    def _rest(
        self, prompt: Json, params: SamplingParams, request_id: str, fields: Fields, options: Json
    ) -> Results:
        """The engine's results for what is left of the reply."""
        earlier = fields.reply_ids
        if ending := self._ending(params, earlier):
            return _nothing_more(request_id, ending)
        rest = copy.copy(params)
        rest.max_tokens -= len(earlier)
        rest.min_tokens = max(0, rest.min_tokens - len(earlier))
        if rest.stop:  # they are looked for here, so each token must come at once
            rest.stop = []
            rest.output_kind = RequestOutputKind.DELTA
        ids = [*prompt["prompt_token_ids"], *earlier]
        longer = tokens_input(ids, cache_salt=prompt.get("cache_salt"))
        results: Results = self._engine.generate(longer, rest, request_id, **options)
        return results

    def _ending(self, params: SamplingParams, ids: list[int]) -> CompletionOutput | None:
        """How the engine would have ended the reply at its last id, had no abort come first."""
        stops = copy.deepcopy(params)
        stops.update_from_generation_config(self._generation_config, self._eos_id)
        ending = CompletionOutput(0, "", [], None, [], finish_reason="stop")
        if ids[-1] == stops.eos_token_id:
            return ending
        if ids[-1] in stops.stop_token_ids:
            ending.stop_reason = ids[-1]
            return ending
        ending.finish_reason = "length"
        return ending if len(ids) == params.max_tokens else None


class _Reply:
    """The text and the logprobs of one reply, made a token at a time."""

    def __init__(
        self,
        tokenizer: Any,
        prompt_ids: list[int],
        params: SamplingParams,
        request_id: str,
        fields: Fields,
    ) -> None:
        request = SimpleNamespace(
            request_id=request_id,
            sampling_params=params,
            prompt_token_ids=prompt_ids,
            prompt_embeds=None,
        )
        self._text = IncrementalDetokenizer.from_new_request(tokenizer, request)
        self._spelling = LogprobsProcessor.from_new_request(tokenizer, request)
        # Where the reply begins, counted from the first token whose routes are wanted.
        self._first_token = len(prompt_ids) - params.routed_experts_prompt_start
        self._has_logprobs = self._spelling.logprobs is not None
        self._logprobs: list[dict[int, Logprob]] = []
        earlier = zip(fields.reply_ids, fields.reply_logprobs, strict=True)
        self._waiting: list[Token] = [(each, {each: Logprob(value)}) for each, value in earlier]

    def pieces(self, output: CompletionOutput) -> Iterator[CompletionOutput]:
        """One piece for each new token. The earlier tokens come before the first of them."""
        tokens, self._waiting = self._waiting, []
        for index, token_id in enumerate(output.token_ids):
            tokens.append((token_id, output.logprobs[index] if self._has_logprobs else None))
        for token in tokens[:-1]:
            yield self._piece([token], CompletionOutput(0, "", [], None, None))
        # The last piece keeps all else that the engine has said. After an abort it may be empty.
        yield self._piece(tokens[-1:], copy.copy(output))

    def whole(self, last: CompletionOutput) -> CompletionOutput:
        """The last piece, made into the whole of a plain reply."""
        last.text = self._text.get_next_output_text(finished=True, delta=False)
        last.token_ids = list(self._text.output_token_ids)
        last.logprobs = self._logprobs if self._has_logprobs else None
        return last

    def own_part(self, routes: Any) -> Any:
        """The engine's routes, less those of any tokens that it sampled behind a stop string."""
        return routes[: self._first_token + len(self._text.output_token_ids) - 1]

    def _piece(self, tokens: list[Token], piece: CompletionOutput) -> CompletionOutput:
        piece.token_ids = [token_id for token_id, _ in tokens]
        if stop := self._text.update(piece.token_ids, piece.finish_reason == "stop"):
            piece.finish_reason, piece.stop_reason = "stop", stop
        piece.text = self._text.get_next_output_text(finished=piece.finished(), delta=True)
        piece.weight_versions = None  # the engine counts them from the cut
        if self._has_logprobs:
            piece.logprobs = [self._spelt(token_id, table or {}) for token_id, table in tokens]
            self._logprobs += piece.logprobs
        return piece

    def _spelt(self, token_id: int, table: dict[int, Logprob]) -> dict[int, Logprob]:
        """Give a token its text, which for part of a character depends on the tokens before it."""
        ids, values = np.array([[token_id]]), np.array([[table[token_id].logprob]])
        ranks = np.array([1])  # which a chat does not show
        self._spelling._update_sample_logprobs((ids, values, ranks, None))
        spelt: dict[int, Logprob] = self._spelling.logprobs[-1]
        return table | spelt


async def _nothing_more(request_id: str, ending: CompletionOutput) -> Results:
    yield RequestOutput(request_id, None, None, None, [ending], finished=True)


def _showing(result: RequestOutput, prompt_ids: list[int], piece: CompletionOutput) -> Any:
    """The engine's result, with this piece, and with the prompt that the call asked for."""
    shown = copy.copy(result)
    shown.outputs, shown.finished = [piece], piece.finished()
    shown.prompt_token_ids = prompt_ids
    shown.num_cached_tokens = min(result.num_cached_tokens or 0, len(prompt_ids))
    return shown
