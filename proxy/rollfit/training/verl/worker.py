"""Play groups on one of verl's agent loop workers, and put their rows into its queue."""

import asyncio
import math
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import transfer_queue as tq
from verl.experimental.agent_loop import AgentLoopOutput, AgentLoopWorker
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ

from rollfit.core.record import Call, RolloutMode
from rollfit.training.client import Client
from rollfit.training.plugin import Job, Played, Player, PluginOptions
from rollfit.training.samples import Sample, Samples, ScoredRollout
from rollfit.training.verl.attachments import Attachments
from rollfit.training.verl.config import sampling_of
from rollfit.training.verl.grading import grade
from rollfit.training.verl.rows import scores_of, training_row, validation_row

# The dataset's columns that verl reads back from a row.
_COLUMNS = ("data_source", "reward_model")
_LOADED_AT_ONCE = 8  # rollouts whose images or routes a worker holds, on their way to the queue


class Group(NamedTuple):
    uid: str
    task: dict[str, Any]
    size: int
    step: int
    mode: RolloutMode
    weight_version: int  # the servers', when it began


class PlayedGroup(NamedTuple):
    group: Group
    played: list[Played]
    samples: Samples


class Worker(AgentLoopWorker):  # type: ignore[misc]
    async def connect(self, client: Client, options: PluginOptions, job: Job) -> None:
        job = replace(job, pad_token_id=self.tokenizer.pad_token_id)
        grader = partial(grade, self) if self.reward_loop_worker_handles else None
        self._player = Player(client, options, job, grader)
        self._attachments = Attachments(self, replays_routes=job.replays_routes)
        self._loading = asyncio.Semaphore(_LOADED_AT_ONCE)
        tq.init()

    async def train(self, group: Group) -> PlayedGroup:
        scored = await self.score(group, await self._play(group), group.weight_version)
        await self.put(scored)
        return scored

    async def score(self, group: Group, played: list[Played], weight_version: int) -> PlayedGroup:
        """`weight_version` is the trainer's. A group that a later step takes comes here again."""
        samples = await self._player.samples(played, weight_version=weight_version)
        return PlayedGroup(group, played, samples)

    async def put(self, scored: PlayedGroup) -> None:
        group, _, samples = scored
        in_group = [each for each in samples.rollouts if samples.of(each)]
        puts = [
            self._put_samples(group, seat, samples.of(each), len(each.calls))
            for seat, each in enumerate(in_group)
        ]
        await _end(group, puts)

    async def validate(self, group: Group) -> list[ScoredRollout]:
        trainer = self.config.trainer
        is_shown = trainer.log_val_generations or trainer.validation_data_dir
        rollouts = await self._player.validated(await self._play(group))
        rows = []
        for scored in rollouts:
            if scored.reward is None:
                continue
            calls = scored.calls  # without ids
            if is_shown:
                calls = await self._player.client.calls(scored.rollout.rollout_id)
            rows.append(self._shown(group, calls, scored.reward, scores_of(scored.rollout)))
        await _end(group, [self._put(group, seat, [row]) for seat, row in enumerate(rows)])
        return rollouts

    async def put_unscored(self, group: Group) -> None:
        """Queue a stand-in row for the group, since verl cannot validate a batch that has none."""
        await _end(group, [self._put(group, 0, [self._shown(group, [], math.nan, {})])])

    async def _play(self, group: Group) -> list[Played]:
        task = await self._attachments.sendable(group.task)
        plays = [
            self._player.play(
                task,
                group_id=group.uid,
                step=group.step,
                mode=group.mode,
                sampling=sampling_of(self.config, group.mode),
            )
            for _ in range(group.size)
        ]
        return await asyncio.gather(*plays)

    def _shown(
        self, group: Group, calls: Sequence[Call], reward: float, scores: dict[str, Any]
    ) -> AgentLoopOutput:
        row = validation_row(calls, reward, scores, group.weight_version)
        pad = [self.tokenizer.pad_token_id]
        row.prompt_ids = self._attachments.without_pads(row.prompt_ids) or pad
        row.response_ids = self._attachments.without_pads(row.response_ids) or pad
        row.response_mask = [0] * len(row.response_ids)
        return row

    async def _put_samples(
        self, group: Group, seat: int, samples: list[Sample], calls: int
    ) -> None:
        metric = self.config.algorithm.filter_groups.metric
        rows = [training_row(each, calls, group.weight_version, metric) for each in samples]
        if not self._attachments.any_in([each.row for each in samples]):
            await self._put(group, seat, rows)
            return
        async with self._loading:
            for row, sample in zip(rows, samples, strict=True):
                await self._attachments.add(row, sample.row)
            await self._put(group, seat, rows)

    async def _put(self, group: Group, seat: int, rows: list[AgentLoopOutput]) -> None:
        """The rows of one rollout. `seat` is its place in its group."""
        names = [*_COLUMNS, self.config.distillation.teacher_key]
        columns = {name: group.task[name] for name in names if name in group.task}
        is_validation = group.mode == "val"
        for row in rows:
            row.mm_processor_kwargs = self._get_mm_processor_kwargs()  # for a teacher
        # With distillation, verl has its teacher score a rollout's last row, and no other.
        teach = partial(
            self._compute_teacher_logprobs, validate=is_validation, sample_kwargs=columns
        )
        await asyncio.gather(*(teach(row, row.prompt_ids, row.response_ids) for row in rows[:-1]))
        # verl's own way into its queue. It is an actor's method, and no class can inherit one.
        put_rows = AgentLoopWorkerTQ.__ray_actor_class__._agent_loop_postprocess
        of_group = {"uid": group.uid, "global_steps": group.step, **columns}
        await put_rows(self, rows, is_validation, session_id=seat, **of_group)


async def _end(group: Group, puts: Sequence[Awaitable[None]]) -> None:
    """Wait for its rollouts' rows, and tell the queue that the group is whole."""
    await asyncio.gather(*puts)
    status = "finished" if puts else "failure"
    await tq.async_kv_put(key=group.uid, partition_id=group.mode, tag={"status": status})
