"""Play groups on one of verl's agent loop workers, and put their rows into its queue."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import transfer_queue as tq
from verl.experimental.agent_loop import AgentLoopOutput, AgentLoopWorker
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ

from rollfit.core.record import RolloutMode
from rollfit.training.client import Client
from rollfit.training.plugin import Job, Played, Player, PluginOptions
from rollfit.training.samples import Samples, ScoredRollout
from rollfit.training.verl.config import sampling_of
from rollfit.training.verl.grading import grade
from rollfit.training.verl.rows import scores_of, training_rows, validation_row

# The dataset's columns that verl reads back from a row.
_COLUMNS = ("data_source", "reward_model")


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
        metric = self.config.algorithm.filter_groups.metric
        rows = training_rows(scored.samples, scored.group.weight_version, metric)
        await self._put(scored.group, rows)

    async def validate(self, group: Group) -> list[ScoredRollout]:
        trainer = self.config.trainer
        is_shown = trainer.log_val_generations or trainer.validation_data_dir
        pad = self.tokenizer.pad_token_id
        rollouts = await self._player.validated(await self._play(group))
        rows = []
        for scored in rollouts:
            if scored.reward is None:
                continue
            calls = scored.calls  # without ids
            if is_shown:
                calls = await self._player.client.calls(scored.rollout.rollout_id)
            scores = scores_of(scored.rollout)
            rows.append([validation_row(calls, scored.reward, scores, group.weight_version, pad)])
        await self._put(group, rows)
        return rollouts

    async def put_unscored(self, group: Group) -> None:
        """Queue a stand-in row for the group, since verl cannot validate a batch that has none."""
        row = validation_row([], math.nan, {}, group.weight_version, self.tokenizer.pad_token_id)
        await self._put(group, [[row]])

    async def _play(self, group: Group) -> list[Played]:
        plays = [
            self._player.play(
                group.task,
                group_id=group.uid,
                step=group.step,
                mode=group.mode,
                sampling=sampling_of(self.config, group.mode),
            )
            for _ in range(group.size)
        ]
        return await asyncio.gather(*plays)

    async def _put(self, group: Group, rollouts: Sequence[list[AgentLoopOutput]]) -> None:
        names = [*_COLUMNS, self.config.distillation.teacher_key]
        columns = {name: group.task[name] for name in names if name in group.task}
        is_validation = group.mode == "val"
        # With distillation, verl has its teacher score a rollout's last row, and no other.
        earlier = (row for rows in rollouts for row in rows[:-1])
        teach = partial(
            self._compute_teacher_logprobs, validate=is_validation, sample_kwargs=columns
        )
        await asyncio.gather(*(teach(row, row.prompt_ids, row.response_ids) for row in earlier))
        # verl's own way into its queue. It is an actor's method, and no class can inherit one.
        put_rows = AgentLoopWorkerTQ.__ray_actor_class__._agent_loop_postprocess
        of_group = {"uid": group.uid, "global_steps": group.step, **columns}
        puts = [
            put_rows(self, rows, is_validation, session_id=session_id, **of_group)
            for session_id, rows in enumerate(rollouts)
        ]
        await asyncio.gather(*puts)
        status = "finished" if rollouts else "failure"
        await tq.async_kv_put(key=group.uid, partition_id=group.mode, tag={"status": status})
