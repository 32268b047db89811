"""Open, play and finish rollouts, and read them as samples."""

import asyncio
import copy
import random
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from rollfit.core.errors import ConfigError
from rollfit.core.packed import PackedRollout
from rollfit.core.record import Rollout, RolloutMode
from rollfit.training.client import AsyncClient, Client
from rollfit.training.client.connection import BadRequestError, Connection
from rollfit.training.client.opened import OpenedRollout, OpenKeywords
from rollfit.training.client.reading import stream_by_id
from rollfit.training.errors import (
    EnvironmentFault,
    GatewayError,
    TurnRewardsError,
    is_environment_fault,
    log,
)
from rollfit.training.options import BatchOptions
from rollfit.training.plugin.options import Job, PluginOptions
from rollfit.training.plugin.plays import (
    Grading,
    PlayOutcome,
    give_up,
    load_play,
    outcome_of,
    start_play,
)
from rollfit.training.plugin.sandboxes import public_root
from rollfit.training.plugin.tasks import task_id
from rollfit.training.samples import Samples, ScoredRollout
from rollfit.training.samples.responses import Response, response_of
from rollfit.training.samples.sample import score_training, score_validation

# In a rollout's metadata, each names the class of what its play raised.
AGENT_ERROR = "agent_error"
ENVIRONMENT_ERROR = "environment_error"

_NEVER_CALLED = (
    "play ran a command, and the policy got no call. Check that its sandbox and its harness start, "
    "and that the harness uses base_url and can reach it."
)

_LEAST_WAIT_SECONDS = 0.5  # between questions to a gateway that is still paused
_HANG_UP_SECONDS = 1  # for a cancelled play to close its call before its rollout is finished
_CLEAN_UP_SECONDS = 5  # for plays that are still running when the player closes
_REPLAY_SECONDS = 1.0  # before the first replay, at most; it doubles with each further one
_SERVER_SECONDS = 60  # for which a replay waits for a server that is down
_JITTER = random.SystemRandom()  # which leaves the trainer's seeded numbers alone

_Scorer = Callable[[Iterable[PackedRollout], BatchOptions], list[ScoredRollout]]
# A trainer's own reward code. It is given a task, and returns a mapping as a play would.
Grader = Callable[[OpenedRollout, Any, Response], Awaitable[Mapping[str, Any]]]


class Played(NamedTuple):
    """How one play ended."""

    rollout_id: str
    # The agent's, else `failure_reward`. The trainer gets the ScoredRollout's, which may differ.
    reward: float | None
    error: str | None  # the class of what the agent raised. Its text may hold a key.
    traceback: str | None = None  # with that text, so it must reach no record
    is_environment_fault: bool = False
    failed_tries: tuple["Played", ...] = ()  # the earlier ones, which this play has replaced


@dataclass(frozen=True, eq=False, kw_only=True)
class FailedRollout(ScoredRollout):
    """A rollout whose play raised. It takes the traceback to the process that checks the step."""

    traceback: str = field(repr=False)


