"""What vLLM says about itself."""

import msgspec

from rollfit.engines.base import Get
from rollfit.engines.listing import read


class _Version(msgspec.Struct):
    version: str


class _TokenizerInfo(msgspec.Struct):
    chat_template: str


async def version(get: Get) -> str | None:
    answer = read(await get("/version"), _Version)
    return answer.version if answer else None


async def chat_template(get: Get) -> str | None:
    answer = read(await get("/tokenizer_info"), _TokenizerInfo)
    return answer.chat_template if answer else None
