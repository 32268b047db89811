"""The lists of models of several replicas: how long to wait for them, and their sum."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

from rollfit.core.wire import dumps, loads
from rollfit.upstream.patience import Patience

T = TypeVar("T")

_STRAGGLER_SECONDS = 1


async def wait_for_most(
    tasks: Collection[asyncio.Task[T]], has_answer: Callable[[asyncio.Task[T]], bool]
) -> None:
    """Until one has an answer, and then only briefly for the rest. It cancels none."""
    pending = set(tasks)
    while pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if any(map(has_answer, done)):
            break
    if pending:
        with suppress(TimeoutError):
            async with Patience(_STRAGGLER_SECONDS):
                await asyncio.wait(pending)


def merged(answers: list[bytes]) -> bytes:
    """The first answer, with the models that only the others have. As it is, if any is no list."""
    if len(answers) == 1:
        return answers[0]
    models: dict[str, Any] = {}
    try:
        documents: list[Any] = [loads(answer) for answer in answers]
        for document in documents:
            for model in document["data"]:
                models.setdefault(model["id"], model)
    except (ValueError, TypeError, KeyError):
        return answers[0]
    return dumps(documents[0] | {"data": list(models.values())})
