"""What a GRPOTrainer's settings say of its job, and which of them would train wrongly."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from rollfit.core.errors import ConfigError
from rollfit.training.plugin import Job, PluginOptions
from rollfit.training.plugin.findings import Finding, Refusal, changed, judge
from rollfit.training.trl.every_row import EveryRowTrainer
from rollfit.training.trl.rows import recorded_reward
from rollfit.training.trl.settings import SETTINGS

_NO_CORRECTION = "set vllm_importance_sampling_correction=False and no off_policy_mask_threshold"


def findings_of(trainer: GRPOTrainer, options: PluginOptions) -> list[Finding]:
    defaults = own_defaults()
    settings = changed({name: getattr(trainer.args, name) for name in defaults}, defaults)
    return judge(SETTINGS, settings, _refusals(trainer, options))


def own_defaults() -> dict[str, Any]:
    """Of the settings that GRPOConfig adds to those of every transformers trainer, or changes."""
    own = GRPOConfig.__annotations__
    return {field.name: field.default for field in fields(GRPOConfig) if field.name in own}


def _refusals(trainer: GRPOTrainer, options: PluginOptions) -> Iterator[Refusal]:
    args = trainer.args
    if not args.use_vllm or args.vllm_mode != "server":
        yield (
            "vllm_mode",
            "Agents need a vLLM server that gets the new weights after each step. Set "
            'use_vllm=True and vllm_mode="server".',
        )
    if trainer.reward_funcs != [recorded_reward]:
        yield (
            "reward_funcs",
            "Set reward_funcs=recorded_reward, and compute the whole reward in play. Another "
            "function would see only part of a rollout, and would put one that a server spoiled "
            "back in its group.",
        )
    if trainer.tools or trainer.environment_factories:
        yield (
            "tools" if trainer.tools else "environment_factory",
            "TRL's tools and environments would run a second agent on play's rows. Move them into "
            "play.",
        )
    if getattr(trainer, "_tp_size", 1) > 1:  # before 1.21, each rank has rows of its own
        yield (
            "parallelism_config",
            "Under tensor parallelism all ranks need the same rows, and each would get its own "
            "plays. Leave tp_size out of parallelism_config.",
        )
    if (args.metric_for_best_model or "").endswith("loss"):
        yield (
            "metric_for_best_model",
            "eval_loss is always 0, since evaluation only plays the tasks. Set "
            'metric_for_best_model="eval_reward" and greater_is_better=True.',
        )
    if _compares_logprobs(args):
        yield from _of_the_logprobs(args, options)


def _of_the_logprobs(args: GRPOConfig, options: PluginOptions) -> Iterator[Refusal]:
    filters = {"top_p": args.top_p < 1, "top_k": args.top_k > 0, "min_p": args.min_p}
    for name in filter(filters.get, filters):
        yield (
            name,
            "With top_p, top_k or min_p, the server's logprobs cover fewer tokens than the "
            "trainer's, which would shrink the gradient. Leave those three out, or "
            f"{_NO_CORRECTION}.",
        )
    if not options.batch.get("logprobs", True):
        yield (
            "batch",
            "TRL needs the server's logprobs. Leave logprobs out of rollfit's batch, or "
            f"{_NO_CORRECTION}.",
        )


def job_of(trainer: GRPOTrainer) -> Job:
    """Only the main process has TRL's client of the server."""
    args = trainer.args
    server = trainer.vllm_generation.vllm_client
    served = server.get_server_info()["model_config"]
    _check_logprobs_mode(served["logprobs_mode"], args)
    window = served["max_model_len"]
    return Job(
        run=args.run_name or Path(args.output_dir).absolute().name,
        model=server.model,
        upstreams=(server.base_url,),
        tokenizer=trainer._tokenizer.name_or_path or None,
        window=window,
        max_response_tokens=args.max_completion_length,
        # TRL pads each batch to its longest row.
        prompt_width=window,
        response_width=window,
        pad_token_id=trainer._tokenizer.pad_token_id,
        uses_logprobs=_compares_logprobs(args),
        takes_images=isinstance(trainer, EveryRowTrainer),
    )


def sampling_of(args: GRPOConfig) -> dict[str, Any]:
    return {
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k or None,  # TRL's 0 is off
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
    }


def _compares_logprobs(args: GRPOConfig) -> bool:
    """Whether the loss depends on the ratio of the trainer's logprobs to the server's."""
    return args.vllm_importance_sampling_correction or args.off_policy_mask_threshold is not None


def _check_logprobs_mode(mode: str, args: GRPOConfig) -> None:
    is_same = mode == "processed_logprobs" or (mode == "raw_logprobs" and args.temperature == 1)
    if not is_same and _compares_logprobs(args):
        raise ConfigError(
            f"vLLM gives {mode}, and TRL compares them with its own logprobs at temperature "
            f"{args.temperature}, which would distort the gradient. Start vLLM with "
            "--logprobs-mode processed_logprobs."
        )
