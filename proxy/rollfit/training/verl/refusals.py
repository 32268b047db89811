"""Set-ups of verl that would train wrongly, or not at all, each with its remedy.

A setting that is refused whatever its value is in the table in settings.py instead.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rollfit.core.errors import ConfigError
from rollfit.training.plugin import Job, PluginOptions
from rollfit.training.plugin.findings import Refusal
from rollfit.training.verl.switch import HOOKS, LINE

_MODEL = "actor_rollout_ref.model"
_ROLLOUT = "actor_rollout_ref.rollout"
_VLLM = f"{_ROLLOUT}.engine_kwargs.vllm"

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
    yield from _of_the_prompts(config)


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


def uses_logprobs(config: DictConfig) -> bool:
    """Whether the server's logprobs enter the loss. By default verl only logs their gap."""
    correction = config.algorithm.get("rollout_correction") or {}
    return any(correction.get(name) for name in ("rollout_is", "rollout_rs", "bypass_mode"))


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
    if trainer.v1.trainer_mode != "sync":
        yield (
            "trainer.v1.trainer_mode",
            f"The trainer mode {trainer.v1.trainer_mode} aborts calls at each weight update, which "
            "would take the longest rollouts out of their groups. Set it to sync.",
        )


def _of_the_advantages(config: DictConfig, options: PluginOptions) -> Iterator[Refusal]:
    algorithm = config.algorithm
    if algorithm.adv_estimator != "grpo":
        yield (
            "algorithm.adv_estimator",
            f"The estimator {algorithm.adv_estimator} takes each row for a whole rollout, so one "
            "with many rows would count many times. Set algorithm.adv_estimator=grpo.",
        )
    if config.actor_rollout_ref.rollout.n < 2:
        yield f"{_ROLLOUT}.n", "A group of one has no advantage. Set it to 2 or more."
    if algorithm.use_kl_in_reward:
        yield (
            "algorithm.use_kl_in_reward",
            "A KL penalty in the reward would see only a rollout's last row. Set "
            "algorithm.use_kl_in_reward=false and actor_rollout_ref.actor.use_kl_loss=true.",
        )
    correction = algorithm.get("rollout_correction") or {}
    if correction.get("rollout_rs") and not correction.get("bypass_mode"):
        yield (
            "algorithm.rollout_correction.rollout_rs",
            "When rejection sampling masks a rollout's last row, verl zeroes all its others. Set "
            "algorithm.rollout_correction.rollout_rs=null, or its bypass_mode=true.",
        )
    groups = algorithm.get("filter_groups") or {}
    if groups.get("enable") and groups.get("metric") != "reward":
        yield (
            "algorithm.filter_groups.metric",
            "Rows have a reward and no other metric. Set algorithm.filter_groups.metric=reward.",
        )
    if options.batch.get("equal_rewards") == "leave_out":
        yield (
            "rollfit.batch.equal_rewards",
            "Leaving out groups of equal rewards could leave a step with no row. Set "
            "rollfit.batch.equal_rewards=keep. With algorithm.filter_groups, verl replaces them.",
        )


def _of_the_rewards(config: DictConfig) -> Iterator[Refusal]:
    if config.reward.reward_model.enable:
        yield (
            "reward.reward_model",
            "The reward is what play returns. Call your reward model from play, and set "
            "reward.reward_model.enable=false.",
        )
    for section in ("reward", "reward_model"):
        buffer = f"{section}.reward_kwargs.overlong_buffer_cfg"
        if OmegaConf.select(config, f"{buffer}.enable"):
            yield (
                buffer,
                f"Only verl's reward manager applies it. Set {buffer}.enable=false, and "
                "+rollfit.batch.cut_replies=penalize.",
            )
    if config.distillation.enabled:
        yield (
            "distillation",
            "verl's teacher scores only a rollout's last row. Set distillation.enabled=false.",
        )


def _of_the_servers(config: DictConfig, options: PluginOptions) -> Iterator[Refusal]:
    model = config.actor_rollout_ref.model
    rollout = config.actor_rollout_ref.rollout
    engine = rollout.engine_kwargs.get("vllm") or {}
    if rollout.get("name") != "vllm":
        yield (
            f"{_ROLLOUT}.name",
            f"The plug-in gets token ids only from verl's vLLM servers. Set {_ROLLOUT}.name=vllm.",
        )
    has_lora = model.lora_rank or model.lora.get("rank") or model.lora_adapter_path
    if has_lora and not model.lora.get("merge"):
        yield (
            f"{_MODEL}.lora.merge",
            "verl applies no LoRA adapter to a call over HTTP, so agents would sample the frozen "
            f"base. Set {_MODEL}.lora.merge=true.",
        )
    has_tool_parser = engine.get("enable_auto_tool_choice") and engine.get("tool_call_parser")
    if options.tools and not has_tool_parser:
        yield (
            f"{_VLLM}.tool_call_parser",
            f"vLLM would refuse every call with tools. Set +{_VLLM}.enable_auto_tool_choice=true "
            f"and +{_VLLM}.tool_call_parser to your model's, such as hermes. If your agent sends "
            "no tools, set +rollfit.tools=false.",
        )
    if rollout.calculate_log_probs and not options.batch.get("logprobs", True):
        yield (
            f"{_ROLLOUT}.calculate_log_probs",
            f"Rows may have no logprobs. Set {_ROLLOUT}.calculate_log_probs=false.",
        )
    is_raw = engine.get("logprobs_mode", rollout.logprobs_mode) != "processed_logprobs"
    if uses_logprobs(config) and is_raw and rollout.temperature != 1:
        yield (
            f"{_ROLLOUT}.logprobs_mode",
            "The trainer applies the temperature to its logprobs, and vLLM would not. Set "
            f"{_ROLLOUT}.logprobs_mode=processed_logprobs.",
        )


def _of_the_prompts(config: DictConfig) -> Iterator[Refusal]:
    """verl renders prompts itself, and passes on none of its settings for that to vLLM."""
    model = config.actor_rollout_ref.model
    engine = config.actor_rollout_ref.rollout.engine_kwargs.get("vllm") or {}
    if model.custom_chat_template and not engine.get("chat_template"):
        yield (
            f"{_MODEL}.custom_chat_template",
            f"vLLM would not use it. Put it in a file, and name that in +{_VLLM}.chat_template.",
        )
    if config.data.apply_chat_template_kwargs and not engine.get("default_chat_template_kwargs"):
        yield (
            "data.apply_chat_template_kwargs",
            f"vLLM would not use it. Give the same in +{_VLLM}.default_chat_template_kwargs.",
        )
    if model.tokenizer_path not in (None, model.path, engine.get("tokenizer")):
        yield (
            f"{_MODEL}.tokenizer_path",
            f"vLLM would not use it. Give the same in +{_VLLM}.tokenizer.",
        )
