"""Remember the tasks of each attempt's conversations, so that later calls keep theirs."""

from functools import partial

from msgspec.structs import replace

from rollfit.core.record import Task
from rollfit.episode.lineage import Lineage, reply_marks
from rollfit.fitting.tasks import continued_task, find_task
from rollfit.gateway.answers import Answers
from rollfit.gateway.attempts import Attempts
from rollfit.gateway.heavy import in_thread_if_heavy
from rollfit.gateway.recorder import Recorder
from rollfit.gateway.stages import Asked
from rollfit.store.tables import EpisodeKey, Tables

_MOST_TASKS = 64  # of one attempt
_MOST_CALLS_SEARCHED = 128  # for a reply; other calls wait behind the search

# By their latest use, oldest first. A task is true once a second call has had it.
KnownTasks = dict[Task, bool]


class Tasks:
    def __init__(self, attempts: Attempts, recorder: Recorder) -> None:
        self._attempts = attempts
        self._recorder = recorder

    async def with_task(self, asked: Asked) -> Asked:
        """With no rollout id there are no earlier calls, and a judge's prompt is never cut."""
        identity = asked.arrival.identity
        episode = identity.episode
        if episode is None or identity.mode == "judge":
            return asked
        memory = self._attempts.memory(asked.arrival)
        if memory.tasks is None:  # it is new, or memory was lost, as in a restart
            tasks, answers = await self._recorder.write(partial(_recorded, episode=episode))
            if memory.tasks is None:
                memory.tasks, memory.answers = tasks, answers
        if asked.request.form != "chat":
            return asked

        size, body = asked.received.weight, asked.request.body
        messages = body.get("messages")
        known = list(memory.tasks)
        task = await in_thread_if_heavy(size, continued_task, messages, known)
        if task is None:
            parent = await self._task_of_parent(episode, asked.lineage) if known else None
            task = await in_thread_if_heavy(size, find_task, messages, known, parent)
        if task is not None:
            _remember(memory.tasks, task)
        return replace(asked, task=task)

    async def _task_of_parent(self, episode: EpisodeKey, lineage: Lineage | None) -> Task | None:
        """A request whose last reply was sampled here is no first call, however it begins."""
        if lineage is None or not lineage.reply:
            return None
        return await self._recorder.write(partial(_task_of_reply, episode=episode, lineage=lineage))


def _remember(known: KnownTasks, task: Task) -> None:
    was_known = known.pop(task, None) is not None
    if len(known) >= _MOST_TASKS:
        # The main agent may be waiting for any number of sub-agents that make one call each.
        del known[min(known, key=known.__getitem__)]
    known[task] = was_known


def _recorded(tables: Tables, episode: EpisodeKey) -> tuple[KnownTasks, Answers]:
    """One read of the store gives back all of the attempt's memory that a record depends on."""
    known: KnownTasks = {}
    answers = Answers()
    for call in tables.calls(episode):
        answers.remember(call)
        if call.task:
            _remember(known, call.task)
    return known, answers


def _task_of_reply(tables: Tables, episode: EpisodeKey, lineage: Lineage) -> Task | None:
    for call in tables.latest_calls(episode, _MOST_CALLS_SEARCHED):
        for choice in call.choices:
            marks = reply_marks(choice.text, choice.tool_calls)
            # A text's start may be that of a demonstration too. A tool call's is its own id.
            has_its_call = choice.tool_calls and marks.start == lineage.reply_start
            if marks.whole == lineage.reply or has_its_call:
                return call.task
    return None
