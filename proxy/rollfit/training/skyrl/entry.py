"""The experiment that SkyRL runs on Ray."""

import os
import sys
from contextlib import ExitStack
from typing import Any

import ray
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.utils.utils import initialize_ray
from transformers import AutoConfig

from rollfit.core.errors import ConfigError
from rollfit.training import keys
from rollfit.training.plugin import Player, PluginOptions, connect
from rollfit.training.plugin.experts import stand_in_route
from rollfit.training.skyrl.config import job_of, read_arguments
from rollfit.training.skyrl.generator import RollfitGenerator
from rollfit.training.skyrl.trainers import AsyncTrainer, SyncTrainer


class Experiment(BasePPOExp):  # type: ignore[misc]
    def __init__(self, cfg: SkyRLTrainConfig, options: PluginOptions) -> None:
        super().__init__(cfg)
        self._options = options
        self._on_exit = ExitStack()

    def run(self) -> None:
        with self._on_exit:
            super().run()

    def get_generator(
        self, cfg: SkyRLTrainConfig, tokenizer: Any, inference_engine_client: Any
    ) -> RollfitGenerator:
        self._job = job_of(cfg, inference_engine_client.server_urls, tokenizer.pad_token_id)
        self._client = self._on_exit.enter_context(connect(self._options, self._job, on_ray=True))
        stand_in = None
        if self._job.replays_routes:
            path = cfg.trainer.policy.model.path
            stand_in = stand_in_route(AutoConfig.from_pretrained(path, trust_remote_code=True))
        player = Player(self._client, self._options, self._job)
        return RollfitGenerator(player, cfg.generator, stand_in)

    def get_trainer(self, **skyrls: Any) -> SyncTrainer:
        if self.cfg.trainer.fully_async.enabled:
            return AsyncTrainer(self._client, self._options, self._job, **skyrls)
        return SyncTrainer(self._client, self._options, self._job, **skyrls)


def start() -> None:
    try:
        cfg, options = read_arguments(sys.argv[1:])
    except ConfigError as error:
        sys.exit(str(error))
    initialize_ray(cfg)
    # A cluster's workers lack this shell's variables. Ray would log keys in a runtime environment.
    variables = {name: value for name, value in os.environ.items() if name.startswith("ROLLFIT_")}
    ray.get(ray.remote(num_cpus=1)(_train).remote(cfg, options, variables | keys.exported()))


def _train(cfg: SkyRLTrainConfig, options: PluginOptions, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    keys.hide_from_tools()
    Experiment(cfg, options).run()
