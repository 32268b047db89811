"""Run one play, plain or async, so that nothing it does can stop the trainer or hold it up.

A play may raise anything, hang, or swallow its cancellation. Python can stop neither a thread nor
such a task, so a play that is given up is left to itself, where nothing waits for it at exit.
"""

import asyncio
import copy
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from rollfit.training.options import finite
from rollfit.training.plugin.plays import Play

T = TypeVar("T")
Outcome = float | BaseException  # a play's reward, or why it has none


def start_play(play: Play, base_url: str, task: Any) -> asyncio.Task[Outcome]:
    """Whoever starts a play must wait for it or give it up, since `asyncio.run` will do neither."""
    loop = asyncio.get_running_loop()
    loop.set_default_executor(_DaemonThreads())  # also for what an async play runs in threads
    running = loop.create_task(_outcome(play, base_url, task))
    asyncio._unregister_task(running)  # documented, despite its name
    return running


def outcome_of(ended: asyncio.Task[Outcome]) -> Outcome:
    if ended.cancelled():
        return asyncio.CancelledError("play cancelled its own task.")
    return ended.result()


def give_up(running: asyncio.Task[Outcome]) -> None:
    running.cancel()
    ended = threading.Event()
    running.add_done_callback(lambda _: ended.set())
    # Collecting a task runs it once more, and a retry loop with a bare `except` would never end.
    # What a daemon thread holds is not collected, even at exit.
    threading.Thread(target=lambda _: ended.wait(), args=[running], daemon=True).start()


async def _outcome(play: Play, base_url: str, task: Any) -> Outcome:
    try:
        own_task = copy.deepcopy(task)  # agents append to its prompt, and a group shares it
        if inspect.iscoroutinefunction(play):
            returned = play(base_url, own_task)
        else:
            returned, error = await asyncio.to_thread(_call_plain, play, base_url, own_task)
            if error is not None:
                return error
        if inspect.isawaitable(returned):  # also from a lambda, or an object's async __call__
            returned = await returned
        return finite(returned, "What play returns")
    except KeyboardInterrupt as error:
        if threading.current_thread() is threading.main_thread():
            raise  # Ctrl-C lands in whatever the main thread is running
        return error
    except BaseException as error:
        return error


def _call_plain(play: Play, base_url: str, task: Any) -> tuple[Any, BaseException | None]:
    """The error is returned, since a future cannot carry every kind, such as StopIteration."""
    try:
        return play(base_url, task), None
    except BaseException as error:
        return None, error


class _DaemonThreads(ThreadPoolExecutor):
    """A new thread for each job. In a pool, hung jobs would hold up the others, and the exit."""

    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(job(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="rollfit-play", daemon=True).start()
        return future
