"""What the plug-in reads from verl's configuration."""

import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rollfit.core.record import RolloutMode
from rollfit.training import keys
from rollfit.training.plugin import Job, PluginOptions, rendering_as_vllm
from rollfit.training.plugin.findings import (
    Refusal,
    announce,
    changed,
    flattened,
    judge,
    read_options,
)
from rollfit.training.verl.refusals import refusals, uses_logprobs
from rollfit.training.verl.settings import SETTINGS
from rollfit.training.verl.translations import translate


def checked_options(
    config: DictConfig, also: Sequence[str] = (), *, quietly: bool = False
) -> PluginOptions:
    """The section `rollfit`, after printing what becomes of verl's settings.

    Some are translated in `config` itself. Raises ConfigError if any would train wrongly. Those in
    `also` count as changed.
    """
    settings = [*_changed_settings(config), *also]
    translate(config)
    options, mistakes = read_options(_plain(config, "rollfit"))
    wrong = [*mistakes, *_logged_keys(config, options), *refusals(config, options)]
    announce("verl", judge(SETTINGS, [] if quietly else settings, wrong))
    trusts_code = config.actor_rollout_ref.model.trust_remote_code
    return rendering_as_vllm(options, {"trust_remote_code": trusts_code, **_engine(config)})


def config_folder() -> Path:
    """Where verl's own configuration is. Importing verl would take many seconds."""
    spec = importlib.util.find_spec("verl")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "trainer" / "config"


def job_of(config: DictConfig, model: str, upstreams: Sequence[str]) -> Job:
    """As in verl's own loops, a conversation may grow to the two lengths together.

    Rows are not padded, so a later one may start with a prompt of that length.
    """
    rollout = config.actor_rollout_ref.rollout
    window = rollout.prompt_length + rollout.response_length
    return Job(
        run=f"{config.trainer.project_name}/{config.trainer.experiment_name}",
        model=model,
        upstreams=tuple(upstreams),
        tokenizer=_engine(config).get("tokenizer"),
        window=window,
        max_response_tokens=rollout.response_length,
        prompt_width=window,
        response_width=rollout.response_length,
        normalize_std=config.algorithm.norm_adv_by_std_in_grpo,
        uses_logprobs=uses_logprobs(config),
        replays_routes=rollout.enable_rollout_routing_replay,
    )


def sampling_of(config: DictConfig, mode: RolloutMode) -> dict[str, Any]:
    section = _section(config, mode)
    return {name: section[name] for name in ("temperature", "top_p", "top_k")}


def group_size(config: DictConfig, mode: RolloutMode) -> int:
    return int(_section(config, mode).n)


def _changed_settings(config: DictConfig) -> list[str]:
    """Many of verl's defaults refer to another setting, and are resolved against the job's."""
    defaults = OmegaConf.load(config_folder() / "_generated_ppo_trainer.yaml")
    given = _plain(config, "")
    references = {
        name: default
        for name, default in flattened(OmegaConf.to_container(defaults)).items()
        if str(default).startswith("${") and OmegaConf.select(config, name) is not None
    }
    following = OmegaConf.create(given)
    for name, reference in references.items():
        OmegaConf.update(following, name, reference, merge=False)
    for name in references:
        OmegaConf.update(defaults, name, OmegaConf.select(following, name), merge=False)
    return changed(given, _plain(defaults, ""))


def _logged_keys(config: DictConfig, options: PluginOptions) -> Iterator[Refusal]:
    """verl prints its whole configuration, and sends it to its loggers."""
    for variable in keys.VARIABLES:
        flag = variable.removeprefix("ROLLFIT_").lower()
        for_ray = f"ray_kwargs.ray_init.runtime_env.env_vars.{variable}"
        places = {
            f"rollfit.serve.{flag}": options.serve.get(flag),
            for_ray: OmegaConf.select(config, for_ray),
        }
        for place, key in places.items():
            if key is not None:
                yield (
                    place,
                    "verl logs its configuration, so this would give the key away. Leave it "
                    f"out, and export {variable} where Ray starts. Choose a new key, since verl "
                    "may have printed this one.",
                )


def _section(config: DictConfig, mode: RolloutMode) -> DictConfig:
    rollout = config.actor_rollout_ref.rollout
    if mode == "val":
        return rollout.val_kwargs
    return rollout


def _engine(config: DictConfig) -> dict[str, Any]:
    """The servers' own arguments. vLLM and SGLang have the same names for a template's."""
    name = config.actor_rollout_ref.rollout.name
    return _plain(config, f"actor_rollout_ref.rollout.engine_kwargs.{name}")


def _plain(config: DictConfig, key: str) -> dict[str, Any]:
    section = OmegaConf.select(config, key) or OmegaConf.create()
    return dict(OmegaConf.to_container(section, resolve=True))
