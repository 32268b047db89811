"""Set-ups of verl that would train wrongly, or not at all, each with its remedy.

A setting that is refused whatever its value is in the table in settings.py instead.
"""

import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rollfit.core.errors import ConfigError
from rollfit.engines.sglang.rules import rules_for
from rollfit.training.plugin import Job, PluginOptions
from rollfit.training.plugin.findings import Refusal
from rollfit.training.plugin.releases import vllm_takes_the_middleware
from rollfit.training.plugin.task_images import parts_of
from rollfit.training.verl.switch import HOOKS, LINE

_MODEL = "actor_rollout_ref.model"
_ROLLOUT = "actor_rollout_ref.rollout"
_VLLM = f"{_ROLLOUT}.engine_kwargs.vllm"
_SGLANG = f"{_ROLLOUT}.engine_kwargs.sglang"
_VERLS_SGLANG = "0.5.12"

# The estimators that need only rewards, masks and values. The first kind compares rollouts.
ESTIMATORS_BY_GROUP = (
    *("grpo", "grpo_vectorized", "grpo_passk", "gpg", "opo"),
    *("rloo", "rloo_vectorized", "reinforce_plus_plus_baseline"),
)
ESTIMATORS_BY_TOKEN = ("gae", "reinforce_plus_plus")


def refusals(config: DictConfig, options: PluginOptions) -> Iterator[Refusal]:
    yield from _of_the_trainer(config)
    yield from _of_the_advantages(config, options)
    yield from _of_the_rewards(config)
    yield from _of_the_servers(config, options)


def check_windows(statuses: Mapping[str, Mapping[str, Any]], job: Job) -> None:
    """Check the servers' windows, once the gateways know them.

    verl sizes its micro-batches for the job's window.
    """
    for url, status in statuses.items():
        for model in status["models"]:
            if model["name"] == job.model and (model["window"] or 0) > job.prompt_width:
                raise ConfigError(
                    f"The gateway at {url} has a window of {model['window']}, and verl's rows hold "
                    f"{job.prompt_width} tokens, so longer turns would be lost. Give it "
                    f"--max-model-len {job.prompt_width} or less."
                )


def check_only_images(messages: Sequence[Mapping[str, Any]]) -> None:
    """Only the data shows this. verl puts a row's media into the messages of its `raw_prompt`."""
    if parts_of(messages, "video", "audio", "video_url", "audio_url", "input_audio"):
        raise ConfigError(
            "A task has a video or audio. Rows hold none, so the trainer would not see what the "
            "model saw. Take such tasks out of the data."
        )


def uses_logprobs(config: DictConfig) -> bool:
    """Whether the server's logprobs enter the loss. By default verl only logs their gap."""
    correction = config.algorithm.get("rollout_correction") or {}
    return any(correction.get(name) for name in ("rollout_is", "rollout_rs", "bypass_mode"))


def needs_the_bypass_loss(config: DictConfig) -> bool:
    """Whether the job asks for a correction that only the loss `bypass_mode` applies."""
    correction = config.algorithm.get("rollout_correction") or {}
    is_asked_for = correction.get("rollout_rs") or correction.get("loss_type") == "reinforce"
    return bool(correction.get("bypass_mode") and is_asked_for)


def serves_an_adapter(config: DictConfig) -> bool:
    """Whether verl sends its servers a LoRA adapter, in place of merged weights."""
    model = config.actor_rollout_ref.model
    return bool(model.lora_rank or model.lora.get("rank")) and not model.lora.get("merge")


def _of_the_trainer(config: DictConfig) -> Iterator[Refusal]:
    trainer = config.trainer
    if not trainer.get("use_v1"):
        yield (
            "trainer.use_v1",
            "verl's older trainer takes one row for each rollout. Use verl 0.9.1, with "
            "trainer.use_v1=true.",
        )
        return
    for key in HOOKS:
        if not OmegaConf.select(config, key):
            yield key, f"The plug-in would not be in charge of the rollouts. Add {LINE}."
    if trainer.v1.trainer_mode != "sync" and not vllm_takes_the_middleware():
        yield (
            "trainer.v1.trainer_mode",
            "This mode aborts calls at each weight update, and only on vLLM 0.24 to 0.36 can their "
            "replies go on. Install one of those, or set it to sync.",
        )


def _of_the_advantages(config: DictConfig, options: PluginOptions) -> Iterator[Refusal]:
    estimator = config.algorithm.adv_estimator
    estimators = (*ESTIMATORS_BY_GROUP, *ESTIMATORS_BY_TOKEN)
    if estimator not in estimators:
        yield (
            "algorithm.adv_estimator",
            f"{estimator} needs more than a rollout's reward, its tokens and their values. Set "
            f"algorithm.adv_estimator to one of: {', '.join(estimators)}.",
        )
    # A teacher gives a signal of its own. grpo_passk raises on a group of one all the same.
    is_taught = config.distillation.enabled and estimator != "grpo_passk"
    if (
        config.actor_rollout_ref.rollout.n < 2
        and estimator in ESTIMATORS_BY_GROUP
        and not is_taught
    ):
        yield (
            f"{_ROLLOUT}.n",
            f"Under {estimator}, a group of one has no advantage. Set it to 2 or more, or use "
            f"{' or '.join(ESTIMATORS_BY_TOKEN)}.",
        )
    loss_mode = config.actor_rollout_ref.actor.policy_loss.loss_mode
    if needs_the_bypass_loss(config) and loss_mode != "bypass_mode":
        yield (
            "algorithm.rollout_correction",
            f"In bypass_mode, the loss {loss_mode} applies neither rollout_rs nor loss_type. Set "
            "algorithm.rollout_correction.bypass_mode=false, or leave those out.",
        )
    if options.batch.get("equal_rewards") == "leave_out":
        yield (
            "rollfit.batch.equal_rewards",
            "Leaving out groups of equal rewards could leave a step with no row. Set "
            "rollfit.batch.equal_rewards=keep. With algorithm.filter_groups, verl replaces them.",
        )


