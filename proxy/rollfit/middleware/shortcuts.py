"""Spare vLLM's API server work that it does for every token. No answer changes."""

import copy
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse
from vllm.entrypoints.openai.chat_completion import api_router
from vllm.v1.engine import logprobs
from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer

_ENDING_TOKENS = 32  # vLLM's detokenizer for slow tokenizers looks at 7
_IDS = "prompt_token_ids"


def install() -> None:
    """Raises if one of vLLM's parts is gone. The trial in going_on.py then runs the first two."""
    _decode_only_prompts_endings()
    _spell_each_token_once()
    _read_json_quickly()
    _write_ids_quickly()


def _decode_only_prompts_endings() -> None:
    """To find the text of a reply's first token, vLLM turns the whole prompt into text, twice."""
    begin = FastIncrementalDetokenizer.__init__

    def begin_at_the_ending(detokenizer: Any, tokenizer: Any, request: Any) -> None:
        shortened = copy.copy(request)
        shortened.prompt_token_ids = _ending(request.prompt_token_ids, tokenizer)
        begin(detokenizer, tokenizer, shortened)

    FastIncrementalDetokenizer.__init__ = begin_at_the_ending


def _ending(ids: list[int] | None, tokenizer: Any) -> list[int] | None:
    """A token's text depends on the tokens before it only as far back as the last whole letter."""
    if ids is None:  # a prompt of embeddings
        return None
    ending = ids[-_ENDING_TOKENS:]
    text = tokenizer.decode(ending, skip_special_tokens=True)
    return ending if text.strip(" \N{REPLACEMENT CHARACTER}") else ids


def _spell_each_token_once() -> None:
    """Each logprob comes with its token's text. The cache holds at most the vocabulary."""
    spell = logprobs.convert_ids_list_to_tokens

    @cache
    def spelling(tokenizer: Any, token_id: int) -> str:
        text: str = spell(tokenizer, [token_id])[0]
        return text

    def spell_from_the_cache(tokenizer: Any, token_ids: list[int]) -> list[str]:
        return [spelling(tokenizer, token_id) for token_id in token_ids]

    logprobs.convert_ids_list_to_tokens = spell_from_the_cache


def _read_json_quickly() -> None:
    read = Request.json

    async def read_quickly(request: Request) -> Any:
        with suppress(msgspec.DecodeError, UnicodeError):  # vLLM takes more, such as NaN
            if not hasattr(request, "_json"):  # where Starlette keeps it
                request._json = msgspec.json.decode(await request.body())
        return await read(request)

    Request.json = read_quickly  # type: ignore[method-assign, assignment]


def _write_ids_quickly() -> None:
    if api_router.JSONResponse is not JSONResponse:
        raise RuntimeError("the chat route no longer answers with a JSONResponse")
    api_router.JSONResponse = _QuickResponse


class _QuickResponse(JSONResponse):
    def render(self, content: dict[str, Any]) -> bytes:
        """The rest is still written by Python's own JSON, which refuses a logprob that is NaN."""
        if not content.get(_IDS):
            return super().render(content)
        others = super().render({name: content[name] for name in content if name != _IDS})
        return b"%s,%s" % (others[:-1], msgspec.json.encode({_IDS: content[_IDS]})[1:])
