"""SkyRL's two loops, with the gateways following their weights and steps."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing
from itertools import accumulate, compress
from typing import Any

from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer, GeneratedOutputGroup
from skyrl.train.generators.base import GeneratorOutput
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils.callbacks import TrainingCallback

from rollfit.training.client import Client
from rollfit.training.errors import log
from rollfit.training.plugin import (
    Job,
    PluginOptions,
    check_servers,
    check_step,
    evaluation_metrics,
    start_from,
    step_metrics,
)
from rollfit.training.plugin.steps import row_shares


class SyncTrainer(RayPPOTrainer):  # type: ignore[misc]
    def __init__(self, client: Client, options: PluginOptions, job: Job, **skyrls: Any) -> None:
        super().__init__(**skyrls)
        self._gateways = client
        self.add_callback(_Start(client, options, job))

    async def train(self) -> None:
        async with aclosing(self.generator):
            await super().train()

    def init_weight_sync_state(self) -> None:
        """No callback brackets a weight update, so the dispatcher's own method is wrapped."""
        super().init_weight_sync_state()
        update = self.dispatch.save_weights_for_sampler

        async def update_between_calls() -> None:
            # SkyRL keeps the calls in flight across an update, so nothing waits for them.
            await asyncio.to_thread(self._gateways.pause, timeout=0)
            await update()
            await asyncio.to_thread(self._gateways.resume, self.global_step)

        self.dispatch.save_weights_for_sampler = update_between_calls

    def postprocess_generator_output(
        self, generator_output: GeneratorOutput, uids: list[str], **for_metrics: Any
    ) -> Any:
        """Both loops come here once for each step, with all its groups."""
        step, by_name = self.generator.take_step(uids, weight_version=self.global_step - 1)
        check_step(step, step.options)
        self.all_metrics.update(step_metrics(step))
        names = compress(generator_output["trajectory_ids"], generator_output["is_last_step"])
        self._step = step
        self._in_batch = [by_name[name.to_string()] for name in names]
        return super().postprocess_generator_output(generator_output, uids, **for_metrics)

    def compute_advantages_and_returns(self, data: TrainingInputBatch) -> TrainingInputBatch:
        # SkyRL forgets which rows are one rollout before it weighs them.
        is_last = data.metadata["is_last_step"]
        rollouts = list(accumulate(is_last[:-1], initial=0))
        self._row_shares = row_shares(rollouts, data["loss_mask"].sum(dim=1).int().tolist())
        data = super().compute_advantages_and_returns(data)
        self._record(compress(data["advantages"][:, -1].tolist(), is_last))  # padded on the left
        return data

    def _record(self, advantages: Iterable[float]) -> None:
        """With each rollout's advantage. Those of SkyRL's padding follow them."""
        known = {
            scored.rollout.rollout_id: advantage
            for scored, advantage in zip(self._in_batch, advantages, strict=False)
            if scored.reward is not None
        }
        if self.cfg.trainer.algorithm.advantage_batch_normalize:
            known = {}  # SkyRL has yet to shift and scale them
        self._gateways.record_step(self.global_step, self._step, advantages=known)

    def _normalize_advantages(self, data: TrainingInputBatch, *boundaries: Any) -> Any:
        """SkyRL applies its `loss_reduction` here, by scaling the advantages."""
        data = super()._normalize_advantages(data, *boundaries)
        if self.cfg.trainer.algorithm.loss_reduction == "sequence_mean":
            advantages = data["advantages"]
            data["advantages"] = advantages * advantages.new_tensor(self._row_shares)[:, None]
        return data

    async def eval(self, **arguments: Any) -> dict[str, float]:
        metrics: dict[str, float] = {"rollfit/val/failed": 0}
        try:
            metrics |= await super().eval(**arguments)
        except Exception:
            log.exception("The evaluation of step %d failed. Training goes on.", self.global_step)
            metrics["rollfit/val/failed"] = 1
        rollouts = self.generator.take_evaluation()
        return metrics | evaluation_metrics(rollouts)


class AsyncTrainer(SyncTrainer, FullyAsyncRayPPOTrainer):  # type: ignore[misc]
    """The same hooks, around the fully asynchronous loop."""

    async def train(self) -> None:
        self._loop = asyncio.get_running_loop()
        await super().train()

    def convert_generation_group_mini_batch_to_training_input(
        self, groups: list[GeneratedOutputGroup], *dropped: Any
    ) -> TrainingInputBatch:
        """In a thread of SkyRL's. Only now is it known how stale each group is."""
        for group in groups:
            judging = self.generator.judged_again(group.uid, self.global_step - 1)
            group.generator_output = asyncio.run_coroutine_threadsafe(judging, self._loop).result()
        return super().convert_generation_group_mini_batch_to_training_input(groups, *dropped)


class _Start(TrainingCallback):  # type: ignore[misc]
    """By now a checkpoint is loaded, the servers are awake, and they have any adapter."""

    def __init__(self, client: Client, options: PluginOptions, job: Job) -> None:
        self._client = client
        self._options = options
        self._job = job

    def on_train_start(self, trainer: RayPPOTrainer, *_: object) -> None:
        start_from(self._client, trainer.global_step + 1, weight_version=trainer.global_step)
        check_servers(self._client, self._options, self._job)
