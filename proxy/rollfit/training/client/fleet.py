"""Ask all gateways at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollfit.training.errors import GatewayError

T = TypeVar("T")


def on_all(urls: Sequence[str], job: Callable[[str], T]) -> list[T]:
    """Each job runs to its end: one lost gateway must not leave the others paused."""
    if len(urls) == 1:
        return [job(urls[0])]
    pool = ThreadPoolExecutor(len(urls))
    futures = [pool.submit(job, url) for url in urls]
    pool.shutdown(wait=False)
    errors = [future.exception() for future in futures if future.exception()]
    if len(errors) > 1 and all(isinstance(error, GatewayError) for error in errors):
        raise GatewayError("\n".join(map(str, errors)))
    return [future.result() for future in futures]
