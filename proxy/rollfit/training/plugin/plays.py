"""Find the user's `play(base_url, task, rollout)`, and run it so that it cannot stop the trainer.

A play may be plain or async. It may raise anything, hang, or swallow its cancellation. Python can
stop neither a thread nor such a task, so a play that is given up is left to itself, where nothing
waits for it at exit.
"""

import asyncio
import copy
import functools
import importlib.util
import inspect
import pkgutil
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rollfit.core.errors import ConfigError
from rollfit.training import keys
from rollfit.training.client import OpenedRollout, arguments
from rollfit.training.options import finite

Play = Callable[..., Any]
# Gives what a play would return, for a play that has returned no reward.
Grading = Callable[[OpenedRollout], Awaitable[Mapping[str, Any]]]
T = TypeVar("T")


class Result(NamedTuple):
    reward: float
    scores: dict[str, float]


PlayOutcome = Result | BaseException


def load_play(play: object) -> Play:
    """From a function, "package.module:function" or "path/to/file.py:function"."""
    keys.hide_from_tools()  # first, since a module may start its tools as it is imported
    found = _by_name(play) if isinstance(play, str) else play
    try:
        signature = inspect.signature(found)  # type: ignore[arg-type]
        assert callable(found)
        _with_arguments(signature.bind, signature, "base_url", "task", "rollout")()
    except TypeError as error:
        raise ConfigError(
            f"play must be a function of (base_url, task) or (base_url, task, rollout): {error}."
        ) from None
    return found


def _with_arguments(
    function: Play, signature: inspect.Signature, base_url: str, task: Any, rollout: object
) -> Callable[[], Any]:
    """A third parameter with a default is the user's own, unless its name is `rollout`."""
    parameters = list(signature.parameters.values())[2:]
    if any(each.name == "rollout" and each.kind != each.POSITIONAL_ONLY for each in parameters):
        return functools.partial(function, base_url, task, rollout=rollout)
    for third in parameters[:1]:
        if third.default is third.empty and third.kind < third.VAR_POSITIONAL:
            return functools.partial(function, base_url, task, rollout)
    return functools.partial(function, base_url, task)


def _by_name(name: str) -> object:
    source, _, function = name.rpartition(":")
    try:
        if source.endswith(".py"):
            return getattr(_module_at(Path(source).expanduser().resolve()), function)
        return pkgutil.resolve_name(name)
    except (ImportError, OSError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot load play from {name!r}: {error}. Name it as path/to/file.py:function or "
            "package.module:function, in a place that every process of the trainer can read."
        ) from error


@functools.cache
def _module_at(path: Path) -> object:
    """As under `python file.py`, it can import the modules beside it."""
    name = f"rollfit_play_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


def start_play(
    play: Play, rollout: OpenedRollout, task: Any, grade: Grading | None
) -> asyncio.Task[PlayOutcome]:
    """Start one play. The caller must wait for it or give it up: `asyncio.run` does neither."""
    loop = asyncio.get_running_loop()
    loop.set_default_executor(_DaemonThreads())  # also for what an async play runs in threads
    running = loop.create_task(_outcome(play, rollout, task, grade))
    asyncio._unregister_task(running)  # documented, despite its name
    return running


def outcome_of(ended: asyncio.Task[PlayOutcome]) -> PlayOutcome:
    if ended.cancelled():
        return asyncio.CancelledError("play cancelled its own task.")
    return ended.result()


def give_up(running: asyncio.Task[PlayOutcome]) -> None:
    running.cancel()
    ended = threading.Event()
    running.add_done_callback(lambda _: ended.set())
    # Collecting a task runs it once more, and a retry loop with a bare `except` would never end.
    # What a daemon thread holds is not collected, even at exit.
    threading.Thread(target=lambda _: ended.wait(), args=[running], daemon=True).start()


async def _outcome(
    play: Play, rollout: OpenedRollout, task: Any, grade: Grading | None
) -> PlayOutcome:
    try:
        own_task = copy.deepcopy(task)  # agents append to its prompt, and a group shares it
        call = _with_arguments(play, inspect.signature(play), rollout.base_url, own_task, rollout)
        if inspect.iscoroutinefunction(play):
            returned = call()
        else:
            returned, error = await asyncio.to_thread(_call_plain, call)
            if error is not None:
                return error
        if inspect.isawaitable(returned):  # also from a lambda, or an object's async __call__
            returned = await returned
        return await _result(returned, rollout, grade)
    except KeyboardInterrupt as error:
        if threading.current_thread() is threading.main_thread():
            raise  # Ctrl-C lands in whatever the main thread is running
        return error
    except BaseException as error:
        return error


async def _result(returned: Any, rollout: OpenedRollout, grade: Grading | None) -> Result:
    """A play returns its reward, or a mapping with it, or sets `rollout.reward`."""
    named = dict(returned) if isinstance(returned, Mapping) else {"reward": returned}
    reward = named.pop("reward", None)
    if reward is None:
        reward = rollout.reward
    if reward is None and grade is not None:
        graded = dict(await grade(rollout))
        reward = finite(graded.pop("reward"), "The trainer's reward")
        named = graded | rollout.scores | named
    try:
        rollout.turn_rewards = arguments.turn_rewards(rollout.turn_rewards) or []
    except ConfigError:
        rollout.turn_rewards = []
        raise  # they are part of the reward, so the play has given none
    scores = {}
    for name, value in (rollout.scores | named).items():
        # Scores are only shown. So a text, or the NaN of a ratio of nothing, is just no score.
        with suppress(ConfigError):
            scores[str(name)] = finite(value, "A score")
    what = "What play returns" + (' as "reward"' if isinstance(returned, Mapping) else "")
    return Result(finite(reward, what), scores)


def _call_plain(call: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """The error is returned, since a future cannot carry every kind, such as StopIteration."""
    try:
        return call(), None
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
