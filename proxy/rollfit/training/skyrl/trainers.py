"""SkyRL's two loops, with the gateways following their weights and steps."""

import asyncio
from contextlib import aclosing
from functools import partial
from typing import Any

import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer, GeneratedOutputGroup
from skyrl.train.generators.base import GeneratorOutput
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils.callbacks import TrainingCallback
from skyrl.train.utils.trainer_utils import zero_variance_filter
from skyrl.utils.tok import check_is_vlm

from rollfit.core.errors import RollfitError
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
from rollfit.training.skyrl.advantages import Boundaries, JoinedStep
from rollfit.training.skyrl.images import Pixels
from rollfit.training.skyrl.rows import rows_of


class SyncTrainer(RayPPOTrainer):  # type: ignore[misc]
    dynamic_sampling_state: dict[str, int] | None

    def __init__(self, client: Client, options: PluginOptions, job: Job, **skyrls: Any) -> None:
        super().__init__(**skyrls)
        self._gateways = client
        self._pixels = Pixels(self.cfg)
        self.add_callback(_Events(client, options, job))
        # SkyRL's own filter would take each row for a rollout, so it is applied here.
        algorithm = self.cfg.trainer.algorithm
        self._masks_equal_groups = algorithm.zero_variance_filter
        algorithm.zero_variance_filter = False

    async def train(self) -> None:
        async with aclosing(self.generator):
            await super().train()

    def init_weight_sync_state(self) -> None:
        """No callback brackets a weight update, so the dispatcher's own method is wrapped."""
        super().init_weight_sync_state()
        update = self.dispatch.save_weights_for_sampler
        is_vlm = check_is_vlm(self.cfg.trainer.policy.model.path)

        async def update_between_calls() -> None:
            # SkyRL keeps the calls in flight across an update, so nothing waits for them.
            await asyncio.to_thread(self._gateways.pause, timeout=0)
            await update()
            if is_vlm:  # SkyRL leaves vLLM with what older weights made of images
                await self.inference_engine_client._call_all_servers("/reset_encoder_cache")
            await asyncio.to_thread(self._gateways.resume, self.global_step)

        self.dispatch.save_weights_for_sampler = update_between_calls

    def handle_dynamic_sampling(self, *_: Any) -> tuple[GeneratorOutput | None, list[str], bool]:
        """DAPO's filter, by groups of any number of rows. The last value asks for more groups."""
        generator = self.generator
        self._check(generator.untaken)  # or an agent that always fails would be played on
        generator.pass_over(filter(self._has_equal_rewards, generator.untaken), "equal_rewards")

        size = self.cfg.trainer.train_batch_size
        if len(generator.untaken) < size:
            self._count_a_round()
            return None, [], True
        self.dynamic_sampling_state = None
        generator.pass_over(generator.untaken[size:], "row_left_out")
        output = generator.output_of(generator.untaken)
        del output["rollout_metrics"]  # as SkyRL's `generate` does
        return output, [name.instance_id for name in output["trajectory_ids"]], False

    def postprocess_generator_output(
        self, generator_output: GeneratorOutput, uids: list[str], **for_metrics: Any
    ) -> Any:
        """Both loops come here once for each step, with all its groups."""
        groups = list(dict.fromkeys(uids))
        self._check(groups)
        self._in_batch = self.generator.rollouts_of(groups)
        if self._masks_equal_groups:
            groups = self._mask_equal_groups(generator_output, uids)
        self._step = self.generator.take_step(groups, weight_version=self.global_step - 1)
        self.all_metrics.update(step_metrics(self._step))
        return super().postprocess_generator_output(generator_output, uids, **for_metrics)

    def convert_to_training_input(
        self, generator_output: GeneratorOutput, uids: list[str]
    ) -> TrainingInputBatch:
        rows = [row for each in self._in_batch for row in rows_of(each)]
        return super().convert_to_training_input(self._pixels.added(generator_output, rows), uids)

    def _execute_forward_pass(
        self,
        model: str,
        data: TrainingInputBatch,
        key: str,
        mini_batch_boundaries: Boundaries | None,
    ) -> torch.Tensor:
        """SkyRL pads each mini-batch to a multiple of its ranks, and keeps that padding's results.

        Every later row would get the old logprobs and the values of another.
        """
        forward = partial(super()._execute_forward_pass, model, data, key)
        if not (mini_batch_boundaries and self.cfg.trainer.recompute_old_logprobs_per_minibatch):
            return forward(None)
        results = torch.zeros(len(data), data.metadata["response_length"])
        for start, end in mini_batch_boundaries:
            results[start:end] = forward([(start, end)])[: end - start]
        return results

    def apply_reward_kl_penalty(self, data: TrainingInputBatch) -> TrainingInputBatch:
        return data  # the joined step takes the penalty

    def compute_advantages_and_returns(self, data: TrainingInputBatch) -> TrainingInputBatch:
        self._joined = JoinedStep(self, data, self._in_batch)
        data["advantages"], data["returns"] = self._joined.advantages_and_returns()
        known = self._joined.single_advantages()
        self._gateways.record_step(self.global_step, self._step, advantages=known)
        return data

    def _normalize_advantages(self, data: TrainingInputBatch, *boundaries: Boundaries) -> Any:
        data["advantages"] = self._joined.normalized_advantages(*boundaries)
        return data

    def _check(self, uids: list[str]) -> None:
        played = self.generator.samples_of(uids)
        check_step(played, played.options)

    def _count_a_round(self) -> None:
        state = self.dynamic_sampling_state or {"sample_batch_count": 0}
        self.dynamic_sampling_state = state  # which SkyRL forgets at the end of an epoch
        state["sample_batch_count"] += 1
        most = self.cfg.trainer.algorithm.dynamic_sampling.max_sample_batches
        if 0 < most <= state["sample_batch_count"]:
            raise RollfitError(
                f"{most} batches had too few groups with unequal rewards to fill a step. Use tasks "
                "that the policy solves only at times, or raise "
                "trainer.algorithm.dynamic_sampling.max_sample_batches."
            )

    def _has_equal_rewards(self, uid: str) -> bool:
        """As SkyRL's `dynamic_sampling` has it."""
        rewards = {each.reward for each in self.generator.rollouts_of([uid])}
        return len(rewards) == 1 and self.cfg.generator.n_samples_per_prompt > 1

    def _is_filtered(self, uid: str) -> bool:
        """SkyRL's `zero_variance_filter`, which compares only the rollouts that have loss."""
        group = self.generator.rollouts_of([uid])
        return not zero_variance_filter(
            [each.reward for each in group],
            [uid] * len(group),
            loss_masks=[[each.scored.trainable] for each in group],
            tol=self.cfg.trainer.algorithm.zero_variance_filter_tol,
        )

    def _mask_equal_groups(self, output: GeneratorOutput, uids: list[str]) -> list[str]:
        """Return the uids of the other groups."""
        is_masked = {uid: self._is_filtered(uid) for uid in dict.fromkeys(uids)}
        for row, uid in enumerate(uids):
            if is_masked[uid]:
                output["loss_masks"][row] = [0] * len(output["loss_masks"][row])
        self.generator.pass_over(filter(is_masked.get, is_masked), "equal_rewards")
        self.all_metrics["reward/num_zero_variance_filtered"] = sum(is_masked.values())
        return [uid for uid in is_masked if not is_masked[uid]]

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
        self._filtered_in_a_row = 0
        await super().train()

    def _should_keep_group(self, group: GeneratedOutputGroup) -> bool:
        """Under `sample_full_batch`."""
        if not self._is_filtered(group.uid):
            self._filtered_in_a_row = 0
            return True
        self.generator.pass_over([group.uid], "equal_rewards")
        self._filtered_in_a_row += 1
        if self._filtered_in_a_row % self.mini_batch_size == 0:
            self._check(self.generator.untaken)  # or an agent that always fails would be played on
        return False

    def convert_generation_group_mini_batch_to_training_input(
        self, groups: list[GeneratedOutputGroup], *dropped: Any
    ) -> TrainingInputBatch:
        """In a thread of SkyRL's. Only now is it known how stale each group is."""
        for group in groups:
            judging = self.generator.judged_again(group.uid, self.global_step - 1)
            group.generator_output = asyncio.run_coroutine_threadsafe(judging, self._loop).result()
        return super().convert_generation_group_mini_batch_to_training_input(groups, *dropped)


class _Events(TrainingCallback):  # type: ignore[misc]
    def __init__(self, client: Client, options: PluginOptions, job: Job) -> None:
        self._client = client
        self._options = options
        self._job = job

    def on_train_start(self, trainer: RayPPOTrainer, *_: object) -> None:
        """By now a checkpoint is loaded, the servers are awake, and they have any adapter."""
        start_from(self._client, trainer.global_step + 1, weight_version=trainer.global_step)
        check_servers(self._client, self._options, self._job)

    def on_epoch_end(self, trainer: RayPPOTrainer, *_: object) -> None:
        """SkyRL gives up a step that a filter has kept from filling."""
        trainer.generator.pass_over(trainer.generator.untaken, "row_left_out")
