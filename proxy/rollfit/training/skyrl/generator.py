"""SkyRL's generator, which plays each trajectory as a rollout."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from skyrl.train.config import GeneratorConfig
from skyrl.train.generators.base import (
    GeneratorInput,
    GeneratorInterface,
    GeneratorOutput,
    TrajectoryID,
)

from rollfit.core.record import RolloutMode
from rollfit.training.plugin import Played, Player
from rollfit.training.plugin.task_images import with_images_in_prompt
from rollfit.training.samples import Samples, ScoredRollout
from rollfit.training.samples.checks import UntrainableError
from rollfit.training.samples.scoring import drop_counts
from rollfit.training.skyrl import rows
from rollfit.training.skyrl.refusals import pin_of


class _Seat(NamedTuple):
    """One rollout of a group."""

    name: TrajectoryID
    played: Played
    scored: ScoredRollout


class RollfitGenerator(GeneratorInterface):  # type: ignore[misc]
    """It keeps what it has played until the trainer takes it for a step's metrics.

    SkyRL would add up the metrics of several calls by their names, which is wrong for a rate.
    """

    def __init__(
        self, player: Player, config: GeneratorConfig, stand_in_route: NDArray[np.uint8] | None
    ) -> None:
        """`stand_in_route` is None unless SkyRL replays routed experts."""
        self._player = player
        self._stand_in_route = stand_in_route
        self._pins = {
            "train": pin_of(vars(config.sampling_params)),
            "val": pin_of(vars(config.eval_sampling_params)),
        }
        self._untaken: dict[str, list[_Seat]] = {}  # by SkyRL's uid, which an epoch uses once
        self._passed_over: list[ScoredRollout] = []  # for the ledger of the next step
        self._evaluated: list[ScoredRollout] = []

    async def generate(self, input_batch: GeneratorInput) -> GeneratorOutput:
        if input_batch["batch_metadata"].training_phase == "eval":
            rewarded = await self._evaluate(input_batch)
            options = self._player.batch_options
            return await asyncio.to_thread(rows.generator_output, rewarded, options)
        played = await self._play(input_batch, "train")
        uids = await self._read(input_batch["trajectory_ids"], played)
        return await asyncio.to_thread(self.output_of, uids)

    async def judged_again(self, uid: str, weight_version: int) -> GeneratorOutput:
        """Score a group again when its step comes, against the weights that train on it."""
        names, played, _ = zip(*self._untaken.pop(uid), strict=True)
        await self._read(names, played, weight_version)
        return await asyncio.to_thread(self.output_of, [uid])

    @property
    def untaken(self) -> list[str]:
        """The uids of the groups that wait for a step, oldest first."""
        return list(self._untaken)

    def samples_of(self, uids: Iterable[str]) -> Samples:
        """These groups, with those that were passed over since the last step."""
        rollouts = [seat.scored for uid in uids for seat in self._untaken[uid]]
        return Samples(rollouts + self._passed_over, self._player.batch_options)

    def rollouts_of(self, uids: Iterable[str]) -> list[rows.RewardedRollout]:
        """Those that SkyRL gets of these groups, in the order of its rows."""
        groups = ([(seat.name, seat.scored) for seat in self._untaken[uid]] for uid in uids)
        return [each for group in groups for each in rows.for_training(group)]

    def output_of(self, uids: Iterable[str]) -> GeneratorOutput:
        options = self._player.batch_options
        return rows.generator_output(self.rollouts_of(uids), options, self._stand_in_route)

    def pass_over(self, uids: Iterable[str], reason: str) -> None:
        """Train none of these groups, and count their tokens under `reason`."""
        for uid in uids:
            self._passed_over += [
                seat.scored.without_rows(reason) for seat in self._untaken.pop(uid)
            ]

    def take_step(self, uids: Iterable[str], weight_version: int) -> Samples:
        """Hand over what `samples_of` gives, and forget it."""
        rollouts = [seat.scored for uid in uids for seat in self._untaken.pop(uid)]
        rollouts += self._passed_over
        self._passed_over = []
        return Samples(rollouts, replace(self._player.batch_options, weight_version=weight_version))

    def take_evaluation(self) -> list[ScoredRollout]:
        rollouts, self._evaluated = self._evaluated, []
        return rollouts

    async def aclose(self) -> None:
        await self._player.aclose()

    async def _read(
        self,
        names: Sequence[TrajectoryID],
        played: Sequence[Played],
        weight_version: int | None = None,
    ) -> list[str]:
        """Keep the groups of these rollouts, and return their uids."""
        samples = await self._player.samples(played, weight_version=weight_version)
        groups: dict[str, list[_Seat]] = {}
        for seat in map(_Seat, names, played, samples.rollouts):
            groups.setdefault(seat.name.instance_id, []).append(seat)
        self._untaken |= groups
        return list(groups)

    async def _evaluate(self, batch: GeneratorInput) -> list[rows.RewardedRollout]:
        rollouts = await self._player.validated(await self._play(batch, "val"))
        self._evaluated += rollouts
        rewarded = rows.rewarded(list(zip(batch["trajectory_ids"], rollouts, strict=True)))
        if not rewarded:
            problem = f"None of a batch's {len(rollouts)} evaluation rollouts has a reward."
            raise UntrainableError(problem, drop_counts(rollouts), len(rollouts))
        return rewarded

    async def _play(self, batch: GeneratorInput, mode: RolloutMode) -> list[Played]:
        names = batch["trajectory_ids"]
        columns = zip(batch["prompts"], batch["env_classes"], batch["env_extras"], strict=True)
        tasks: dict[str, dict[str, Any]] = {}  # by SkyRL's uid
        for name, (prompt, env_class, extras) in zip(names, columns, strict=True):
            if name.instance_id not in tasks:
                task = {**extras, "prompt": prompt, "env_class": env_class}
                tasks[name.instance_id] = await asyncio.to_thread(with_images_in_prompt, task)
        async with asyncio.TaskGroup() as plays:
            playing = [
                plays.create_task(
                    self._player.play(
                        tasks[name.instance_id],
                        group_id=name.instance_id,
                        step=batch["batch_metadata"].global_step,
                        mode=mode,
                        sampling=self._pins[mode],
                    )
                )
                for name in names
            ]
        return [each.result() for each in playing]
