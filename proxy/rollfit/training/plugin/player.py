"""Open, play and finish rollouts, and read them as samples."""

import asyncio
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from rollfit.core.packed import PackedRollout
from rollfit.core.record import RolloutMode
from rollfit.training.client import AsyncClient, Client
from rollfit.training.client.connection import Connection
from rollfit.training.client.opened import OpenedRollout
from rollfit.training.client.reading import stream_by_id
from rollfit.training.errors import GatewayError, log
from rollfit.training.options import BatchOptions
from rollfit.training.plugin.options import Job, PluginOptions
from rollfit.training.plugin.plays import PlayOutcome, give_up, load_play, outcome_of, start_play
from rollfit.training.plugin.tasks import task_id
from rollfit.training.samples import Samples, ScoredRollout
from rollfit.training.samples.sample import score_training, score_validation

AGENT_ERROR = "agent_error"  # in a rollout's metadata

_LEAST_WAIT_SECONDS = 0.5  # between questions to a gateway that is still paused
_HANG_UP_SECONDS = 1  # for a cancelled play to close its call before its rollout is finished
_CLEAN_UP_SECONDS = 5  # for plays that are still running when the player closes

_Scorer = Callable[[Iterable[PackedRollout], BatchOptions], list[ScoredRollout]]


class Played(NamedTuple):
    """How one play ended."""

    rollout_id: str
    # The agent's, else `failure_reward`. The trainer gets the ScoredRollout's, which may differ.
    reward: float | None
    error: str | None  # the class of what the agent raised. Its text may hold a key.
    traceback: str | None = None  # with that text, so it must reach no record


@dataclass(frozen=True, eq=False, kw_only=True)
class FailedRollout(ScoredRollout):
    """A rollout whose play raised. It takes the traceback to the process that checks the step."""

    traceback: str = field(repr=False)


class Player:
    """Plays rollouts. Each process that plays has one, which stays on one event loop."""

    def __init__(self, client: Client, options: PluginOptions, job: Job) -> None:
        self.client = AsyncClient(client.urls, run=client.run, admin_key=client.admin_key)
        self.batch_options = options.batch_options(job)
        self._reading = Connection(client.admin_key, timeout=60, retry_seconds=120)
        self._options = options
        self._model = job.model
        self._play = load_play(options.play)
        self._slots = asyncio.Semaphore(options.concurrency)
        self._given_up: set[asyncio.Task[PlayOutcome]] = set()  # and still running
        self._logged_errors: set[type[BaseException]] = set()

    async def play(
        self,
        task: Any,
        *,
        group_id: str | None,
        step: int | None,
        mode: RolloutMode = "train",
        sampling: Mapping[str, Any] | None = None,
    ) -> Played:
        """Nothing that the agent raises gets out. A gateway that is lost raises GatewayError."""
        opened = self.client.rollout(
            group_id=group_id,
            step=step,
            task_id=task_id(task),
            mode=mode,
            model=self._model,
            sampling=sampling,
        )
        async with self._slots, opened as rollout:
            outcome = await self._outcome(rollout, task)
            if isinstance(outcome, BaseException):
                return self._failed(rollout, outcome)
            rollout.reward = outcome
        return Played(rollout.id, rollout.reward, None)

    async def samples(
        self, played: Sequence[Played], *, weight_version: int | None = None
    ) -> Samples:
        """The samples of these training rollouts, in their order, with none of a batch's checks.

        Give whole groups, and then a whole step to `check_step`. `weight_version` is the trainer's.
        """
        options = replace(self.batch_options, weight_version=weight_version)
        rollouts = await asyncio.to_thread(self._read, played, score_training, options)
        for index, each in enumerate(played):
            if each.traceback is not None:
                rollouts[index] = FailedRollout(**vars(rollouts[index]), traceback=each.traceback)
        return Samples(rollouts, options)

    async def validated(self, played: Sequence[Played]) -> list[ScoredRollout]:
        """Validation rollouts in their order, with rows to show. A server fault has no reward."""
        return await asyncio.to_thread(self._read, played, score_validation, self.batch_options)

    async def aclose(self) -> None:
        if self._given_up:
            await asyncio.wait(self._given_up, timeout=_CLEAN_UP_SECONDS)
        await self.client.aclose()
        self._reading.close()

    async def _outcome(self, rollout: OpenedRollout, task: Any) -> PlayOutcome:
        running = start_play(self._play, rollout.base_url, task)
        try:
            if await self._ends_in_time(running, rollout.id):
                return outcome_of(running)
            return TimeoutError(f"play outlasted the option timeout, {self._options.timeout} s.")
        finally:
            if not running.done():
                give_up(running)
                self._given_up.add(running)
                running.add_done_callback(self._given_up.discard)
                await asyncio.wait([running], timeout=_HANG_UP_SECONDS)

    async def _ends_in_time(self, running: asyncio.Task[PlayOutcome], rollout_id: str) -> bool:
        """Wait for the play, and say whether it ended within the option `timeout`.

        Time during which its gateway was paused or restarting does not count. The gateway is asked
        for that only once the time seems to be up.
        """
        began = time.monotonic()
        timeout = self._options.timeout
        await asyncio.wait([running], timeout=timeout)
        while not running.done():
            assert timeout is not None
            elapsed = time.monotonic() - began
            left = timeout + await self.client.paused_seconds(rollout_id) - elapsed
            if left <= 0:
                break
            await asyncio.wait([running], timeout=max(left, _LEAST_WAIT_SECONDS))
        return running.done()

    def _failed(self, rollout: OpenedRollout, error: BaseException) -> Played:
        name = rollout.metadata[AGENT_ERROR] = type(error).__name__
        if type(error) not in self._logged_errors:
            self._logged_errors.add(type(error))
            log.warning(
                "play failed in rollout %s. Unless a server or a gateway was at fault, its reward "
                "is failure_reward (%s). Later failures with %s show only in rollfit/agent_errors.",
                rollout.id,
                self._options.failure_reward,
                name,
                exc_info=error,
            )
        text = "".join(traceback.format_exception(error))
        return Played(rollout.id, self._options.failure_reward, name, text)

    def _read(
        self, played: Sequence[Played], score: _Scorer, options: BatchOptions
    ) -> list[ScoredRollout]:
        rollout_ids = [each.rollout_id for each in played]
        by_gateway: dict[str, list[str]] = {}
        for rollout_id in rollout_ids:
            by_gateway.setdefault(self.client.gateway(rollout_id), []).append(rollout_id)
        rollouts = chain.from_iterable(
            stream_by_id(self._reading, url, self.client.run, its_ids)
            for url, its_ids in by_gateway.items()
        )
        scored_rollouts = score(rollouts, options)
        by_id = {scored.rollout.rollout_id: scored for scored in scored_rollouts}
        if missing := [name for name in rollout_ids if name not in by_id]:
            raise GatewayError(
                f"{len(missing)} of {len(rollout_ids)} rollouts, such as {missing[0]}, are no "
                "finished training rollouts of their gateways. Keep each gateway's store across "
                "restarts, give it room for a step, and give each job its own run."
            )
        return [by_id[name] for name in rollout_ids]
