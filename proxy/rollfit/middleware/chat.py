"""Make vLLM's chat route take the field `rollfit`.

The route first renders a request into the engine's input, and then has the engine generate from
that. Both steps are wrapped, and a request without the field passes through them unchanged.
"""

import math
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

import msgspec
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionLogProbs
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from rollfit.core.messages import looks_like_media
from rollfit.core.middleware import FIELD, Fields
from rollfit.core.wire import Json
from rollfit.middleware.going_on import GoingOn

# Each of these looks at the reply's own tokens, and would start afresh at the cut.
_RESTARTING = (
    "bad_words",
    "frequency_penalty",
    "presence_penalty",
    "repetition_detection",
    "structured_outputs",
)
_BARE = object()  # stands in for a request's choice of how its logprobs spell their tokens
_LEAST_LOGPROB = -9999.0  # that vLLM gives


class _Rendered(list[Json]):
    """Stands in for the messages that ids replace, and brings those ids to `Chat.tokenise`."""

    def __init__(self, prompt: Any) -> None:
        super().__init__([{"role": "user", "content": "Hi."}])
        self.prompt = prompt


class Chat:
    """Stands in for the route's engine, and wraps its rendering."""

    def __init__(self, serving: Any) -> None:
        self._serving = serving  # vLLM's OpenAIServingChat
        self._engine = serving.engine_client
        self._render = serving.render_chat_request
        self._tokenise = serving.renderer.render_chat_async
        self._write_logprobs = serving._create_chat_logprobs
        self._vocabulary_size = serving.model_config.get_vocab_size()
        self._going_on = GoingOn(self._engine, serving.renderer, serving.model_config)

    async def install(self) -> None:
        """Raises if any of vLLM's parts has changed."""
        _check_sampling(SamplingParams(), Fields())
        await self._going_on.try_out()
        self._serving.render_chat_request = self.render
        self._serving.renderer.render_chat_async = self.tokenise
        self._serving._create_chat_logprobs = self.write_logprobs
        self._serving.engine_client = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def render(self, request: Any, *arguments: Any, **options: Any) -> Any:
        """Gives the conversation and a list of one input, or else vLLM's refusal."""
        if FIELD not in request.model_extra:
            return await self._render(request, *arguments, **options)
        fields = self._read(request)
        if fields.bare_logprobs:
            request.return_tokens_as_token_ids = _BARE
        messages = request.messages
        if fields.prompt_ids:
            # Rendering also sets a request up for the parsers, so it still runs. But the messages
            # would be tokenised for nothing, and could be too long where the ids are not.
            ids = tokens_input(fields.prompt_ids, cache_salt=request.cache_salt)
            request.messages = _Rendered(ids)
        try:
            rendered = await self._render(request, *arguments, **options)
        finally:
            request.messages = messages
        if not isinstance(rendered, tuple):
            return rendered
        conversation, (prompt,) = rendered
        if fields.prompt_ids:
            # vLLM 0.24 numbers Kimi K2's tool calls by those in the conversation.
            conversation = [] if request.echo else messages
            prompt = ids  # also where vLLM renders without `tokenise`, as for gpt-oss
        if fields.reply_ids:
            prompt = prompt | {FIELD: fields}  # `generate` takes them out again
        return conversation, [prompt]

    async def tokenise(self, conversations: list[Any], *arguments: Any, **options: Any) -> Any:
        """The part of rendering that applies the template, which ids have no need of."""
        if isinstance(conversations[0], _Rendered):
            return [[]], [conversations[0].prompt]  # from 0.36, the parsers are set up by it
        return await self._tokenise(conversations, *arguments, **options)

    def write_logprobs(self, token_ids: Sequence[int], top_logprobs: Any, **options: Any) -> Any:
        if options["return_as_token_id"] is not _BARE:
            return self._write_logprobs(token_ids, top_logprobs, **options)
        tables = zip(token_ids, top_logprobs, strict=False)
        numbers = [max(table[token_id].logprob, _LEAST_LOGPROB) for token_id, table in tables]
        return ChatCompletionLogProbs(token_logprobs=numbers)

    def generate(
        self, prompt: Json, params: SamplingParams, request_id: str, **options: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        """This is no generator itself, so a refusal comes before a stream has begun."""
        results: AsyncGenerator[RequestOutput, None]
        if fields := prompt.pop(FIELD, None):
            _check_sampling(params, fields)
            results = self._going_on.generate(prompt, params, request_id, fields, options)
        else:
            results = self._engine.generate(prompt, params, request_id, **options)
        return results

    def _read(self, request: Any) -> Fields:
        try:
            fields = msgspec.convert(request.model_extra.pop(FIELD), Fields)
        except msgspec.ValidationError as error:
            raise refusal(f"It is malformed: {error}.") from None
        # The engine's own check is looser, and an id that the model lacks would end its process.
        largest = max([*(fields.prompt_ids or ()), *fields.reply_ids], default=0)
        if largest >= self._vocabulary_size:
            raise refusal(f"It has an id that is not below {self._vocabulary_size}.")
        logprobs = fields.reply_logprobs
        if len(logprobs) != len(fields.reply_ids) or not all(map(math.isfinite, logprobs)):
            raise refusal("Give one finite logprob for each of its `reply_ids`.")
        for message in request.messages:
            if isinstance(message.get("content"), Iterator):  # pydantic reads parts lazily
                message["content"] = list(message["content"])
        if (fields.prompt_ids or fields.reply_ids) and looks_like_media(request.messages):
            raise refusal("Ids cannot stand for media.")
        if fields.reply_ids and request.use_beam_search:
            raise _cannot_go_on("use_beam_search")
        return fields


def _check_sampling(params: SamplingParams, fields: Fields) -> None:
    """These are the engine's own parameters, so they include a grammar that a parser has added."""
    for name in _RESTARTING:
        if getattr(params, name):
            raise _cannot_go_on(name)
    for name in ("prompt_logprobs", "thinking_token_budget"):  # for which 0 is a value
        if getattr(params, name) is not None:
            raise _cannot_go_on(name)
    if params.n > 1:
        raise _cannot_go_on("n")
    if len(fields.reply_ids) > params.max_tokens:
        raise refusal(f"Its `reply_ids` are more than the {params.max_tokens} that are allowed.")


def _cannot_go_on(cause: str) -> Exception:
    return refusal(f"A reply with `{cause}` cannot go on from a cut. Send the call again whole.")


def refusal(message: str) -> Exception:
    error: Exception = VLLMValidationError(f"`{FIELD}` is refused. {message}", parameter=FIELD)
    return error
