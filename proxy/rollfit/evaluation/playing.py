"""Read what an eval's run has played, and play the rest.

An eval has no steps, so it takes its tasks in blocks, and stops where a trainer would stop at such
a step: when too many tries end in faults, or when no play returns a reward. Masked turns never stop
it, since it is there to count them.
"""

import asyncio
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from rollfit.core.errors import ConfigError
from rollfit.core.wire import Json
from rollfit.evaluation.figures import Figures
from rollfit.evaluation.tasks import Task, Tasks
from rollfit.training import BatchOptions, Client, UntrainableError
from rollfit.training.client import reading
from rollfit.training.client.connection import Connection
from rollfit.training.plugin import Job, Player, PluginOptions
from rollfit.training.plugin.player import FailedRollout
from rollfit.training.samples import ScoredRollout
from rollfit.training.samples.sample import score_training
from rollfit.training.samples.scoring import drop_counts

_STEP = 0
_SETUP = "eval"  # in a rollout's metadata, the digest of what was being evaluated
_BLOCK_TASKS = 32
_LOG_SECONDS = 10  # between updates of the progress, where that goes to no terminal


class NoRewardError(UntrainableError):
    """Every play has raised."""


@dataclass
class _Block:
    rollouts: int = 0  # with those that were played before an interruption
    left: int = 0  # to be played
    replays: int = 0
    faults: Counter[str] = field(default_factory=Counter)  # the failed tries, by reason


class Playing:
    def __init__(
        self, client: Client, options: PluginOptions, job: Job, setup: str, sampling: Json
    ) -> None:
        self._client = client
        self._options = options
        self._job = job
        self._setup = setup
        self._sampling = sampling
        self._max_drop_rate = options.batch_options(job).max_drop_rate

    def read(self, figures: Figures, scoring: BatchOptions) -> Figures:
        """Add the run's finished rollouts to `figures`, and discard those that a kill left open."""
        urls, run = self._client.urls, self._client.run
        with closing(Connection(self._client.admin_key, timeout=60, retry_seconds=120)) as reader:
            for packed in reading.stream(reader, urls, run, step=None):
                for scored in score_training([packed], scoring):
                    self._check_is_own(scored)
                    figures.add(scored)
            if any(reading.soundness(reader, url, run, _STEP).unfinished for url in urls):
                self._client.discard(from_step=_STEP + 1)
        return figures

    def play_missing(self, tasks: Tasks, figures: Figures) -> None:
        if figures.played:
            done = f"{figures.played:,} of {figures.wanted:,} rollouts"
            print(f"rollfit: run {self._client.run} has {done} already.", file=sys.stderr)
        interval = 0.1 if sys.stderr.isatty() else _LOG_SECONDS
        progress = tqdm(
            total=figures.wanted,
            initial=figures.played,
            unit="rollout",
            mininterval=interval,
            miniters=1,
        )
        try:
            with progress, logging_redirect_tqdm():
                asyncio.run(self._play_all(tasks, figures, progress))
        except (KeyboardInterrupt, asyncio.CancelledError):
            print("rollfit: stopped. The same command plays what is missing.", file=sys.stderr)
            raise KeyboardInterrupt from None

    def _check_is_own(self, scored: ScoredRollout) -> None:
        if scored.rollout.metadata.get(_SETUP) != self._setup:
            raise ConfigError(
                f"Run {self._client.run!r} has rollouts of another agent, model, sampling or "
                "limits, which cannot be counted with these. Leave out --run, or name a new one."
            )

    async def _play_all(self, tasks: Tasks, figures: Figures, progress: tqdm) -> None:
        main = asyncio.current_task()
        assert main is not None
        # A scheduler's SIGTERM ends the plays, and so their commands, as Ctrl-C does.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, main.cancel)
        player = Player(self._client, self._options, self._job)
        missing = _missing(tasks, figures)

        async def work() -> None:
            for task, block in missing:
                await self._play_one(player, task, block, figures)
                progress.set_postfix(reward=figures.totals.rewards.mean, refresh=False)
                progress.update()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(self._options.concurrency, figures.wanted - figures.played)):
                    workers.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            await player.aclose()

    async def _play_one(self, player: Player, task: Task, block: _Block, figures: Figures) -> None:
        played = await player.play(
            task.columns,
            group_id=task.group,
            step=_STEP,
            sampling=self._sampling,
            metadata={_SETUP: self._setup},
        )
        tries = (await player.samples([played])).tries
        for scored in tries:
            figures.add(scored)
        block.left -= 1
        block.replays += len(played.failed_tries)
        block.faults += drop_counts([scored for scored in tries if scored.is_failed_try])
        if self._max_drop_rate < 1:
            self._check(block, figures, tries[-1])

    def _check(self, block: _Block, figures: Figures, latest: ScoredRollout) -> None:
        """Fast failures end first, so the plays that are yet to end count as sound."""
        shown = ""
        if isinstance(latest, FailedRollout):
            shown = f" The latest, in rollout {latest.rollout.rollout_id}:\n\n{latest.traceback}"
        way_on = "give --max-drop-rate 1 to go on regardless."
        tries = block.rollouts + block.replays
        if block.faults.total() > self._max_drop_rate * tries:
            raise UntrainableError(
                f"{block.faults.total()} of {tries} tries at {block.rollouts // figures.n} tasks "
                "ended in a fault of the environment, a server or a gateway, which is over "
                f"{self._max_drop_rate:.0%}. Mend it and run this again, or {way_on}{shown}",
                block.faults,
                tries,
            )
        if not block.left and 0 < figures.played == figures.agent_errors.total():
            raise NoRewardError(
                f"No play has returned a reward: play raised {', '.join(figures.agent_errors)}. "
                f"Fix the agent, or {way_on}{shown}",
                {},
                figures.played,
            )


def _missing(tasks: Tasks, figures: Figures) -> Iterator[tuple[Task, _Block]]:
    """Each task once for each rollout that it lacks. The last block also takes the odd tasks."""
    blocks = [_Block() for _ in range(max(len(tasks) // _BLOCK_TASKS, 1))]
    block_of = [blocks[min(index // _BLOCK_TASKS, len(blocks) - 1)] for index in range(len(tasks))]
    for group, block in zip(tasks.ids, block_of, strict=True):
        block.rollouts += figures.n
        block.left += figures.missing(group)
    for task, block in zip(tasks, block_of, strict=True):
        for _ in range(figures.missing(task.group)):
            yield task, block
