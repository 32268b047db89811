"""What rollfit takes from SkyRL's configuration."""

import sys
from collections.abc import Sequence

from omegaconf import OmegaConf
from skyrl.backends.skyrl_train.inference_servers.utils import resolve_policy_model_name
from skyrl.backends.skyrl_train.utils.off_policy_correction_utils import (
    off_policy_correction_enabled,
)
from skyrl.backends.skyrl_train.utils.ppo_utils import LOSSES_WITH_OLD_LOGPROBS
from skyrl.train.config import SamplingParams, SkyRLTrainConfig

from rollfit.core.wire import Json
from rollfit.training.plugin import Job, PluginOptions, rendering_as_vllm

_DEFAULTS = (
    "generator.step_wise_trajectories=true",
    # The agent decides on its turns. With one, SkyRL holds every prompt to the dataset's limit.
    f"generator.max_turns={sys.maxsize}",
)
_EVALUATION_CAP = "generator.eval_sampling_params.max_generate_length"
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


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
    if OmegaConf.select(OmegaConf.from_dotlist(skyrls), _EVALUATION_CAP) is None:
        # Once any of evaluation's sampling is set, SkyRL gives it a cap of its own.
        cap = cfg.generator.sampling_params.max_generate_length
        cfg.generator.eval_sampling_params.max_generate_length = cap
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
        uses_logprobs=_uses_logprobs(cfg),
    )


def pin_of(params: SamplingParams) -> Json:
    named = {name: getattr(params, name) for name in _SAMPLING}
    return (params.additional_kwargs or {}) | named


def _uses_logprobs(cfg: SkyRLTrainConfig) -> bool:
    """Whether the server's logprobs enter the loss. A loss of the user's own may use them."""
    algorithm = cfg.trainer.algorithm
    if off_policy_correction_enabled(algorithm.off_policy_correction):
        return True
    if algorithm.policy_loss_type == "cispo":
        return bool(algorithm.cispo.cispo_anchor == "rollout")
    return algorithm.policy_loss_type not in LOSSES_WITH_OLD_LOGPROBS


def _rendering_as_the_servers(options: PluginOptions, cfg: SkyRLTrainConfig) -> PluginOptions:
    engine = cfg.generator.inference_engine.engine_init_kwargs
    return rendering_as_vllm(options, {"trust_remote_code": True, **engine})  # SkyRL's default
