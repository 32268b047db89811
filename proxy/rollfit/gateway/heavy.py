"""Keep the work on a large body from stalling other calls, and stop it when its client leaves.

The pools are this file's own, so a trainer's reads never wait for them. There are two, so that
the long prompts of ordinary agents never wait behind a few huge ones.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any, TypeVar

from rollfit.core import abandoning

T = TypeVar("T")

_LARGE_BYTES = 256 << 10
_HUGE_BYTES = 1536 << 10  # about 400,000 tokens of prose

_LARGE = ThreadPoolExecutor(4, "rollfit-large")
_HUGE = ThreadPoolExecutor(2, "rollfit-huge")


async def in_thread_if_heavy(body_size: int, job: Callable[..., T], *arguments: Any) -> T:
    if body_size <= _LARGE_BYTES:
        return job(*arguments)
    pool = _HUGE if body_size > _HUGE_BYTES else _LARGE
    abandoned = Event()
    work = partial(abandoning.run, partial(job, *arguments), abandoned)
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, work)
    finally:
        abandoned.set()
