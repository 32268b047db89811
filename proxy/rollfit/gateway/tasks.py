"""Remember the tasks of each attempt's conversations, so that later calls keep theirs."""

from functools import partial

from msgspec.structs import replace

from rollfit.core.record import Task
from rollfit.fitting.tasks import find_task
from rollfit.gateway.attempts import Attempts
from rollfit.gateway.heavy import in_thread_if_heavy
from rollfit.gateway.recorder import Recorder
from rollfit.gateway.stages import Asked
from rollfit.store.tables import Tables

_MOST_TASKS = 64  # of one attempt


class Tasks:
    def __init__(self, attempts: Attempts, recorder: Recorder) -> None:
        self._attempts = attempts
        self._recorder = recorder

    async def with_task(self, asked: Asked) -> Asked:
        """With no rollout id there are no earlier calls, and a judge's prompt is never cut."""
        identity = asked.arrival.identity
        if identity.episode is None or identity.mode == "judge" or asked.request.form != "chat":
            return asked
        memory = self._attempts.memory(asked.arrival)
        if memory.tasks is None:  # it is new, or memory was lost, as in a restart
            recorded = await self._recorder.write(partial(Tables.tasks, episode=identity.episode))
            memory.tasks = _latest([*recorded, *(memory.tasks or ())])
        messages = asked.request.body.get("messages")
        task = await in_thread_if_heavy(asked.received.size, find_task, messages, memory.tasks)
        if task is None:
            return asked
        if task not in memory.tasks[-1:]:
            memory.tasks = _latest([*memory.tasks, task])
        return replace(asked, task=task)


def _latest(tasks: list[Task]) -> tuple[Task, ...]:
    """Each once, by its latest use. The oldest stays: its agent may be waiting for all the rest."""
    newest_first = list(dict.fromkeys(reversed(tasks)))
    if len(newest_first) > _MOST_TASKS:
        newest_first = [*newest_first[: _MOST_TASKS - 1], newest_first[-1]]
    return tuple(reversed(newest_first))
