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

_ENTRY_POINT = "rollfit.training.skyrl"


def check(arguments: Sequence[str]) -> tuple[DictConfig, PluginOptions]:
    """Print what becomes of the settings, and raise ConfigError if any would train wrongly.

    Returns SkyRL's settings, with their defaults, and rollfit's options.
    """
    try:
        given = OmegaConf.to_container(OmegaConf.from_dotlist(list(arguments)), resolve=True)
        options, wrong = read_options(given.pop("rollfit", None) or {})
        cfg = OmegaConf.merge(defaults(), given)
        wrong += refusals(cfg, options)
    except (OmegaConfBaseException, YAMLError, AttributeError, TypeError) as error:
        raise ConfigError(f"SkyRL cannot read these arguments: {error}") from None
    if cfg.trainer.get("override_entrypoint") != _ENTRY_POINT:
        remedy = f"SkyRL would play its own environments. Set it to {_ENTRY_POINT}."
        wrong.append(("trainer.override_entrypoint", remedy))
    announce("SkyRL", judge(SETTINGS, changed(given, defaults()), wrong))
    return cfg, options


def defaults() -> dict[str, Any]:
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
