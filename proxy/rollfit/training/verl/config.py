"""What the plug-in reads from verl's configuration."""

from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rollfit.core.errors import ConfigError
from rollfit.core.record import RolloutMode
from rollfit.training import keys
from rollfit.training.plugin import Job, PluginOptions, rendering_as_vllm
from rollfit.training.verl.refusals import check_config, uses_logprobs


def checked_options(config: DictConfig) -> PluginOptions:
    """The section `rollfit`. Raises ConfigError if it, or the rest, would train wrongly."""
    options = PluginOptions.load(_plain(config, "rollfit"))
    _refuse_keys(config, options)
    check_config(config, options)
    trusts_code = config.actor_rollout_ref.model.trust_remote_code
    return rendering_as_vllm(options, {"trust_remote_code": trusts_code, **_engine(config)})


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
    )


def sampling_of(config: DictConfig, mode: RolloutMode) -> dict[str, Any]:
    section = _section(config, mode)
    return {name: section[name] for name in ("temperature", "top_p", "top_k")}


def group_size(config: DictConfig, mode: RolloutMode) -> int:
    return int(_section(config, mode).n)


def _refuse_keys(config: DictConfig, options: PluginOptions) -> None:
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
                raise ConfigError(
                    f"verl logs its configuration, so {place} would give the key away. Leave it "
                    f"out, and export {variable} where Ray starts. Choose a new key, since verl "
                    "may have printed this one."
                )


def _section(config: DictConfig, mode: RolloutMode) -> DictConfig:
    rollout = config.actor_rollout_ref.rollout
    if mode == "val":
        return rollout.val_kwargs
    return rollout


def _engine(config: DictConfig) -> dict[str, Any]:
    return _plain(config, "actor_rollout_ref.rollout.engine_kwargs.vllm")


def _plain(config: DictConfig, key: str) -> dict[str, Any]:
    section = OmegaConf.select(config, key) or OmegaConf.create()
    return dict(OmegaConf.to_container(section, resolve=True))
