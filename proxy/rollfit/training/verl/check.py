"""`rollfit check verl`: main_ppo's arguments as its configuration, without importing verl."""

import argparse
from collections.abc import Sequence

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from rollfit.core.errors import ConfigError
from rollfit.training.verl.config import checked_options, config_folder
from rollfit.training.verl.switch import PLUGIN, switch_on

# Their defaults are the usual names of these columns, so a recipe shows only by naming one that
# its data has video or audio. A job that starts looks at the data itself.
_MEDIA_COLUMNS = ("data.video_key", "data.audio_key")


def check(arguments: Sequence[str]) -> None:
    """Say what the start of a job with these arguments would, and raise where it would."""
    given = _parser().parse_intermixed_args(arguments)
    try:
        config = composed(arguments)
        overrides = OverridesParser.create().parse_overrides(given.overrides)
    except (HydraException, OmegaConfBaseException, OSError) as error:
        raise ConfigError(f"verl cannot read these arguments: {error}") from None
    named = [override.key_or_group for override in overrides]
    checked_options(config, also=[name for name in named if name in _MEDIA_COLUMNS])


def _parser() -> argparse.ArgumentParser:
    """The flags by which Hydra finds a configuration."""
    parser = argparse.ArgumentParser("rollfit check verl", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config-path", "-cp", default="config")
    parser.add_argument("--config-name", "-cn", default="ppo_trainer")
    return parser


def composed(arguments: Sequence[str]) -> DictConfig:
    """The configuration that main_ppo gets."""
    given = _parser().parse_intermixed_args(arguments)
    folder = config_folder().parent / given.config_path  # relative to main_ppo.py, as in Hydra
    with hydra.initialize_config_dir(str(folder), version_base=None):
        config = hydra.compose(given.config_name, given.overrides, return_hydra_config=True)
    with open_dict(config):
        callbacks = config.pop("hydra").callbacks
    if any(callback.get("_target_") == PLUGIN for callback in callbacks.values()):
        switch_on(config)
    OmegaConf.resolve(config)
    return config
