"""SkyRL's generator, which plays each trajectory as a rollout."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from skyrl.train.config import GeneratorConfig
from skyrl.train.generators.base import (
    GeneratorInput,
    GeneratorInterface,
    GeneratorOutput,
    TrajectoryID,
)

from rollfit.core.record import RolloutMode
from rollfit.training.plugin import Played, Player
from rollfit.training.samples import Samples, ScoredRollout
from rollfit.training.samples.checks import UntrainableError
from rollfit.training.samples.scoring import drop_counts
from rollfit.training.skyrl import rows
from rollfit.training.skyrl.config import pin_of


class _Seat(NamedTuple):
    """One rollout of a group."""

    name: TrajectoryID
    played: Played
    scored: ScoredRollout


class RollfitGenerator(GeneratorInterface):  # type: ignore[misc]
    """It keeps what it has played until the trainer takes it for a step's metrics.

    SkyRL would add up the metrics of several calls by their names, which is wrong for a rate.
    """

    def __init__(self, player: Player, config: GeneratorConfig) -> None:
        self._player = player
        self._pins = {
            "train": pin_of(config.sampling_params),
            "val": pin_of(config.eval_sampling_params),
        }
        self._untaken: dict[str, list[_Seat]] = {}  # by SkyRL's uid, which an epoch uses once
        self._evaluated: list[ScoredRollout] = []

    async def generate(self, input_batch: GeneratorInput) -> GeneratorOutput:
        if input_batch["batch_metadata"].training_phase == "eval":
            rewarded = await self._evaluate(input_batch)
        else:
            rewarded = await self._train(input_batch)
        return await asyncio.to_thread(rows.generator_output, rewarded, self._player.batch_options)

    async def judged_again(self, uid: str, weight_version: int) -> GeneratorOutput:
        """Score a group again when its step comes, against the weights that train on it."""
        names, played, _ = zip(*self._untaken.pop(uid), strict=True)
        rewarded = await self._read(names, played, weight_version)
        return await asyncio.to_thread(rows.generator_output, rewarded, self._player.batch_options)

    def take_step(
        self, uids: Iterable[str], weight_version: int
    ) -> tuple[Samples, dict[str, ScoredRollout]]:
        """Hand over a step's samples, and its rollouts by SkyRL's ids for them."""
        seats = [seat for uid in dict.fromkeys(uids) for seat in self._untaken.pop(uid)]
        rollouts = {seat.name.to_string(): seat.scored for seat in seats}
        options = replace(self._player.batch_options, weight_version=weight_version)
        return Samples(list(rollouts.values()), options), rollouts

    def take_evaluation(self) -> list[ScoredRollout]:
        rollouts, self._evaluated = self._evaluated, []
        return rollouts

    async def aclose(self) -> None:
        await self._player.aclose()

    async def _train(self, batch: GeneratorInput) -> list[rows.RewardedRollout]:
        return await self._read(batch["trajectory_ids"], await self._play(batch, "train"))

    async def _read(
        self,
        names: Sequence[TrajectoryID],
        played: Sequence[Played],
        weight_version: int | None = None,
    ) -> list[rows.RewardedRollout]:
        samples = await self._player.samples(played, weight_version=weight_version)
        groups: dict[str, list[_Seat]] = {}
        for seat in map(_Seat, names, played, samples.rollouts):
            groups.setdefault(seat.name.instance_id, []).append(seat)
        self._untaken |= groups
        rewarded = []
        for seats in groups.values():
            rewarded += rows.for_training([(seat.name, seat.scored) for seat in seats])
        return rewarded

    async def _evaluate(self, batch: GeneratorInput) -> list[rows.RewardedRollout]:
        rollouts = await self._player.validated(await self._play(batch, "val"))
        self._evaluated += rollouts
        rewarded = rows.rewarded(list(zip(batch["trajectory_ids"], rollouts, strict=True)))
        if not rewarded:
            problem = f"None of a batch's {len(rollouts)} evaluation rollouts has a reward."
            raise UntrainableError(problem, drop_counts(rollouts), len(rollouts))
        return rewarded

    async def _play(self, batch: GeneratorInput, mode: RolloutMode) -> list[Played]:
        columns = zip(
            batch["trajectory_ids"],
            batch["prompts"],
            batch["env_classes"],
            batch["env_extras"],
            strict=True,
        )
        async with asyncio.TaskGroup() as plays:
            playing = [
                plays.create_task(
                    self._player.play(
                        {**extras, "prompt": prompt, "env_class": env_class},
                        group_id=name.instance_id,
                        step=batch["batch_metadata"].global_step,
                        mode=mode,
                        sampling=self._pins[mode],
                    )
                )
                for name, prompt, env_class, extras in columns
            ]
        return [each.result() for each in playing]
