"""verl's sampler: it waits for a step's groups, checks the step, and has verl log it."""

from collections.abc import Callable, Container
from functools import partial
from itertools import chain
from typing import Any

from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from rollfit.training.plugin import check_step, evaluation_metrics, joined, step_metrics
from rollfit.training.samples import Samples, ScoredRollout
from rollfit.training.samples.groups import has_equal_rewards
from rollfit.training.verl.config import checked_options
from rollfit.training.verl.updates import update_actor


class Sampler(ReplayBuffer):  # type: ignore[misc]
    """For `trainer.v1.sampler.custom_sampler`. Only verl calls it."""

    def __init__(self, *, refill_fn: Callable[[int], int], **settings: Any) -> None:
        # This method of the trainer's is all that verl gives a sampler of it.
        self._trainer = trainer = refill_fn.__self__  # type: ignore[attr-defined]
        config = trainer.config
        checked_options(config)  # here, since verl makes its sampler before it loads a model
        # No hook of verl's lies between the advantages and the update.
        trainer._update_actor = partial(update_actor, trainer, trainer._update_actor)
        # verl gives these to its own sampler only.
        filter_groups = config.algorithm.filter_groups
        if filter_groups.enable:
            settings["filter_groups_metric"] = filter_groups.metric
            settings["max_inflight_gen_batches"] = filter_groups.max_inflight_gen_batches
        super().__init__(
            refill_fn=self._refill,
            train_batch_size=config.data.train_batch_size,
            gen_batch_size=1,
            sync_refill_failed_groups=config.trainer.v1.sampler.sync_refill_failed_groups,
            **settings,
        )
        self._start_groups = refill_fn
        self._groups: dict[str, Samples] = {}  # of this step, by uid
        self._validation: list[list[ScoredRollout]] = []

    def sample(
        self, global_steps: int, partition_id: str, batch_size: int
    ) -> tuple[KVBatchMeta, dict[str, Any]]:
        if partition_id == "val":
            self._wait_for_validation(global_steps)
            return super().sample(global_steps, partition_id, batch_size)  # type: ignore[no-any-return]
        self._groups = {}
        self._wait_for_groups()
        batch, metrics = super().sample(global_steps, partition_id, batch_size)
        taken = {key.rsplit("_", 2)[0] for key in batch.keys}
        step = self._as_trained(taken)
        # A group that verl left out has no samples, and so no advantage.
        advantages = {sample.rollout.rollout_id: sample.advantage for sample in step}
        self._manager.client.record_step(global_steps, step, advantages=advantages)
        return batch, metrics | step_metrics(step)

    @property
    def _manager(self) -> Any:
        return self._trainer.agent_loop_manager

    def _refill(self, prompts: int) -> None:
        self._start_groups(prompts)
        self._wait_for_groups()

    def _wait_for_groups(self) -> None:
        self._groups |= self._manager.wait_for_training()
        options = self._manager.batch_options
        check_step(joined(self._groups.values(), options), options)

    def _as_trained(self, taken: Container[str]) -> Samples:
        """The step, with no loss on the groups that verl's filter replaced or had too many of."""
        rollouts = []
        for uid, group in self._groups.items():
            if uid in taken:
                rollouts += group.rollouts
                continue
            rewarded = [scored for scored in group.rollouts if scored.reward is not None]
            reason = "equal_rewards" if has_equal_rewards(rewarded) else "row_left_out"
            rollouts += [scored.without_rows(reason) for scored in group.rollouts]
        return Samples(rollouts, self._manager.batch_options)

    def _wait_for_validation(self, step: int) -> None:
        """verl drops the numbers that a sampler returns for a validation, so this logs them."""
        self._validation += self._manager.wait_for_validation()
        if len(self._validation) == len(self._trainer.val_dataset):  # its last batch
            rollouts = chain.from_iterable(self._validation)
            metrics = evaluation_metrics(rollouts)
            self._trainer.logger.log(data=metrics, step=step)
            self._validation = []
