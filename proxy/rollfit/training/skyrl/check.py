"""Judge SkyRL's command line, at the start of a job and for `rollfit check skyrl`.

Making one of SkyRL's configurations imports torch, so the defaults are read off their classes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from skyrl.train.config import SamplingParams, SkyRLTrainConfig
from yaml import YAMLError  # type: ignore[import-untyped]

from rollfit.core.errors import ConfigError
from rollfit.training.plugin import PluginOptions
from rollfit.training.plugin.findings import announce, changed, judge, read_options
from rollfit.training.skyrl.refusals import refusals
from rollfit.training.skyrl.settings import SETTINGS


def check(arguments: Sequence[str]) -> PluginOptions:
    """rollfit's options, after printing what becomes of SkyRL's settings.

    Raises ConfigError if any would train wrongly.
    """
    try:
        given = OmegaConf.to_container(OmegaConf.from_dotlist(list(arguments)), resolve=True)
        own = given.pop("rollfit", None) or {}
        cfg = OmegaConf.merge(_defaults(), given)
        own = OmegaConf.to_container(OmegaConf.merge(_as_options(cfg.generator), own))
    except (OmegaConfBaseException, YAMLError, ValueError) as error:
        raise ConfigError(f"SkyRL cannot read these arguments: {error}") from None
    options, mistakes = read_options(own)
    wrong = [*mistakes, *refusals(cfg, options)]
    announce("SkyRL", judge(SETTINGS, changed(given, _defaults()), wrong))
    return options


def _as_options(generator: DictConfig) -> dict[str, Any]:
    """The options that do what SkyRL's own generator does at its limits."""
    batch: dict[str, Any] = {}
    if generator.apply_overlong_filtering:
        # Where the user asks SkyRL for step-wise rows, it masks only the step that was cut.
        batch["cut_replies" if generator.step_wise_trajectories else "cut_rollouts"] = "mask"
    if generator.zero_reward_on_non_stop:
        batch["cut_rollout_reward"] = 0.0
    if generator.max_turns is None:
        return {"batch": batch}
    return {"batch": batch, "max_calls": generator.max_turns}


def _defaults() -> dict[str, Any]:
    """SkyRL's, but for the three that the plug-in leaves unset unless the user names them."""
    found = _defaults_of(SkyRLTrainConfig)
    generator = found["generator"]
    generator["max_turns"] = generator["step_wise_trajectories"] = None
    generator["eval_sampling_params"] = _defaults_of(SamplingParams)
    generator["eval_sampling_params"] |= {"temperature": 0.0, "max_generate_length": None}
    return found


def _defaults_of(section: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            found[field.name] = _defaults_of(field.type)
        elif field.default_factory is not dataclasses.MISSING:
            found[field.name] = field.default_factory()
        else:
            found[field.name] = field.default
    return found
