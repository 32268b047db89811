"""The one line that switches the plug-in on, and what it sets in verl's configuration."""

import sys
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

HOOKS = {
    "actor_rollout_ref.rollout.agent.agent_loop_manager_class": "rollfit.training.verl.Manager",
    "trainer.v1.sampler.custom_sampler.path": "pkg://rollfit.training.verl",
    "trainer.v1.sampler.custom_sampler.name": "Sampler",
}


class Plugin(Callback):  # type: ignore[misc]
    """For `hydra.callbacks.rollfit._target_`. Hydra calls it before verl reads its configuration.

    It exits where it refuses, since Hydra would turn an exception into a warning and go on.
    """

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        switch_on(config)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        lines = " ".join(f"++{key}={value}" for key, value in HOOKS.items())
        sys.exit(f"Hydra lets no callback set up the jobs of a multirun. In its place, set {lines}")


def switch_on(config: DictConfig) -> None:
    for key, value in HOOKS.items():
        theirs = OmegaConf.select(config, key)
        if theirs not in (None, value):
            sys.exit(f"rollfit needs {key} for itself, and it is set to {theirs}. Leave it out.")
        OmegaConf.update(config, key, value, force_add=True)
