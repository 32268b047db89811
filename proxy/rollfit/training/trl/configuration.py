"""What a GRPOTrainer's settings say of its job, and which of them would train wrongly."""

from pathlib import Path
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from rollfit.core.errors import ConfigError
from rollfit.training.plugin import Job, PluginOptions
from rollfit.training.trl.rows import recorded_reward

_NO_CORRECTION = "set vllm_importance_sampling_correction=False and no off_policy_mask_threshold"


def check_trainer(trainer: GRPOTrainer, options: PluginOptions) -> None:
    """Names every problem at once, since each try costs the user a model's loading."""
    args = trainer.args
    filters = args.top_p < 1 or args.top_k > 0 or bool(args.min_p)
    problems = {
        "Agents need a vLLM server that gets the new weights after each step. Set use_vllm=True "
        'and vllm_mode="server".': not args.use_vllm or args.vllm_mode != "server",
        "Set reward_funcs=recorded_reward, and compute the whole reward in play. Another function "
        "would see only part of a rollout, and would put one that a server spoiled back in its "
        "group.": trainer.reward_funcs != [recorded_reward],
        "TRL's tools and environment_factory would run a second agent on play's rows. Move them "
        "into play.": trainer.tools or trainer.environment_factories,
        "Under tensor parallelism all ranks need the same rows, and each would get its own plays. "
        "Leave tp_size out of parallelism_config.": trainer._tp_size > 1,
        "play needs the dataset's columns. Set remove_unused_columns=False.": (
            args.remove_unused_columns
        ),
        "mask_truncated_completions looks only at a rollout's last token, and the ledger would not "
        'show it. Give rollfit batch={"cut_replies": "mask"} instead.': (
            args.mask_truncated_completions
        ),
        "eval_loss is always 0, since evaluation only plays the tasks. Set "
        'metric_for_best_model="eval_reward" and greater_is_better=True.': (
            args.metric_for_best_model or ""
        ).endswith("loss"),
        "generation_kwargs and vllm_structured_outputs_regex do not reach an agent's calls. Set "
        "the sampling with GRPOConfig's own fields, and the rest in play.": (
            args.generation_kwargs or args.vllm_structured_outputs_regex
        ),
        "chat_template_kwargs does not reach an agent's calls. Give it to vLLM as "
        "--default-chat-template-kwargs, and to rollfit's gateway as chat_template_kwargs.": (
            args.chat_template_kwargs
        ),
        "With top_p, top_k or min_p, the server's logprobs cover fewer tokens than the trainer's, "
        f"which would shrink the gradient. Leave those three out, or {_NO_CORRECTION}.": (
            filters and _compares_logprobs(args)
        ),
        "TRL needs the server's logprobs. Leave logprobs out of rollfit's batch, or "
        f"{_NO_CORRECTION}.": not options.batch.get("logprobs", True) and _compares_logprobs(args),
    }
    if found := [problem for problem, applies in problems.items() if applies]:
        raise ConfigError("\n".join(found))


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