def _of_the_rewards(config: DictConfig) -> Iterator[Refusal]:
    reward_model = config.reward.reward_model
    if reward_model.enable and not reward_model.enable_resource_pool:
        yield (
            "reward.reward_model",
            "On the trainer's GPUs, it would replace each row's reward with a score of that row "
            "alone. Give it GPUs of its own, with reward.reward_model.enable_resource_pool=true.",
        )


def _of_the_servers(config: DictConfig, options: PluginOptions) -> Iterator[Refusal]:
    rollout = config.actor_rollout_ref.rollout
    has_logprobs = options.batch.get("logprobs", True)
    if uses_logprobs(config) and not has_logprobs:
        yield (
            "algorithm.rollout_correction",
            "It would take 0 for each logprob that a row lacks. Set rollfit.batch.logprobs=true.",
        )
    elif rollout.calculate_log_probs and not has_logprobs:
        yield (
            f"{_ROLLOUT}.calculate_log_probs",
            f"Rows may have no logprobs. Set {_ROLLOUT}.calculate_log_probs=false.",
        )
    if rollout.get("name") == "vllm":
        yield from _of_vllm(config, options)
    elif rollout.get("name") == "sglang":
        yield from _of_sglang(config, options)
    else:
        yield (
            f"{_ROLLOUT}.name",
            f"The gateways get token ids only from vLLM and SGLang. Set {_ROLLOUT}.name=vllm.",
        )


def _of_vllm(config: DictConfig, options: PluginOptions) -> Iterator[Refusal]:
    rollout = config.actor_rollout_ref.rollout
    engine = rollout.engine_kwargs.get("vllm") or {}
    if serves_an_adapter(config) and config.trainer.v1.trainer_mode == "separate_async":
        yield (
            f"{_MODEL}.lora.merge",
            "In separate_async, verl sends its servers no adapter, so agents would sample the "
            f"frozen base. Set {_MODEL}.lora.merge=true.",
        )
    has_tool_parser = engine.get("enable_auto_tool_choice") and engine.get("tool_call_parser")
    if options.tools and not has_tool_parser:
        yield (
            f"{_VLLM}.tool_call_parser",
            f"vLLM would refuse every call with tools. Set +{_VLLM}.enable_auto_tool_choice=true "
            f"and +{_VLLM}.tool_call_parser to your model's, such as hermes. If your agent sends "
            "no tools, set +rollfit.tools=false.",
        )
    if (engine.get("mm_processor_kwargs") or {}) != (config.data.mm_processor_kwargs or {}):
        yield (
            "data.mm_processor_kwargs",
            "The servers have others, so the trainer would not see what the model saw. Leave out "
            f"{_VLLM}.mm_processor_kwargs.",
        )
    is_raw = engine.get("logprobs_mode", rollout.logprobs_mode) != "processed_logprobs"
    if uses_logprobs(config) and is_raw and rollout.temperature != 1:
        yield (
            f"{_ROLLOUT}.logprobs_mode",
            "The trainer applies the temperature to its logprobs, and vLLM would not. Set "
            f"{_ROLLOUT}.logprobs_mode=processed_logprobs.",
        )


def _of_sglang(config: DictConfig, options: PluginOptions) -> Iterator[Refusal]:
    rollout = config.actor_rollout_ref.rollout
    engine = rollout.engine_kwargs.get("sglang") or {}
    if not rules_for(_sglang_version()).has_chat_ids:
        yield (
            f"{_ROLLOUT}.name",
            f"SGLang gives no token ids for a chat up to {_VERLS_SGLANG}, which verl pins. Install "
            f"a later one, or set {_ROLLOUT}.name=vllm.",
        )
    if options.tools and not engine.get("tool_call_parser"):
        yield (
            f"{_SGLANG}.tool_call_parser",
            "SGLang would not read the model's tool calls. Set this to your model's parser, such "
            "as qwen. If your agent sends no tools, set +rollfit.tools=false.",
        )
    if config.trainer.v1.trainer_mode != "sync":
        yield (
            "trainer.v1.trainer_mode",
            "Only on vLLM does a reply go on after an update has aborted it. Set it to sync.",
        )
    if serves_an_adapter(config):
        yield (
            f"{_MODEL}.lora.merge",
            "On SGLang, agents would sample the frozen base. Set it to true.",
        )
    if config.actor_rollout_ref.model.custom_chat_template and not engine.get("chat_template"):
        yield (
            f"{_MODEL}.custom_chat_template",
            f"SGLang takes only a file. Put it in one, and name that in +{_SGLANG}.chat_template.",
        )
    if config.data.mm_processor_kwargs:
        yield (
            "data.mm_processor_kwargs",
            "It does not reach SGLang, so the trainer would not see what the model saw. Put these "
            "settings into the model's preprocessor_config.json.",
        )
    if rollout.enable_rollout_routing_replay:
        yield (
            f"{_ROLLOUT}.enable_rollout_routing_replay",
            f"The gateways get routed experts only from vLLM. Set {_ROLLOUT}.name=vllm.",
        )
    if uses_logprobs(config) and (rollout.top_p < 1 or rollout.top_k > 0):
        yield (
            "algorithm.rollout_correction",
            "SGLang's logprobs are from before top_p and top_k, so they would correct wrongly. "
            f"Leave out {_ROLLOUT}.top_p and top_k.",
        )


def _sglang_version() -> str:
    try:
        return importlib.metadata.version("sglang")
    except importlib.metadata.PackageNotFoundError:
        return _VERLS_SGLANG
