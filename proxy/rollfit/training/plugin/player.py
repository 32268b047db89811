"""Open, play and finish rollouts, and read them as samples."""

import asyncio
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import anyio

from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout, RolloutMode
from rollfit.training.client import AsyncClient, Client
from rollfit.training.client.alerts import log
from rollfit.training.client.connection import Connection
from rollfit.training.client.streaming import stream_by_id
from rollfit.training.errors import GatewayError
from rollfit.training.options import BatchOptions, finite
from rollfit.training.plugin.job import Job
from rollfit.training.plugin.options import PluginOptions
from rollfit.training.plugin.plays import call_play, load_play
from rollfit.training.plugin.validation import validation_members
from rollfit.training.samples import Member, Samples
from rollfit.training.samples.sample import members_of

AGENT_ERROR = "agent_error"  # in a rollout's metadata

_ToMembers = Callable[[Iterable[Rollout | PackedRollout], BatchOptions], list[Member]]


class Played(NamedTuple):
    rollout_id: str
    # The agent's, else `failure_reward`. A trainer gets its member's, which may differ.
    reward: float | None
    error: str | None  # the class of what the agent raised. Its text may hold a key.


class Player:
    """One for each process that plays. It stays on one event loop."""

    def __init__(self, client: Client, options: PluginOptions, job: Job) -> None:
        self.client = AsyncClient(client.urls, run=client.run, admin_key=client.admin_key)
        self.batch_options = options.batch_options(job)
        self._reading = Connection(client.admin_key, timeout=60, retry_seconds=120)
        self._options = options
        self._model = job.model
        self._play = load_play(options.play)
        self._slots = asyncio.Semaphore(options.concurrency)
        self._threads = anyio.CapacityLimiter(options.concurrency)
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
            group_id=group_id, step=step, mode=mode, model=self._model, sampling=sampling
        )
        async with self._slots, opened as rollout:
            try:
                rollout.reward = await self._reward(rollout.base_url, task)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if _is_being_cancelled():
                    raise
                self._log(error, rollout.id)
                rollout.metadata[AGENT_ERROR] = type(error).__name__
                return Played(rollout.id, self._options.failure_reward, type(error).__name__)
        return Played(rollout.id, rollout.reward, None)

    async def samples(self, played: Sequence[Played]) -> Samples:
        """Of these training rollouts, in their order, however few can be trained on.

        Give whole groups, and then a whole step to `check_step`.
        """
        members = await asyncio.to_thread(self._read, played, members_of)
        return Samples(members, self.batch_options)

    async def validated(self, played: Sequence[Played]) -> list[Member]:
        """Validation rollouts in their order, with rows to show. A server fault has no reward."""
        return await asyncio.to_thread(self._read, played, validation_members)

    async def aclose(self) -> None:
        await self.client.aclose()
        self._reading.close()

    async def _reward(self, base_url: str, task: Any) -> float:
        own_task = copy.deepcopy(task)  # agents append to its prompt, and a group shares it
        async with asyncio.timeout(self._options.timeout):
            returned = await call_play(self._play, base_url, own_task, self._threads)
        return finite(returned, "What play returns")

    def _log(self, error: BaseException, rollout_id: str) -> None:
        if type(error) in self._logged_errors:
            return
        self._logged_errors.add(type(error))
        log.warning(
            "play failed in rollout %s, whose reward is failure_reward (%s). Later failures with "
            "%s show only in rollfit/agent_errors.",
            rollout_id,
            self._options.failure_reward,
            type(error).__name__,
            exc_info=error,
        )

    def _read(self, played: Sequence[Played], to_members: _ToMembers) -> list[Member]:
        rollout_ids = [each.rollout_id for each in played]
        by_gateway: dict[str, list[str]] = {}
        for rollout_id in rollout_ids:
            by_gateway.setdefault(self.client.gateway(rollout_id), []).append(rollout_id)
        rollouts = chain.from_iterable(
            stream_by_id(self._reading, url, self.client.run, its_ids)
            for url, its_ids in by_gateway.items()
        )
        members = to_members(rollouts, self.batch_options)
        by_id = {member.rollout.rollout_id: member for member in members}
        if missing := [name for name in rollout_ids if name not in by_id]:
            raise GatewayError(
                f"{len(missing)} of {len(rollout_ids)} rollouts, such as {missing[0]}, are no "
                "finished training rollouts of their gateways. Keep each gateway's store across "
                "restarts, give it room for a step, and give each job its own run."
            )
        return [by_id[name] for name in rollout_ids]


def _is_being_cancelled() -> bool:
    """By the trainer. An agent can also let out the cancellation of a task of its own."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
