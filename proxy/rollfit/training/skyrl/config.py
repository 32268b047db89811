"""SkyRL's configuration, and what rollfit takes from it."""

import sys
from collections.abc import Sequence
from pathlib import Path

from skyrl.backends.skyrl_train.inference_servers.utils import resolve_policy_model_name
from skyrl.backends.skyrl_train.utils.off_policy_correction_utils import (
    off_policy_correction_enabled,
)
from skyrl.backends.skyrl_train.utils.ppo_utils import LOSSES_WITH_OLD_LOGPROBS
from skyrl.train.config import GeneratorConfig, SkyRLTrainConfig
from skyrl.train.utils.utils import validate_cfg

from rollfit.core import middleware
from rollfit.training.plugin import Job, PluginOptions, rendering_as_vllm
from rollfit.training.plugin.releases import vllm_takes_the_middleware
from rollfit.training.skyrl.check import check

_NOT_SKYRLS = ("rollfit.", "rollfit=", "trainer.override_entrypoint=")


def read_arguments(arguments: Sequence[str]) -> tuple[SkyRLTrainConfig, PluginOptions]:
    """rollfit's options stay out of the configuration, which SkyRL logs: they may hold keys."""
    options = check(arguments)
    skyrls = [argument for argument in arguments if not argument.startswith(_NOT_SKYRLS)]
    # It chooses one of SkyRL's own generators, and SkyRL would refuse routing replay beside it.
    skyrls.append("generator.vision_language_generator=false")
    cfg = SkyRLTrainConfig.from_cli_overrides(skyrls)
    generator = cfg.generator
    # Once any of evaluation's sampling is set, SkyRL gives it a cap of its own.
    cap = generator.sampling_params.max_generate_length
    generator.eval_sampling_params.max_generate_length = cap
    generator.max_turns = sys.maxsize  # with one, SkyRL holds every prompt to the dataset's limit
    generator.merge_stepwise_output = False
    if cfg.trainer.policy.megatron_config.moe_enable_routing_replay:
        generator.inference_engine.enable_return_routed_experts = True
    _set_up_the_servers(generator)
    # SkyRL refuses step-wise rows under GAE and REINFORCE++, which advantages.py makes right.
    generator.step_wise_trajectories = False
    validate_cfg(cfg)
    generator.step_wise_trajectories = True
    engine = {"trust_remote_code": True, **generator.inference_engine.engine_init_kwargs}
    return cfg, rendering_as_vllm(options, engine)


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
        takes_images=_takes_images(cfg),
        replays_routes=cfg.generator.inference_engine.enable_return_routed_experts,
    )


def _takes_images(cfg: SkyRLTrainConfig) -> bool:
    """SkyRL gives none to a critic, nor to a model that it loads without its vision tower."""
    trainer = cfg.trainer
    is_blind = trainer.policy.language_model_only or trainer.ref.language_model_only
    return not (is_blind or trainer.critic.model.path)


def _uses_logprobs(cfg: SkyRLTrainConfig) -> bool:
    """Whether the server's logprobs enter the loss. A loss of the user's own may use them."""
    algorithm = cfg.trainer.algorithm
    if off_policy_correction_enabled(algorithm.off_policy_correction):
        return True
    if algorithm.policy_loss_type == "cispo":
        return bool(algorithm.cispo.cispo_anchor == "rollout")
    return algorithm.policy_loss_type not in LOSSES_WITH_OLD_LOGPROBS


def _set_up_the_servers(generator: GeneratorConfig) -> None:
    """Give them rollfit's middleware, and the template that SkyRL would have rendered itself."""
    engine = generator.inference_engine.engine_init_kwargs
    given = engine.get("middleware") or []
    theirs = [given] if isinstance(given, str) else given
    own = [middleware.NAME] if vllm_takes_the_middleware() else []
    engine["middleware"] = list(dict.fromkeys([*theirs, *own]))
    if file := generator.chat_template.name_or_path:
        engine.setdefault("chat_template", str(Path(file).absolute()))
    if generator.chat_template_kwargs:
        engine.setdefault("default_chat_template_kwargs", generator.chat_template_kwargs)
