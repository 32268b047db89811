"""Set-ups of verl that would train wrongly, or not at all, each with its remedy."""

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig

from rollfit.core.errors import ConfigError
from rollfit.training.plugin import Job, PluginOptions

_ROLLOUT = "actor_rollout_ref.rollout"
_VLLM = f"{_ROLLOUT}.engine_kwargs.vllm"
_SAMPLER = "trainer.v1.sampler.custom_sampler"


def check_config(config: DictConfig, options: PluginOptions) -> None:
    """Raise one ConfigError that names every problem, since a start of verl takes minutes."""
    problems = [
        *_of_the_trainer(config),
        *_of_the_advantages(config, options),
        *_of_the_servers(config, options),
        *_of_the_prompts(config),
    ]
    if problems:
        lines = ["rollfit cannot train with this configuration of verl.", *problems]
        raise ConfigError("\n  - ".join(lines))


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


def _of_the_trainer(config: DictConfig) -> Iterator[str]:
    trainer = config.trainer
    if not trainer.get("use_v1"):
        yield (
            "verl's older trainer takes one row for each rollout. Use verl 0.9.1, with "
            "trainer.use_v1=true."
        )
        return
    if not config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class"):
        yield (
            "verl would play its own agent loop. Set "
            f"+{_ROLLOUT}.agent.agent_loop_manager_class=rollfit.training.verl.Manager."
        )
    sampler = trainer.v1.sampler.custom_sampler
    if not (sampler.path and sampler.name):
        yield (
            f"No step would be checked or logged. Set {_SAMPLER}.path=pkg://rollfit.training.verl "
            f"and {_SAMPLER}.name=Sampler."
        )
    if trainer.v1.trainer_mode != "sync":
        yield (
            f"The trainer mode {trainer.v1.trainer_mode} aborts calls at each weight update, which "
            "would take the longest rollouts out of their groups. Set trainer.v1.trainer_mode=sync."
        )
    if config.skip.rollout_tq.enable:
        yield "Replayed rows would have no ledger. Set skip.rollout_tq.enable=false."
    if config.reward.reward_model.enable:
        yield (
            "The reward is what play returns. Call your reward model from play, and set "
            "reward.reward_model.enable=false."
        )
    if config.distillation.enabled:
        yield "verl's teacher scores only a rollout's last row. Set distillation.enabled=false."


def _of_the_advantages(config: DictConfig, options: PluginOptions) -> Iterator[str]:
    algorithm = config.algorithm
    if algorithm.adv_estimator != "grpo":
        yield (
            f"The estimator {algorithm.adv_estimator} takes each row for a whole rollout, so one "
            "with many rows would count many times. Set algorithm.adv_estimator=grpo."
        )
    if config.actor_rollout_ref.rollout.n < 2:
        yield f"A group of one has no advantage. Set {_ROLLOUT}.n to 2 or more."
    if algorithm.use_kl_in_reward:
        yield (
            "A KL penalty in the reward would see only a rollout's last row. Set "
            "algorithm.use_kl_in_reward=false and actor_rollout_ref.actor.use_kl_loss=true."
        )
    correction = algorithm.get("rollout_correction") or {}
    if correction.get("rollout_rs") and not correction.get("bypass_mode"):
        yield (
            "When rejection sampling masks a rollout's last row, verl zeroes all its others. Set "
            "algorithm.rollout_correction.rollout_rs=null, or its bypass_mode=true."
        )
    groups = algorithm.get("filter_groups") or {}
    if groups.get("enable") and groups.get("metric") != "reward":
        yield "Rows have a reward and no other metric. Set algorithm.filter_groups.metric=reward."
    if options.batch.get("equal_rewards") == "leave_out":
        yield (
            "Leaving out groups of equal rewards could leave a step with no row. Set "
            "rollfit.batch.equal_rewards=keep. With algorithm.filter_groups, verl replaces them."
        )


def _of_the_servers(config: DictConfig, options: PluginOptions) -> Iterator[str]:
    model = config.actor_rollout_ref.model
    rollout = config.actor_rollout_ref.rollout
    engine = rollout.engine_kwargs.get("vllm") or {}
    if rollout.name != "vllm":
        yield (
            f"The plug-in gets token ids only from verl's vLLM servers, not from {rollout.name}. "
            f"Set {_ROLLOUT}.name=vllm."
        )
    has_lora = model.lora_rank or model.lora.get("rank") or model.lora_adapter_path
    if has_lora and not model.lora.get("merge"):
        yield (
            "verl applies no LoRA adapter to a call over HTTP, so agents would sample the frozen "
            "base. Set actor_rollout_ref.model.lora.merge=true."
        )
    has_tool_parser = engine.get("enable_auto_tool_choice") and engine.get("tool_call_parser")
    if options.tools and not has_tool_parser:
        yield (
            f"vLLM would refuse every call with tools. Set +{_VLLM}.enable_auto_tool_choice=true "
            f"and +{_VLLM}.tool_call_parser to your model's, such as hermes. If your agent sends "
            "no tools, set +rollfit.tools=false."
        )
    if rollout.disaggregation.enabled:
        yield (
            "A call over HTTP would reach only the prefill server. Set "
            f"{_ROLLOUT}.disaggregation.enabled=false."
        )
    if rollout.enable_rollout_routing_replay:
        yield f"Rows hold no routed experts. Set {_ROLLOUT}.enable_rollout_routing_replay=false."
    if rollout.calculate_log_probs and not options.batch.get("logprobs", True):
        yield f"Rows may have no logprobs. Set {_ROLLOUT}.calculate_log_probs=false."
    is_raw = engine.get("logprobs_mode", rollout.logprobs_mode) != "processed_logprobs"
    if uses_logprobs(config) and is_raw and rollout.temperature != 1:
        yield (
            "The trainer applies the temperature to its logprobs, and vLLM would not. Set "
            f"{_ROLLOUT}.logprobs_mode=processed_logprobs."
        )


def _of_the_prompts(config: DictConfig) -> Iterator[str]:
    """verl renders prompts itself, and passes on none of its settings for that to vLLM."""
    model = config.actor_rollout_ref.model
    engine = config.actor_rollout_ref.rollout.engine_kwargs.get("vllm") or {}
    if model.custom_chat_template and not engine.get("chat_template"):
        yield (
            "vLLM would not use actor_rollout_ref.model.custom_chat_template. Put it in a file, "
            f"and name that in +{_VLLM}.chat_template."
        )
    if config.data.apply_chat_template_kwargs and not engine.get("default_chat_template_kwargs"):
        yield (
            "vLLM would not use data.apply_chat_template_kwargs. Give the same in "
            f"+{_VLLM}.default_chat_template_kwargs."
        )
    if model.tokenizer_path not in (None, model.path, engine.get("tokenizer")):
        yield (
            "vLLM would not use actor_rollout_ref.model.tokenizer_path. Give the same in "
            f"+{_VLLM}.tokenizer."
        )
