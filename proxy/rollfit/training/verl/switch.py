"""The one line that switches the plug-in on, and what it sets in verl's configuration."""

import sys
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from rollfit.core import middleware
from rollfit.core.errors import ConfigError
from rollfit.training.plugin.releases import vllm_takes_the_middleware

PLUGIN = "rollfit.training.verl.Plugin"
LINE = f"+hydra.callbacks.rollfit._target_={PLUGIN}"
HOOKS = {
    "actor_rollout_ref.rollout.agent.agent_loop_manager_class": "rollfit.training.verl.Manager",
    "trainer.v1.sampler.custom_sampler.path": "pkg://rollfit.training.verl",
    "trainer.v1.sampler.custom_sampler.name": "Sampler",
}
_MIDDLEWARE = "actor_rollout_ref.rollout.engine_kwargs.vllm.middleware"


class Plugin(Callback):  # type: ignore[misc]
    """Hydra calls it before verl reads its configuration.

    It exits where it refuses, since Hydra would turn an exception into a warning and go on.
    """

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        try:
            switch_on(config)
        except Exception as error:
            sys.exit(str(error))

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        lines = " ".join(f"++{key}={value}" for key, value in HOOKS.items())
        sys.exit(f"No callback can set up the jobs of a multirun. In place of {LINE}, set {lines}")


def switch_on(config: DictConfig) -> None:
    for key, value in HOOKS.items():
        theirs = OmegaConf.select(config, key)
        if theirs not in (None, value):
            raise ConfigError(f"rollfit needs {key} for itself, and it is {theirs}. Leave it out.")
        OmegaConf.update(config, key, value, force_add=True)


def add_middleware(config: DictConfig) -> None:
    """Have verl start vLLM with rollfit's middleware, and with any of the user's.

    vLLM takes one name after each flag, and verl writes a list after a single flag. So the list
    repeats the flag: ["a.A", "--middleware", "b.B"].
    """
    if not vllm_takes_the_middleware():
        return
    flag, own = "--middleware", middleware.NAME
    given = OmegaConf.select(config, _MIDDLEWARE) or []
    theirs = [given] if isinstance(given, str) else list(given)
    arguments = []
    for name in theirs:
        if name not in (flag, own):
            arguments += [name, flag]
    OmegaConf.update(config, _MIDDLEWARE, [*arguments, own], force_add=True)
