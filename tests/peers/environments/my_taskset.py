"""A taskset of verifiers' that needs no download. Some of its tasks fail in each stage."""

import asyncio
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["SumsTaskset"]

SUMS = {"flaky": (3, 4), "crashing": (2, 2), "first": (1, 5), "second": (4, 4)}


class SumData(vf.TaskData):
    answer: str


class SumTask(vf.Task[SumData]):
    async def setup(self, trace, runtime):
        """verifiers counts an error here as a failure, and a timeout as a sound end."""
        if self.data.id == "flaky" and is_first("error"):
            raise OSError("no sandbox")
        if self.data.id == "hanging":
            await asyncio.Event().wait()

    @vf.reward
    async def says_the_answer(self, trace) -> float:
        if self.data.id == "crashing" and is_first("crash"):
            raise ValueError("the grader cannot read this")
        # The length sets the rollouts of a group apart, and keeps every reward above 0.
        return float(self.data.answer in trace.last_reply) + 1 / (2 + len(trace.last_reply))

    @vf.metric
    async def characters(self, trace) -> float:
        return len(trace.last_reply)


class SumsTaskset(vf.Taskset[SumTask]):
    def load(self):
        for name, (left, right) in SUMS.items():
            data = SumData(id=name, prompt=f"What is {left} + {right}?", answer=str(left + right))
            yield SumTask(data, self.config.task)
        limit = vf.TaskTimeout(setup=0.1)
        yield SumTask(SumData(id="hanging", prompt="?", answer="", timeout=limit), self.config.task)


def is_first(event):
    mark = Path(f"happened-{event}")
    if mark.exists():
        return False
    mark.touch()
    return True
