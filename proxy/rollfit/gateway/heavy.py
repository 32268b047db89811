"""Keep the work on a large body from stalling other calls."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_HEAVY_BYTES = 256 << 10


async def in_thread_if_heavy(body_size: int, job: Callable[..., T], *arguments: Any) -> T:
    if body_size > _HEAVY_BYTES:
        return await asyncio.to_thread(job, *arguments)
    return job(*arguments)
