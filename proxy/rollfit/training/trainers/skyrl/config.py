"""What rollfit takes from SkyRL's configuration."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from omegaconf import OmegaConf
from skyrl.backends.skyrl_train.inference_servers.utils import resolve_policy_model_name
from skyrl.train.config import SamplingParams, SkyRLTrainConfig

from rollfit.core.wire import Json
from rollfit.training.plugin import Job, PluginOptions

_DEFAULTS = (
    "generator.step_wise_trajectories=true",
    # The agent decides on its turns. With one, SkyRL holds every prompt to the dataset's limit.
    f"generator.max_turns={sys.maxsize}",
)
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# vLLM's arguments that change a prompt's ids, with the gateway's names for them.
_RENDERING = {
    "default_chat_template_kwargs": "chat_template_kwargs",
    "chat_template_content_format": "chat_template_content_format",
}


def read_arguments(arguments: Sequence[str]) -> tuple[SkyRLTrainConfig, PluginOptions]:
    """rollfit's options stay out of the configuration, which SkyRL logs: they may hold keys."""
    own = []
    skyrls = list(_DEFAULTS)
    for argument in arguments:
        if argument.startswith(("rollfit.", "rollfit=")):
            own.append(argument)
        elif not argument.startswith("trainer.override_entrypoint="):
            skyrls.append(argument)
    given = OmegaConf.to_container(OmegaConf.from_dotlist(own), resolve=True)
    options = PluginOptions.load(given.get("rollfit") or {})
    cfg = SkyRLTrainConfig.from_cli_overrides(skyrls)
    return cfg, _rendering_as_the_servers(options, cfg)


def job_of(cfg: SkyRLTrainConfig, server_urls: Sequence[str], pad_token_id: int) -> Job:
    prompt_cap = cfg.generator.max_input_length
    response_cap = cfg.generator.sampling_params.max_generate_length
    return Job(
        run=f"{cfg.trainer.project_name}/{cfg.trainer.run_name}",
        model=resolve_policy_model_name(cfg),  # the adapter, where SkyRL serves one
        upstreams=tuple(server_urls),
        tokenizer=cfg.trainer.policy.model.path,
        max_prompt_tokens=prompt_cap,
        max_response_tokens=response_cap,
        # SkyRL pads to the longest row, and a row is as long as its last call.
        prompt_width=prompt_cap,
        response_width=prompt_cap + response_cap,
        pad_token_id=pad_token_id,
    )


def pin_of(params: SamplingParams) -> Json:
    named = {name: getattr(params, name) for name in _SAMPLING}
    return (params.additional_kwargs or {}) | named


def _rendering_as_the_servers(options: PluginOptions, cfg: SkyRLTrainConfig) -> PluginOptions:
    if options.gateways is not None:
        return options
    engine = cfg.generator.inference_engine.engine_init_kwargs
    flags: dict[str, Any] = {
        flag: engine[name] for name, flag in _RENDERING.items() if name in engine
    }
    template = engine.get("chat_template")
    if template and "{" not in template:  # vLLM also takes the template itself
        flags["chat_template"] = str(Path(template).absolute())
    return replace(options, serve=flags | options.serve)
