"""SkyRL's generator, which plays each trajectory as a rollout."""

import asyncio
from collections.abc import Iterable

from skyrl.train.config import GeneratorConfig
from skyrl.train.generators.base import (
    GeneratorInput,
    GeneratorInterface,
    GeneratorOutput,
    TrajectoryID,
)

from rollfit.core.record import RolloutMode
from rollfit.training.errors import UntrainableError
from rollfit.training.plugin import Played, Player
from rollfit.training.samples import Member, Samples
from rollfit.training.samples.members import drop_counts
from rollfit.training.trainers.skyrl import rows
from rollfit.training.trainers.skyrl.config import pin_of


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
        self._untaken: dict[str, list[Member]] = {}  # by SkyRL's uid, which an epoch uses once
        self._evaluated: list[Member] = []

    async def generate(self, input_batch: GeneratorInput) -> GeneratorOutput:
        if input_batch["batch_metadata"].training_phase == "eval":
            trajectories = await self._evaluate(input_batch)
        else:
            trajectories = await self._train(input_batch)
        return await asyncio.to_thread(
            rows.generator_output, trajectories, self._player.batch_options
        )

    def take_step(self, uids: Iterable[str]) -> Samples:
        members = [member for uid in dict.fromkeys(uids) for member in self._untaken.pop(uid)]
        return Samples(members, self._player.batch_options)

    def take_evaluation(self) -> list[Member]:
        members, self._evaluated = self._evaluated, []
        return members

    async def aclose(self) -> None:
        await self._player.aclose()

    async def _train(self, batch: GeneratorInput) -> list[rows.Trajectory]:
        samples = await self._player.samples(await self._play(batch, "train"))
        groups: dict[str, list[tuple[TrajectoryID, Member]]] = {}
        for name, member in zip(batch["trajectory_ids"], samples.members, strict=True):
            groups.setdefault(name.instance_id, []).append((name, member))
        trajectories = []
        for uid, group in groups.items():
            self._untaken[uid] = [member for _, member in group]
            trajectories += rows.for_training(group)
        return trajectories

    async def _evaluate(self, batch: GeneratorInput) -> list[rows.Trajectory]:
        members = await self._player.validated(await self._play(batch, "val"))
        self._evaluated += members
        trajectories = rows.rewarded(list(zip(batch["trajectory_ids"], members, strict=True)))
        if not trajectories:
            problem = f"None of a batch's {len(members)} evaluation rollouts has a reward."
            raise UntrainableError(problem, drop_counts(members), len(members))
        return trajectories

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
