"""The main process's side of a job: its gateway, its plays and its metrics."""

import asyncio
import atexit
import itertools
import statistics
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

from anyio.from_thread import start_blocking_portal
from transformers import Trainer, TrainerCallback
from trl import GRPOTrainer

from rollfit.core.record import RolloutMode
from rollfit.training.plugin import (
    Played,
    Player,
    PluginOptions,
    check_servers,
    check_step,
    connect,
    evaluation_metrics,
    start_from,
    step_metrics,
)
from rollfit.training.plugin.task_images import with_images_in_prompt
from rollfit.training.samples import Row, Samples, ScoredRollout
from rollfit.training.trl import rows
from rollfit.training.trl.configuration import job_of, sampling_of
from rollfit.training.trl.every_row import ROWS, EveryRowTrainer

T = TypeVar("T")
Task = dict[str, Any]


class _PlayedBatch(NamedTuple):
    step: int
    samples: Samples
    rows: list[Row]  # those that TRL got


class Driver(TrainerCallback):
    """Plays TRL's tasks through a gateway. A rollout's step is the one that TRL logs it under."""

    def __init__(self, trainer: GRPOTrainer, options: PluginOptions) -> None:
        self.trainer = trainer
        job = job_of(trainer)
        with ExitStack() as stack:
            self._client = stack.enter_context(connect(options, job))
            self._client.resume(trainer.state.global_step)  # a pause would hold the probe
            check_servers(self._client, options, job)
            # One loop for the whole job, since an agent may keep a client that is bound to it. It
            # has a thread of its own, since a notebook's already runs one.
            self._portal = stack.enter_context(start_blocking_portal())
            self._player = Player(self._client, options, job)
            stack.callback(self._portal.call, self._player.aclose)
            self._stop = atexit.register(stack.pop_all().close)
        self._options = self._player.batch_options
        self._batches = itertools.count()
        self._evaluated: list[ScoredRollout] = []  # of the dataset that is being evaluated
        self._unrecorded: _PlayedBatch | None = None  # until TRL has worked out its advantages
        self._state = None
        self._weight_version = trainer.state.global_step
        trainer.add_callback(self)

    def generate(self, tasks: Sequence[Task]) -> dict[str, Any]:
        """What a `rollout_func` returns, for the tasks of all processes."""
        self._record()
        self._follow_the_trainer()
        if self.trainer.model.training:
            return self._train(tasks)
        return self._evaluate(tasks)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._record()

    def on_evaluate(self, *_: Any, **given: Any) -> None:
        """Log one dataset's numbers. TRL would average the counts over its batches."""
        rollouts, self._evaluated = self._evaluated, []
        figures = evaluation_metrics(rollouts)
        metrics = given["metrics"]
        prefix = _prefix_of(metrics)
        rewards = [scored.reward for scored in rollouts if scored.reward is not None]
        if rewards and f"{prefix}_reward" not in metrics:  # 1.20 calls every dataset's eval_reward
            figures["reward"] = statistics.fmean(rewards)
        # GRPOTrainer's own log would repeat its table of completions.
        Trainer.log(self.trainer, {f"{prefix}_{name}": value for name, value in figures.items()})

    def close(self) -> None:
        self.trainer.remove_callback(self)
        atexit.unregister(self._stop)
        self._stop()

    def _record(self) -> None:
        """The latest batch, with TRL's own advantages, which `scale_rewards` and others shape."""
        batch, self._unrecorded = self._unrecorded, None
        if batch is None:
            return
        with_advantages = zip(batch.samples.rollouts, self.trainer._logs["advantages"], strict=True)
        advantages = {
            scored.rollout.rollout_id: advantage
            for scored, advantage in with_advantages
            if scored.reward is not None
        }
        self._client.record_step(batch.step, batch.samples, batch.rows, advantages)

    def _follow_the_trainer(self) -> None:
        """TRL has just sent its weights, if they changed, and no rollout is being played."""
        # A LoRA adapter that is sent by itself gets a new name each time.
        server = self.trainer.vllm_generation.vllm_client
        self._player.model = server.model
        if self.trainer._is_vlm:  # TRL 1.20 leaves vLLM with what older weights made of images
            server.session.post(f"{server.base_url}/reset_encoder_cache").raise_for_status()
        state = self.trainer.state
        taken = state.global_step
        # Each `train()` has a new state. An `evaluate()` by itself must discard nothing.
        if self.trainer.is_in_train and state is not self._state:
            first = taken + 1 if taken else 0  # step 0 is the evaluation before training
            start_from(self._client, first, weight_version=taken)
            self._state = state
        elif taken != self._weight_version:
            self._client.resume(taken)
        self._weight_version = taken

    def _train(self, tasks: Sequence[Task]) -> dict[str, Any]:
        trainer = self.trainer
        number = trainer.state.global_step + 1
        played = self._play(tasks, "train", number, trainer.num_generations)
        step = self._run(lambda: self._player.samples(played))
        check_step(step, self._options)
        choose = rows.every_row if isinstance(trainer, EveryRowTrainer) else rows.best_row
        chosen = [choose(scored, self._options) for scored in step.rollouts]
        metrics = step_metrics(step, rows.metrics_given(step, chosen, self._options))
        self._unrecorded = _PlayedBatch(number, step, [row for own in chosen for row in own])
        output = rows.training_output(step.rollouts, chosen, metrics, self._options)
        if isinstance(trainer, EveryRowTrainer):
            output[ROWS] = trainer.portable(chosen)
        return output

    def _evaluate(self, tasks: Sequence[Task]) -> dict[str, Any]:
        trainer = self.trainer
        played = self._play(tasks, "val", trainer.state.global_step, trainer.num_generations_eval)
        rollouts = self._run(lambda: self._player.validated(played))
        self._evaluated += rollouts
        return rows.evaluation_output([scored.reward for scored in rollouts], self._options)

    def _play(
        self, tasks: Sequence[Task], mode: RolloutMode, step: int, group_size: int
    ) -> list[Played]:
        """TRL's groups are runs of tasks, and a step may have several batches of them."""
        batch = next(self._batches)
        sampling = sampling_of(self.trainer.args)
        sendable = [with_images_in_prompt(task) for task in tasks[::group_size]]

        async def play(index: int) -> Played:
            group = index // group_size
            task, group_id = sendable[group], f"{batch}-{group}"
            return await self._player.play(
                task, group_id=group_id, step=step, mode=mode, sampling=sampling
            )

        return self._run(lambda: asyncio.gather(*map(play, range(len(tasks)))))

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        future = self._portal.start_task_soon(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C


def _prefix_of(metrics: dict[str, float]) -> str:
    """Such as "eval", or "eval_math" for one of several datasets. A callback is not told it."""
    timed = next(name for name in metrics if name.endswith("_samples_per_second"))
    return timed.removesuffix("_samples_per_second")
