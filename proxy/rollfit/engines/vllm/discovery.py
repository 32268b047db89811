"""What vLLM says about itself."""

import msgspec

from rollfit.core.sampling import NEUTRAL
from rollfit.core.wire import Json
from rollfit.engines.base import Get
from rollfit.engines.listing import read


class _Version(msgspec.Struct):
    version: str


class _TokenizerInfo(msgspec.Struct):
    chat_template: str


class _Rendered(msgspec.Struct):
    sampling_params: Json


async def version(get: Get) -> str | None:
    answer = read(await get("/version"), _Version)
    return answer.version if answer else None


async def chat_template(get: Get) -> str | None:
    answer = read(await get("/tokenizer_info"), _TokenizerInfo)
    return answer.chat_template if answer else None


def sampling_defaults(rendered: bytes) -> Json | None:
    """Of a call that named none. From 0.30, /v1/completions/render needs --enable-scale-out."""
    prompts = read(rendered, list[_Rendered])
    if not prompts:
        return None
    filled = prompts[0].sampling_params
    return {name: filled[name] for name in NEUTRAL if isinstance(filled.get(name), int | float)}
