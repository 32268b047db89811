"""verl's sampler: it follows each group into a step, checks the step, and has verl log it.

verl's own code decides which groups a step takes, and which it drops and replaces. In the
asynchronous modes a group may be taken or dropped many steps after it began.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import transfer_queue as tq
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync

from rollfit.training.plugin import check_step, evaluation_metrics, joined, step_metrics
from rollfit.training.samples import Samples, ScoredRollout
from rollfit.training.verl import weights
from rollfit.training.verl.advantages import add_advantages
from rollfit.training.verl.config import checked_options
from rollfit.training.verl.manager import Manager
from rollfit.training.verl.switch import add_middleware
from rollfit.training.verl.updates import arrange_updates
from rollfit.training.verl.worker import PlayedGroup

_MOST = 0.8  # of all groups. Failures end first, so fewer would be no fair sample.


class Sampler(ReplayBuffer):  # type: ignore[misc]
    """For `trainer.v1.sampler.custom_sampler`. Only verl calls it."""

    def __new__(cls, *, trainer_mode: str, **_: Any) -> Any:
        """verl's configuration names one class, whatever the mode."""
        if trainer_mode == "sync":
            return super().__new__(cls)
        return super().__new__(type(cls.__name__, (cls, ReplayBufferAsync), {}))

    def __init__(self, *, refill_fn: Callable[[int], int], **settings: Any) -> None:
        # This method of the trainer's is all that verl gives a sampler of it.
        self._trainer = trainer = refill_fn.__self__  # type: ignore[attr-defined]
        config = trainer.config
        checked_options(config)  # here, since verl makes its sampler before it loads a model
        add_middleware(config)
        weights.wrap(trainer, "fit", self._fit)
        trainer._compute_advantage = self._compute_advantage
        # verl gives these to its own sampler only.
        filter_groups = config.algorithm.filter_groups
        if filter_groups.enable:
            settings["filter_groups_metric"] = trainer._resolve_filter_groups_metric()
            settings["max_inflight_gen_batches"] = filter_groups.max_inflight_gen_batches
        super().__init__(
            refill_fn=refill_fn,
            train_batch_size=config.data.train_batch_size,
            gen_batch_size=1,
            sync_refill_failed_groups=config.trainer.v1.sampler.sync_refill_failed_groups,
            **settings,
        )
        self._groups: dict[str, PlayedGroup] = {}  # that this step has taken or dropped, by uid
        self._dropped_as: dict[str, str] = {}  # the ledger's reason, by uid
        self._advantages: dict[str, float] = {}  # of this step, by rollout id
        self._validation: list[list[ScoredRollout]] = []

    def sample(
        self, global_steps: int, partition_id: str, batch_size: int
    ) -> tuple[KVBatchMeta, dict[str, Any]]:
        if partition_id == "val":
            self._wait_for_validation(global_steps)
        return super().sample(global_steps, partition_id, batch_size)  # type: ignore[no-any-return]

    # verl's own steps in sampling, which these extend

    def _wait_for_next_poll(self, partition_id: str, last_debug_time: float) -> float:
        self._manager.wait_for_training(self.poll_interval)
        return last_debug_time

    def _evict_terminal_groups(
        self, global_steps: int, partition_id: str, eviction_reasons: tuple[set[str], ...]
    ) -> Any:
        stale, equal, *_ = eviction_reasons
        self._dropped_as |= dict.fromkeys(stale, "stale_weights")
        self._dropped_as |= dict.fromkeys(equal, "equal_rewards")
        return super()._evict_terminal_groups(global_steps, partition_id, eviction_reasons)

    def _clear_groups(self, partition_id: str, uids: set[str]) -> None:
        """Every group that verl drops comes here: also one with no rows, and one too many."""
        self._dropped_as = dict.fromkeys(uids, "row_left_out") | self._dropped_as
        self._add_to_step(uids)
        # verl would replace groups for ever, so a step that drops most is checked before it ends.
        if len(self._dropped_as) > _MOST * (len(self._groups) + self._manager.groups_to_come):
            self._check()
        super()._clear_groups(partition_id, uids)

    def _select_prompt_uids(
        self, partition_id: str, sampleable_keys: set[str], batch_size: int
    ) -> Any:
        if partition_id == "val":
            return super()._select_prompt_uids(partition_id, sampleable_keys, batch_size)
        uids, *_ = super()._select_prompt_uids(partition_id, sampleable_keys, batch_size)
        self._queue_again(self._add_to_step(uids))
        if self._is_last_of_step:
            self._check()
        return super()._select_prompt_uids(partition_id, set(uids), batch_size)

    # What the plug-in adds

    @property
    def _is_last_of_step(self) -> bool:
        """`separate_async` samples a step in several parts."""
        return bool(self._trainer.local_trigger_step == self._trainer.parameter_sync_step - 1)

    def _fit(self, verls_own: Callable[[Manager], None], manager: Manager) -> None:
        self._manager = manager
        weights.follow(self._trainer, manager)
        arrange_updates(self._trainer)
        self._play_restored_groups_again()
        try:
            verls_own(manager)
        finally:
            manager.cancel_training()

    def _compute_advantage(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        """In place of the trainer's. The step is recorded here, with verl's own advantages."""
        batch, advantages = add_advantages(self._trainer, batch, metrics)
        self._advantages |= advantages
        if self._is_last_of_step:
            step = self._take_step()
            client = self._manager.client
            client.record_step(self._trainer.global_steps, step, advantages=self._advantages)
            self._advantages = {}
            metrics.update(step_metrics(step))
        return batch

    def _play_restored_groups_again(self) -> None:
        """A checkpoint of an asynchronous mode holds the groups that no step has taken yet.

        verl plays the unfinished ones again. The finished ones have rows but no records, so they
        could be neither checked nor counted. Marked as pending, they are played again too.
        """
        self._sync_metadata_from_transfer_queue()
        if ended := [*self.finished_keys["train"], *self.failure_keys["train"]]:
            tq.kv_batch_put(ended, "train", tags=[{"status": "pending"} for _ in ended])

    def _add_to_step(self, uids: Iterable[str]) -> list[PlayedGroup]:
        """Score the groups against the trainer's weights. Returns those that lost loss by that."""
        as_queued = self._manager.take(uids)
        scored = self._manager.score_again(as_queued, self._trainer.global_steps - 1)
        self._groups |= {each.group.uid: each for each in scored}
        pairs = zip(as_queued, scored, strict=True)
        return [new for old, new in pairs if new.samples.ledger != old.samples.ledger]

    def _queue_again(self, groups: Sequence[PlayedGroup]) -> None:
        """Replace their rows, since `max_staleness` has masked turns while they waited."""
        uids = {each.group.uid for each in groups}
        if rows := [key for key in self.partitions["train"] if key.split("_")[0] in uids]:
            tq.kv_clear(rows, "train")
            self._manager.put(groups)
            self._sync_metadata_from_transfer_queue()

    def _check(self) -> None:
        options = self._manager.batch_options
        check_step(joined((each.samples for each in self._groups.values()), options), options)

    def _take_step(self) -> Samples:
        """The step as it is trained, with no loss on the groups that verl dropped."""
        rollouts = []
        for uid, each in self._groups.items():
            if reason := self._dropped_as.get(uid):
                rollouts += [scored.without_rows(reason) for scored in each.samples.rollouts]
            else:
                rollouts += each.samples.rollouts
        self._groups, self._dropped_as = {}, {}
        version = self._trainer.global_steps - 1
        return Samples(rollouts, replace(self._manager.batch_options, weight_version=version))

    def _wait_for_validation(self, step: int) -> None:
        """verl drops the numbers that a sampler returns for a validation, so this logs them."""
        self._validation += self._manager.wait_for_validation()
        if len(self._validation) == len(self._trainer.val_dataset):  # its last batch
            rollouts = chain.from_iterable(self._validation)
            metrics = evaluation_metrics(rollouts)
            self._trainer.logger.log(data=metrics, step=step)
            self._validation = []