class Player:
    """Plays rollouts. Each process that plays has one, which stays on one event loop."""

    def __init__(
        self, client: Client, options: PluginOptions, job: Job, grader: Grader | None = None
    ) -> None:
        """`grader` scores the plays that return no reward. Without one, those have failed."""
        self.client = AsyncClient(client.urls, run=client.run, admin_key=client.admin_key)
        self.batch_options = options.batch_options(job)
        self._reading = Connection(client.admin_key, timeout=60, retry_seconds=120)
        self._options = options
        self.model = job.model
        self._play = load_play(options.play)
        self._grader = grader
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
        metadata: Mapping[str, Any] | None = None,
    ) -> Played:
        """Play a task, and again after each fault that was not the policy's, up to `retries` times.

        Nothing that the agent raises gets out. A gateway that is lost raises GatewayError.
        """
        opening = OpenKeywords(
            group_id=group_id,
            step=step,
            task_id=task_id(task),
            mode=mode,
            model=self.model,
            sampling=sampling,
            max_calls=self._options.max_calls,
            max_sampled_tokens=self._options.max_sampled_tokens,
            metadata=metadata,
        )
        failed_tries: list[Played] = []
        async with self._slots:
            played = await self._try(task, opening)
            while len(failed_tries) < self._options.retries and await self._has_failed(played):
                await self._wait_to_replay(len(failed_tries))
                failed_tries.append(played)
                played = await self._try(task, opening)
        return played._replace(failed_tries=tuple(failed_tries))

    async def samples(
        self, played: Sequence[Played], *, weight_version: int | None = None
    ) -> Samples:
        """The samples of these training rollouts, in their order, with none of a batch's checks.

        Give whole groups, and then a whole step to `check_step`. `weight_version` is the trainer's.
        """
        options = replace(self.batch_options, weight_version=weight_version)
        rollouts = await asyncio.to_thread(self._read, played, score_training, options)
        return Samples(rollouts, options)

    async def validated(self, played: Sequence[Played]) -> list[ScoredRollout]:
        """Validation rollouts in their order, with rows to show. A server fault has no reward."""
        return await asyncio.to_thread(self._read, played, score_validation, self.batch_options)

    async def aclose(self) -> None:
        if self._given_up:
            await asyncio.wait(self._given_up, timeout=_CLEAN_UP_SECONDS)
        await self.client.aclose()
        self._reading.close()

    async def _try(self, task: Any, opening: OpenKeywords) -> Played:
        played = None
        try:
            with suppress(EnvironmentFault):
                async with self.client.rollout(**opening) as rollout:
                    played = await self._play_in(rollout, task, opening["mode"])
                    if played.is_environment_fault:
                        raise EnvironmentFault  # which finishes the rollout as one
        except (ConfigError, BadRequestError) as refusal:
            if played is None or isinstance(refusal, TurnRewardsError):
                raise
            # The rollout has its reward, and lacks only what would have been shown beside it.
            self._log_once(refusal, "A rollout's scores or metadata were left out.")
        assert played is not None
        return played

    async def _play_in(self, rollout: OpenedRollout, task: Any, mode: RolloutMode | None) -> Played:
        if public_url := self._options.public_url:
            gateway = self.client.gateway(rollout.id)
            rollout.base_url = rollout.base_url.replace(
                gateway, public_root(public_url, gateway), 1
            )
        grade = self._grader and partial(self._grade, self._grader, task, mode or "train")
        outcome = await self._outcome(rollout, task, grade)
        if isinstance(outcome, BaseException):
            is_policys = not is_environment_fault(outcome) and await self._has_called(rollout)
            return self._blame(rollout, outcome, is_policys=is_policys)
        # A harness that cannot start only exits, and its play then grades work that nobody did.
        if rollout._commands.has_run and not await self._has_called(rollout):
            return self._blame(rollout, EnvironmentFault(_NEVER_CALLED), is_policys=False)
        rollout.reward, rollout.scores = outcome
        return Played(rollout.id, outcome.reward, None)

    async def _outcome(
        self, rollout: OpenedRollout, task: Any, grade: Grading | None
    ) -> PlayOutcome:
        # The play has a copy, since one that is given up could still set the reward.
        own = copy.copy(rollout)
        running = start_play(self._play, own, task, grade)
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
            rollout.scores = copy.copy(own.scores)
            rollout.turn_rewards = copy.copy(own.turn_rewards)
            rollout.metadata = copy.copy(own.metadata)

    async def _grade(
        self, grader: Grader, task: Any, mode: RolloutMode, rollout: OpenedRollout
    ) -> Mapping[str, Any]:
        """This is the last part of its play: it counts in `timeout`, and fails as a play does."""
        try:
            calls = await self.client.calls(rollout.id)
        except GatewayError as error:
            raise EnvironmentFault("The rollout's calls could not be read.") from error
        so_far = Rollout(rollout_id=rollout.id, calls=calls, mode=mode, model=self.model)
        response = await asyncio.to_thread(response_of, so_far, self.batch_options)
        return await grader(rollout, task, response)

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
            progress = await self.client.progress(rollout_id)
            left = timeout + progress.paused_seconds - elapsed
            if left <= 0:
                break
            await asyncio.wait([running], timeout=max(left, _LEAST_WAIT_SECONDS))
        return running.done()

    async def _has_called(self, rollout: OpenedRollout) -> bool:
        """Until its first call, the policy has had no part in what a play does."""
        return (await self.client.progress(rollout.id)).has_called

    def _blame(self, rollout: OpenedRollout, error: BaseException, *, is_policys: bool) -> Played:
        name = type(error).__name__
        text = "".join(traceback.format_exception(error))
        if not is_policys:
            rollout.metadata[ENVIRONMENT_ERROR] = name
            self._log_once(
                error,
                f"The environment failed in rollout {rollout.id}, which leaves its group. Later "
                f"failures with {name} show only in rollfit/environment_faults.",
            )
            return Played(rollout.id, None, name, text, is_environment_fault=True)
        rollout.metadata[AGENT_ERROR] = name
        self._log_once(
            error,
            f"play failed in rollout {rollout.id}. Unless a server or a gateway was at fault, its "
            f"reward is failure_reward ({self._options.failure_reward}). Later failures with "
            f"{name} show only in rollfit/agent_errors.",
        )
        return Played(rollout.id, self._options.failure_reward, name, text)

    def _log_once(self, error: BaseException, message: str) -> None:
        if type(error) not in self._logged_errors:
            self._logged_errors.add(type(error))
            log.warning("%s", message, exc_info=error)

    async def _has_failed(self, played: Played) -> bool:
        """Whether a finished try is in no group, through no fault of the policy's."""
        if played.is_environment_fault:
            return True
        if not (await self.client.progress(played.rollout_id)).has_trouble:
            return False  # which spares reading most rollouts twice
        # This takes a training rollout as well, and gives it the same blame as a batch does.
        (scored,) = await self.validated([played])
        return scored.is_failed_try

    async def _wait_to_replay(self, earlier_replays: int) -> None:
        """A replay at once would meet the same fault. So would one while the servers are down."""
        longest = _REPLAY_SECONDS * 2 ** min(earlier_replays, 6)
        await asyncio.sleep(_JITTER.uniform(longest / 2, longest))
        for _ in range(_SERVER_SECONDS):
            statuses = (await self.client.status()).values()
            if all(any(server["up"] for server in each["upstreams"]) for each in statuses):
                return
            await asyncio.sleep(1)

    def _read(
        self, played: Sequence[Played], score: _Scorer, options: BatchOptions
    ) -> list[ScoredRollout]:
        rollout_ids = [one.rollout_id for each in played for one in (*each.failed_tries, each)]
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
        return [_as_played(each, by_id) for each in played]


def _as_played(played: Played, by_id: Mapping[str, ScoredRollout]) -> ScoredRollout:
    """With what only this process knows: the traceback, and the tries that it replaced."""
    failed_tries = [_as_played(each, by_id) for each in played.failed_tries]
    scored = replace(by_id[played.rollout_id], failed_tries=failed_tries)
    if played.traceback is None:
        return scored
    return FailedRollout(**vars(scored), traceback=played.traceback)
